// The entry points that PyTorch's operators call through ctypes. Nothing of torch or of Python is linked, so one
// library serves every release of both. The caller has checked the tensors, and no exception leaves.

#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>

#include "kernels/kernels.h"

#define MHC_EXPORT extern "C" __attribute__((visibility("default")))

namespace mhc::torch {
namespace {

// torch_parallel_for, of torch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void*),
                                void* data);

enum Outcome : int { kDone = 0, kUnknownInstructionSet = 1, kOutOfMemory = 2, kThreadsFailed = 3 };

// native.py packs this. Tensors are in the order of the operator's ports, and those that a call lacks are null.
struct Call {
  int64_t storage;
  Shape shape;
  int64_t num_iters;  // 0 for no Sinkhorn
  double hc_eps, norm_eps;
  ParallelFor parallel_for;
  void* inputs[5];
  void* outputs[4];  // in a backward call, their gradients
  void* kept[2];     // by a Pre, for its backward pass
  const void* grad_x_addend;
  void* grad_inputs[5];
};

float* Floats(void* tensor) { return static_cast<float*>(tensor); }

PreArgs PreOf(const Call& call) {
  PreArgs args;
  args.storage = static_cast<Storage>(call.storage);
  args.shape = call.shape;
  args.x = call.inputs[0];
  args.phi = Floats(call.inputs[1]);
  args.alpha = Floats(call.inputs[2]);
  args.bias = Floats(call.inputs[3]);
  args.premix = Floats(call.inputs[4]);
  args.sinkhorn = call.num_iters > 0;
  args.num_iters = static_cast<int>(call.num_iters);
  args.hc_eps = static_cast<float>(call.hc_eps);
  args.norm_eps = static_cast<float>(call.norm_eps);
  args.h_in = call.outputs[0];
  args.h_post = Floats(call.outputs[1]);
  args.h_res = Floats(call.outputs[2]);
  args.h_pre = Floats(call.outputs[3]);
  args.normalised = Floats(call.kept[0]);
  args.rms = Floats(call.kept[1]);
  return args;
}

PostArgs PostOf(const Call& call) {
  const auto& [x, h_res, h_out, h_post, unused] = call.inputs;
  return {static_cast<Storage>(call.storage), call.shape, x, Floats(h_res), h_out, Floats(h_post), call.outputs[0]};
}

PreBackwardArgs PreBackwardOf(const Call& call) {
  const auto& [h_in, h_post, h_res, h_pre] = call.outputs;
  const auto& [x, phi, alpha, bias, premix] = call.grad_inputs;
  return {PreOf(call), h_in,          Floats(h_post), Floats(h_res),  Floats(h_pre),     x,
          Floats(phi), Floats(alpha), Floats(bias),   Floats(premix), call.grad_x_addend};
}

PostBackwardArgs PostBackwardOf(const Call& call) {
  const auto& [x, h_res, h_out, h_post, unused] = call.grad_inputs;
  return {PostOf(call), call.outputs[0], x, Floats(h_res), h_out, Floats(h_post)};
}

void RunTasks(void* call, void (*task)(void*, size_t), void* data, size_t count) {
  auto run = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(data, static_cast<size_t>(index));
  };
  const auto enter = [](int64_t begin, int64_t end, void* self) { (*static_cast<decltype(run)*>(self))(begin, end); };
  if (static_cast<Call*>(call)->parallel_for(0, static_cast<int64_t>(count), 1, enter, &run)) {
    throw std::runtime_error("torch_parallel_for failed");
  }
}

template <class Args>
Outcome Run(const char* bytes, Args (*args_of)(const Call&),
            void (Kernels::*kernel)(const Args&, const Threads&) const) noexcept {
  Call call;
  std::memcpy(&call, bytes, sizeof call);
  try {
    (Kernels::Default().*kernel)(args_of(call), {RunTasks, &call});
    return kDone;
  } catch (const std::invalid_argument&) {
    return kUnknownInstructionSet;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const std::runtime_error&) {
    return kThreadsFailed;
  }
}

}  // namespace

MHC_EXPORT int MhcPre(const char* call) noexcept { return Run(call, PreOf, &Kernels::Pre); }
MHC_EXPORT int MhcPost(const char* call) noexcept { return Run(call, PostOf, &Kernels::Post); }
MHC_EXPORT int MhcPreBackward(const char* call) noexcept { return Run(call, PreBackwardOf, &Kernels::PreBackward); }
MHC_EXPORT int MhcPostBackward(const char* call) noexcept { return Run(call, PostBackwardOf, &Kernels::PostBackward); }

}  // namespace mhc::torch
