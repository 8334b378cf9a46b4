// The mHC operators on plain memory. This is the only header that callers include.
//
// Tensors are dense and row-major, aligned to their element and no more, and outputs overlap nothing. The caller has
// checked the sizes: N from 1 to kMaxStreams, num_iters at least 1; T and D may be zero. M is N*N + 2*N.
// Every function may be called from several threads at once.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace mhc {

constexpr size_t kMaxStreams = 16;

// The element type of x, h_in, h_out and y, and of their gradients. Everything else is float32.
enum class Storage { kFloat32, kFloat16, kBFloat16 };

struct Shape {
  size_t tokens = 0;   // T
  size_t streams = 0;  // N
  size_t width = 0;    // D
};

// Somebody else's thread pool. Without a `parallel_for`, the calling thread does all the work.
struct Threads {
  // Calls task(data, i) once for each i below count, on any threads, and returns when all have. Tasks never throw.
  void (*parallel_for)(void* pool, void (*task)(void* data, size_t index), void* data, size_t count) = nullptr;
  void* pool = nullptr;
};

// A constant phi, copied into the order in which the kernels read it.
struct PackedPhi;

// MhcPreSinkhorn; MhcPreSinkhornPremix when `premix` is set; MhcPre when `sinkhorn` is false.
struct PreArgs {
  Storage storage = Storage::kFloat32;
  Shape shape;

  const void* x = nullptr;                // [T,N,D]
  const float* phi = nullptr;             // [M,N*D]; not read when packed_phi is set
  const PackedPhi* packed_phi = nullptr;  // from the same Kernels, for the same storage, N and D
  const float* alpha = nullptr;           // [3]
  const float* bias = nullptr;            // [M]
  const float* premix = nullptr;          // [T,N]; replaces h_pre in the sum that gives h_in

  bool sinkhorn = true;  // otherwise h_res holds the raw logits
  int num_iters = 20;
  float hc_eps = 1e-6f;
  float norm_eps = 1e-6f;

  // An output that nobody wants is null.
  void* h_in = nullptr;     // [T,D]
  float* h_post = nullptr;  // [T,N]
  float* h_res = nullptr;   // [T,N,N]
  float* h_pre = nullptr;   // [T,N]

  // What the backward pass needs besides the inputs.
  float* normalised = nullptr;  // [T,M]: phi.x / rms
  float* rms = nullptr;         // [T]
};

// The gradients of a Pre's inputs. Like those of a Post, their bits do not depend on the threads.
struct PreBackwardArgs {
  PreArgs forward;  // with `phi` set, and `normalised` and `rms` as it left them; its other outputs are not read

  const void* grad_h_in = nullptr;     // [T,D]
  const float* grad_h_post = nullptr;  // [T,N]
  const float* grad_h_res = nullptr;   // [T,N,N]
  const float* grad_h_pre = nullptr;   // [T,N], or null for zeros

  void* grad_x = nullptr;        // [T,N,D], or null
  float* grad_phi = nullptr;     // [M,N*D], or null
  float* grad_alpha = nullptr;   // [3]
  float* grad_bias = nullptr;    // [M]
  float* grad_premix = nullptr;  // [T,N]; written only if there is a premix

  const void* grad_x_addend = nullptr;  // [T,N,D], or null: another gradient of x, such as Post's, to add to grad_x
};

// MhcPost.
struct PostArgs {
  Storage storage = Storage::kFloat32;
  Shape shape;

  const void* x = nullptr;        // [T,N,D]
  const float* h_res = nullptr;   // [T,N,N]
  const void* h_out = nullptr;    // [T,D]
  const float* h_post = nullptr;  // [T,N]

  void* y = nullptr;  // [T,N,D], or null
};

struct PostBackwardArgs {
  PostArgs forward;  // its y is not read

  const void* grad_y = nullptr;  // [T,N,D]

  void* grad_x = nullptr;        // [T,N,D]
  float* grad_h_res = nullptr;   // [T,N,N]
  void* grad_h_out = nullptr;    // [T,D]
  float* grad_h_post = nullptr;  // [T,N]
};

struct InstructionSet;

// The operators as compiled for one instruction set. Cheap to copy. Its methods throw only std::bad_alloc.
class Kernels {
 public:
  // The set that MHC_ONNX_ISA names, or else the best that this CPU has. Throws as Named does.
  static Kernels Default();
  // Throws std::invalid_argument, with a message for the user, when `name` is not among Available().
  static Kernels Named(const std::string& name);
  // Those of "avx512", "avx2", "neon" and "portable" that this CPU can run, best first.
  static std::vector<std::string> Available();

  const char* name() const;

  // `sinkhorn` promises that every call with the result sets PreArgs::sinkhorn, which saves a sixth of the work at N=4.
  std::shared_ptr<const PackedPhi> Pack(const float* phi, Storage storage, size_t streams, size_t width,
                                        bool sinkhorn = false) const;
  void Pre(const PreArgs& args, const Threads& threads = {}) const;
  void Post(const PostArgs& args, const Threads& threads = {}) const;
  void PreBackward(const PreBackwardArgs& args, const Threads& threads = {}) const;
  void PostBackward(const PostBackwardArgs& args, const Threads& threads = {}) const;

 private:
  explicit Kernels(const InstructionSet& set) : set_(&set) {}

  const InstructionSet* set_;
};

}  // namespace mhc
