// Checks the kernels against their float64 twin, without onnxruntime, so that it also runs emulated and sanitized.
//
//   kernels_test            prints the instruction sets of this CPU
//   kernels_test SET...     checks them; with --smoke first, only briefly
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

#include "kernels.h"
#include "tensor.h"
#include "twin.h"
#include "twin_backward.h"

namespace {

using mhc::Kernels;
using mhc::Shape;

constexpr Storage kFloat32 = Storage::kFloat32, kFloat16 = Storage::kFloat16, kBFloat16 = Storage::kBFloat16;
constexpr Storage kStorages[] = {kFloat32, kFloat16, kBFloat16};

enum class PhiKind { kPlain, kPacked, kPackedBFloat16 };
constexpr PhiKind kPhiKinds[] = {PhiKind::kPlain, PhiKind::kPacked, PhiKind::kPackedBFloat16};

std::string current_case;
size_t cases = 0;

void Expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(current_case + ": " + what);
}

// Roughly normal, and the same numbers on every platform.
Values Random(size_t count, double scale = 1, Storage exactly = kFloat32) {
  static std::mt19937_64 engine;
  Values values(count);
  for (double& value : values) {
    const uint64_t bits = engine();
    const int64_t sum = (bits & 0xfffff) + (bits >> 20 & 0xfffff) + (bits >> 40 & 0xfffff);
    value = Round((sum - 0x180000) * 0x1p-19 * scale, exactly);
  }
  return values;
}

void OnNewThreads(void*, void (*task)(void*, size_t), void* data, size_t count) {
  std::vector<std::thread> threads;
  for (size_t i = 0; i < count; ++i) threads.emplace_back(task, data, i);
  for (std::thread& thread : threads) thread.join();
}

void OneAfterAnother(void*, void (*task)(void*, size_t), void* data, size_t count) {
  for (size_t i = 0; i < count; ++i) task(data, i);
}

struct Outputs {
  Outputs(Shape s, Storage storage, size_t offset)
      : h_in(s.tokens * s.width, storage, offset),
        h_post(s.tokens * s.streams, kFloat32, offset),
        h_res(s.tokens * s.streams * s.streams, kFloat32, offset),
        h_pre(s.tokens * s.streams, kFloat32, offset),
        y(s.tokens * s.streams * s.width, storage, offset) {}

  std::vector<const Tensor*> all() const { return {&h_in, &h_post, &h_res, &h_pre, &y}; }

  Tensor h_in, h_post, h_res, h_pre, y;
};

// Random inputs for both operators, with logits of order 1.
struct Problem {
  Problem(Kernels set, Shape s, Storage type, PhiKind kind = PhiKind::kPacked, size_t offset = 0, double scale = 1)
      : kernels(set),
        shape(s),
        storage(type),
        phi_kind(kind),
        output_offset(offset),
        x(Random(s.tokens * s.streams * s.width, scale), type, offset * 3 % 32),
        h_out(Random(s.tokens * s.width, scale), type, offset * 5 % 32),
        phi(Random(s.streams * (s.streams + 2) * s.streams * s.width, 1 / std::sqrt(s.streams * s.width),
                   kind == PhiKind::kPackedBFloat16 ? kBFloat16 : kFloat32),
            kFloat32, offset),
        alpha({0.7, 0.9, 1.1}, kFloat32, offset),
        bias(Random(s.streams * (s.streams + 2)), kFloat32, offset),
        weights(Random(s.tokens * s.streams), kFloat32, offset),
        matrices(Random(s.tokens * s.streams * s.streams), kFloat32, offset) {
    ++cases;
    current_case = std::string(set.name()) + " T=" + std::to_string(s.tokens) + " N=" + std::to_string(s.streams) +
                   " D=" + std::to_string(s.width) + " storage=" + std::to_string(static_cast<int>(type)) +
                   " phi=" + std::to_string(static_cast<int>(kind)) + " offset=" + std::to_string(offset);
    Pack();
  }

  void Pack() {
    if (phi_kind != PhiKind::kPlain)
      packed = kernels.Pack(phi.floats(), storage, shape.streams, shape.width, options.sinkhorn);
  }

  mhc::PreArgs PreArgs(const Outputs& out, size_t first, size_t count) const {
    const size_t n = shape.streams;
    mhc::PreArgs args = options;
    args.storage = storage, args.shape = {count, n, shape.width};
    args.x = x.at(first * n * shape.width), args.phi = phi.floats(), args.packed_phi = packed.get();
    args.alpha = alpha.floats(), args.bias = bias.floats();
    args.premix = has_premix ? weights.floats(first * n) : nullptr;
    args.h_in = out.h_in.at(first * shape.width), args.h_res = out.h_res.floats(first * n * n);
    args.h_post = out.h_post.floats(first * n), args.h_pre = out.h_pre.floats(first * n);
    return args;
  }

  mhc::PostArgs PostArgs(const Outputs& out, size_t first, size_t count) const {
    const size_t n = shape.streams, width = shape.width;
    return {storage,
            {count, n, width},
            x.at(first * n * width),
            matrices.floats(first * n * n),
            h_out.at(first * width),
            weights.floats(first * n),
            out.y.at(first * n * width)};
  }

  // Runs both operators, `batch` tokens to a call.
  Outputs Run(size_t batch = SIZE_MAX, mhc::Threads threads = {}) const {
    Outputs out(shape, storage, output_offset);
    size_t first = 0;
    do {
      const size_t count = std::min(batch, shape.tokens - first);
      kernels.Pre(PreArgs(out, first, count), threads);
      kernels.Post(PostArgs(out, first, count), threads);
      first += count;
    } while (first < shape.tokens);
    return out;
  }

  Kernels kernels;
  Shape shape;
  Storage storage;
  PhiKind phi_kind;
  size_t output_offset;
  Tensor x, h_out, phi, alpha, bias, weights, matrices;
  std::shared_ptr<const mhc::PackedPhi> packed;
  mhc::PreArgs options;
  bool has_premix = false;
  bool has_addend = false;  // for Pre's gradient of x
};

void ExpectGates(const Tensor& got, const Values& want, const std::string& name) {
  for (size_t i = 0; i < want.size(); ++i) {
    if (!(std::fabs(got[i] - want[i]) <= 1e-5)) Expect(false, name + " is off at " + std::to_string(i));
  }
}

// Each value is the rounding of one within 1e-5 of the largest, and in 16 bits nearly all are correctly rounded.
void ExpectStreams(const Tensor& got, const Values& want, const std::string& name) {
  const Storage storage = got.storage();
  double slack = 0;
  for (double value : want) slack = std::max(slack, 1e-5 * std::fabs(value));
  size_t misses = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    const double value = got[i];
    if (value == Round(want[i], storage)) continue;
    ++misses;
    if (!(Round(want[i] - slack, storage) <= value && value <= Round(want[i] + slack, storage))) {
      Expect(false, name + " is off at " + std::to_string(i));
    }
  }
  if (storage == kFloat32 || want.size() < 100000) return;
  Expect(misses <= want.size() * (storage == kBFloat16 ? 0.001 : 0.005), name + " is too often misrounded");
}

void ExpectAccurate(const Problem& problem) {
  const Outputs got = problem.Run();
  const Values x = problem.x.values();
  const twin::PreResult want = twin::Pre(problem.PreArgs(got, 0, problem.shape.tokens), x);
  ExpectGates(got.h_pre, want.h_pre, "h_pre");
  ExpectGates(got.h_post, want.h_post, "h_post");
  ExpectGates(got.h_res, want.h_res, "h_res");
  ExpectStreams(got.h_in, want.h_in, "h_in");
  ExpectStreams(got.y, twin::Post(problem.PostArgs(got, 0, problem.shape.tokens), x, problem.h_out.values()), "y");
  for (const Tensor* output : got.all()) Expect(output->LeadIsIntact(), "wrote before an output");
}

bool SameBits(const Tensor& a, const Tensor& b, size_t begin, size_t end) {
  return std::memcmp(a.at(begin), b.at(begin), (end - begin) * ElementBytes(a.storage())) == 0;
}

bool SameBits(const Outputs& a, const Outputs& b) {
  const auto left = a.all(), right = b.all();
  return std::equal(left.begin(), left.end(), right.begin(),
                    [](auto p, auto q) { return SameBits(*p, *q, 0, p->size()); });
}

template <class Check>
void ForEachFormat(Check check) {
  for (Storage storage : kStorages) {
    for (PhiKind kind : kPhiKinds) check(storage, kind);
  }
}

void Smoke(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) { ExpectAccurate({set, {7, 4, 75}, storage, kind, 1}); });
}

void EveryTail(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    for (size_t width = 1; width <= 100; ++width) {
      for (size_t n : {1, 3, 4}) ExpectAccurate({set, {1 + width % 3, n, width}, storage, kind, width * 7 % 32});
    }
    // Around the ends of the projection's chunks.
    for (size_t width : {255, 256, 257, 511, 512, 513, 1023, 1024, 1025, 2047, 2049, 2081}) {
      for (size_t n : {1, 2}) ExpectAccurate({set, {6, n, width}, storage, kind});
    }
  });
}

void EveryAlignment(Kernels set) {
  for (Storage storage : kStorages) {
    for (size_t offset = 0; offset < 32; ++offset) {
      for (size_t width : {32, 96, 101}) ExpectAccurate({set, {2, 4, width}, storage, PhiKind::kPlain, offset});
    }
  }
}

void EveryStreamCount(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    for (size_t n = 1; n <= mhc::kMaxStreams; ++n) {
      // One tile, and enough tiles that a bfloat16 phi is widened a chunk at a time.
      for (size_t tokens : {2, 5}) ExpectAccurate({set, {tokens, n, n % 2 ? 67u : 5u}, storage, kind, n});
    }
    ExpectAccurate({set, {53, 8, 70}, storage, kind});
  });
}

void EveryTokenCount(Kernels set) {
  for (size_t tokens = 0; tokens <= 135; ++tokens) {
    ExpectAccurate({set, {tokens, 4, 33}, kStorages[tokens % 3], kPhiKinds[tokens / 3 % 3]});
  }
}

void NoColumns(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    // The mean of no squares is 0 / 0.
    Expect(std::isnan(Problem(set, {70, 4, 0}, storage, kind).Run().h_post[0]), "h_post is a number");
  });
}

void RealWidthsAndScales(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) { ExpectAccurate({set, {14, 4, 7168}, storage, kind}); });
  for (Storage storage : kStorages) {
    for (double scale : {100.0, 1e-6}) ExpectAccurate({set, {3, 4, 2560}, storage, PhiKind::kPacked, 0, scale});
  }
  ExpectAccurate({set, {2, 8, 5120}, kBFloat16});
}

void EveryOption(Kernels set) {
  for (size_t n : {3, 4}) {
    for (int variant = 0; variant < 24; ++variant) {
      Problem problem(set, {55, n, 40}, kStorages[variant % 3]);
      problem.has_premix = variant & 1;
      problem.options.sinkhorn = variant & 2;
      problem.options.hc_eps = variant & 4 ? 0.0f : 0.01f;
      problem.options.norm_eps = variant & 4 ? 0.5f : 0.0f;
      problem.options.num_iters = variant == 23 ? 1000 : 1 + variant / 8;
      problem.Pack();
      ExpectAccurate(problem);
    }
  }
}

void UnwantedOutputs(Kernels set) {
  const Problem problem(set, {55, 4, 40}, kBFloat16);
  const Outputs want = problem.Run();
  for (int wanted = 0; wanted < 32; ++wanted) {
    const Outputs got(problem.shape, kBFloat16, 0);
    mhc::PreArgs pre = problem.PreArgs(got, 0, 55);
    mhc::PostArgs post = problem.PostArgs(got, 0, 55);
    pre.phi = nullptr;
    if (!(wanted & 1)) pre.h_in = nullptr;
    if (!(wanted & 2)) pre.h_post = nullptr;
    if (!(wanted & 4)) pre.h_res = nullptr;
    if (!(wanted & 8)) pre.h_pre = nullptr;
    if (!(wanted & 16)) post.y = nullptr;
    set.Pre(pre);
    set.Post(post);
    for (size_t i = 0; i < 5; ++i) {
      Expect(SameBits(*got.all()[i], *want.all()[i], 0, got.all()[i]->size()) == (wanted >> i & 1),
             "an output depends on another being wanted");
    }
  }
}

void SaturatedGates(Kernels set) {
  Problem problem(set, {5, 4, 40}, kFloat32);
  for (size_t m = 0; m < 24; ++m) problem.bias.Set(m, m % 5 == 3 ? 1e4 : m % 2 ? -1e4 : -INFINITY);
  ExpectAccurate(problem);
}

// Packing subtracts one row of each softmax from the others, and must not pick one that would swamp them.
void OneHugeRowOfPhi(Kernels set) {
  for (size_t row = 8; row < 24; ++row) {
    Problem problem(set, {1, 4, 40}, kFloat32);
    for (size_t i = 0; i < 160; ++i) problem.phi.Set(row * 160 + i, -1e5 * problem.x[i]);
    problem.Pack();
    ExpectAccurate(problem);
  }
}

// Equal terms make rounding errors add up rather than cancel.
void ConstantInputs(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    Problem problem(set, {1, 4, 7168}, storage, kind);
    problem.x = Tensor(Values(problem.x.size(), 0.3), storage, 0);
    const double weight = Round(1.1 / problem.x.size(), kind == PhiKind::kPackedBFloat16 ? kBFloat16 : kFloat32);
    problem.phi = Tensor(Values(problem.phi.size(), weight), kFloat32, 0);
    problem.Pack();
    ExpectAccurate(problem);
  });
}

void TinyNormEpsilon(Kernels set) {
  Problem problem(set, {2, 4, 8}, kFloat32);
  problem.options.norm_eps = 1e-20f;
  problem.x = Tensor(Values(64, 1e-11), kFloat32, 0);
  for (size_t i = 32; i < 64; ++i) problem.x.Set(i, 0);
  problem.phi = Tensor(Values(24 * 32, 1 / 32.0), kFloat32, 0);
  problem.alpha = Tensor(Values(3, 1), kFloat32, 0);
  problem.bias = Tensor(Values(24, 0), kFloat32, 0);
  problem.Pack();
  const Outputs got = problem.Run();
  Expect(std::fabs(got.h_post[0] - 1.04971) < 1e-5, "norm_eps was lost");
  Expect(got.h_post[4] == 1 && got.h_in[8] == 0 && std::fabs(got.h_res[16] - 0.25) < 1e-5, "a zero token went wrong");
}

void PostTransposesItsMatrix(Kernels set) {
  Problem problem(set, {1, 4, 1}, kFloat32);
  problem.x = Tensor({1, 2, 3, 4}, kFloat32, 0);
  problem.h_out.Set(0, 0);
  for (size_t i = 0; i < 16; ++i) problem.matrices.Set(i, i % 4 == (i / 4 + 1) % 4);
  Expect(problem.Run().y.values() == Values{4, 1, 2, 3}, "y is not x rotated by one");
}

// Every 16-bit value times factors whose products are exact in float32: ties, subnormals, overflow, infinity, NaN.
// A subnormal changes how its whole call is rounded, so most of these calls are too short to hold one.
void EveryValueRoundsToNearestEven(Kernels set) {
  for (Storage storage : {kFloat16, kBFloat16}) {
    Problem problem(set, {1 << 10, 1, 1 << 6}, storage, PhiKind::kPlain);
    for (size_t i = 0; i < problem.x.size(); ++i) *static_cast<uint16_t*>(problem.x.at(i)) = static_cast<uint16_t>(i);
    problem.h_out = Tensor(Values(1 << 16, 0), storage, 0);
    problem.has_premix = true;
    for (double factor : {1.0, 1.5, -0.375, 1 + 0x1p-8, 1 + 0x1p-11, 0x1p-7}) {
      problem.weights = Tensor(Values(1 << 10, factor), kFloat32, 0);
      problem.matrices = Tensor(Values(1 << 10, factor), kFloat32, 0);
      const Outputs got = problem.Run(1);
      for (size_t i = 0; i < problem.x.size(); ++i) {
        const double want = Round(problem.x[i] * factor, storage);
        const auto is_right = [&](double value) { return std::isnan(want) ? std::isnan(value) : value == want; };
        if (!is_right(got.y[i]) || !is_right(got.h_in[i])) Expect(false, "misrounded value " + std::to_string(i));
      }
    }
  }
}

// One exact subnormal in a large y is kept, changes no other value, and leaves the caller's arithmetic as it was.
void OneSubnormalInALargeOutput(Kernels set) {
  for (size_t n : {3, 4, 8}) {
    const size_t width = 2048, tokens = (4 << 20) / (n * width * 2) + 1, token = tokens / 2;
    Problem problem(set, {tokens, n, width}, kBFloat16);
    const size_t place = token * n * width + 1000;
    for (size_t j = 0; j < n; ++j) problem.x.Set(place + j * width, 0);
    problem.h_out.Set(token * width + 1000, 0x1p-120);
    problem.weights.Set(token * n, 0x1p-10);
    const Outputs got = problem.Run(SIZE_MAX, {OnNewThreads, nullptr});
    Expect(got.y[place] == 0x1p-130, "a subnormal was flushed");
    Expect(SameBits(got, problem.Run(1)), "a subnormal changed its neighbours");
    const volatile float smallest_normal = 0x1p-126f;
    Expect(smallest_normal / 2 > 0, "the caller now flushes subnormals");
  }
}

void NanStaysInItsToken(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    for (size_t token : {0, 6, 18}) {
      Problem problem(set, {19, 4, 37}, storage, kind);
      const Outputs clean = problem.Run();
      // NaNs with every bit set, which careless rounding turns into zeros.
      std::memset(problem.x.at(token * 4 * 37), 0xff, ElementBytes(storage));
      std::memset(problem.x.at((token + 1) * 4 * 37 - 1), 0xff, ElementBytes(storage));
      std::memset(problem.weights.at(token * 4), 0xff, 4 * sizeof(float));
      const Outputs got = problem.Run();
      for (size_t i = 0; i < 5; ++i) {
        const Tensor &a = *got.all()[i], &b = *clean.all()[i];
        const size_t begin = a.size() / 19 * token, end = begin + a.size() / 19;
        Expect(SameBits(a, b, 0, begin) && SameBits(a, b, end, a.size()), "a NaN reached another token");
        for (size_t j = begin; j < end; ++j) Expect(std::isnan(a[j]), "a NaN was lost");
      }
      problem.has_premix = true;
      Expect(std::isnan(problem.Run().h_in[token * 37 + 5]), "a NaN in premix was lost");
    }
  });
}

void BitsIgnoreBatchAndThreads(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    const Problem problem(set, {121, 4, 283}, storage, kind, 3);
    const Outputs want = problem.Run();
    for (size_t batch : {1, 2, 3, 4, 17}) Expect(SameBits(problem.Run(batch), want), "bits depend on the batch");
    // How the tokens are split depends on whether the call before had help.
    for (auto pool : {OnNewThreads, OnNewThreads, OneAfterAnother, OneAfterAnother}) {
      Expect(SameBits(problem.Run(SIZE_MAX, {pool, nullptr}), want), "bits depend on the threads");
    }
  });
}

// Where NaNs of different signs and payloads meet, the same one must win in every copy of a loop.
void NanBitsIgnoreBatchAndAlignment(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    for (size_t n : {1, 3, 4, 8}) {
      Problem problem(set, {53, n, 101}, storage, kind);
      std::mt19937 engine;
      for (Tensor* tensor : {&problem.x, &problem.h_out, &problem.weights, &problem.matrices}) {
        const size_t bytes = ElementBytes(tensor->storage());
        for (size_t i = engine() % 5; i < tensor->size(); i += 1 + engine() % 5) {
          const uint32_t nan = (engine() | 0x7fc00000) >> (32 - 8 * bytes);
          std::memcpy(tensor->at(i), &nan, bytes);
        }
      }
      // A subnormal product, which changes how the whole batch is rounded.
      problem.weights.Set(0, 0x1p-126), problem.h_out.Set(0, 0.5);
      const Outputs want = problem.Run();
      problem.output_offset = 7;
      Expect(SameBits(problem.Run(1), want), "a NaN's bits depend on the batch");
    }
  });
}

// A large y is written past the cache, and a single token's is not.
void LargeOutputs(Kernels set) {
  for (Storage storage : kStorages) {
    for (auto [n, width] : {std::pair<size_t, size_t>{2, 2048}, {2, 2051}, {4, 577}, {8, 128}, {1, 65}, {1, 63}}) {
      const size_t tokens = (4 << 20) / (n * width * ElementBytes(storage)) + 1;
      const Problem problem(set, {tokens, n, width}, storage, PhiKind::kPacked, width % 7 + 1);
      Expect(SameBits(problem.Run(SIZE_MAX, {OnNewThreads, nullptr}), problem.Run(1)), "bits depend on the size");
    }
  }
}

void ConcurrentCalls(Kernels set) {
  const Problem problem(set, {60, 4, 130}, kBFloat16);
  const Outputs want = problem.Run();
  bool same[4] = {};
  std::vector<std::thread> callers;
  for (bool& result : same) callers.emplace_back([&, out = &result] { *out = SameBits(problem.Run(), want); });
  for (std::thread& caller : callers) caller.join();
  Expect(std::count(same, same + 4, true) == 4, "concurrent calls disturb each other");
}

// A lone token reads a plain phi in place, a few blocks pack it in chunks, and more pack it whole.
void BitsIgnoreHowAPlainPhiIsRead(Kernels set) {
  for (Storage storage : kStorages) {
    for (Shape shape : {Shape{97, 2, 1024}, Shape{97, 4, 801}, Shape{97, 3, 700}}) {
      const Problem problem(set, shape, storage, PhiKind::kPlain, 1);
      const Outputs want = problem.Run();
      for (size_t batch : {1, 60}) Expect(SameBits(problem.Run(batch), want), "bits depend on how phi is read");
    }
  }
}

// Few tokens with a large phi are shared out by columns, once a call has shown that other threads exist.
void BitsIgnoreSplitColumns(Kernels set) {
  ForEachFormat([&](Storage storage, PhiKind kind) {
    for (Shape shape : {Shape{1, 4, 2305}, Shape{2, 4, 2048}, Shape{1, 7, 449}}) {
      const Problem problem(set, shape, storage, kind, 1);
      const Outputs want = problem.Run();
      for (auto pool : {OnNewThreads, OnNewThreads, OneAfterAnother}) {
        Expect(SameBits(problem.Run(SIZE_MAX, {pool, nullptr}), want), "bits depend on the split of the columns");
      }
    }
  });
}

// Of x (twice: through Pre and through Post), phi, alpha, bias, the premix, h_res, h_out and h_post, in that order.
std::vector<Tensor> Gradients(const Problem& problem, const Outputs& upstream, mhc::Threads threads = {}) {
  const auto [tokens, n, width] = problem.shape;
  std::vector<Tensor> grads;
  for (const Tensor* input : {&problem.x, &problem.x, &problem.phi, &problem.alpha, &problem.bias, &problem.weights,
                              &problem.matrices, &problem.h_out, &problem.weights}) {
    grads.emplace_back(input->size(), input->storage(), problem.output_offset);
  }
  const Outputs out(problem.shape, problem.storage, 0);
  const Tensor normalised(tokens * n * (n + 2), kFloat32, 0), rms(tokens, kFloat32, 0);
  mhc::PreArgs pre = problem.PreArgs(out, 0, tokens);
  pre.normalised = normalised.floats(), pre.rms = rms.floats();
  problem.kernels.Pre(pre, threads);
  problem.kernels.PreBackward({pre, upstream.h_in.at(0), upstream.h_post.floats(), upstream.h_res.floats(),
                               upstream.h_pre.floats(), grads[0].at(0), grads[2].floats(), grads[3].floats(),
                               grads[4].floats(), grads[5].floats(), problem.has_addend ? upstream.y.at(0) : nullptr},
                              threads);
  problem.kernels.PostBackward({problem.PostArgs(out, 0, tokens), upstream.y.at(0), grads[1].at(0), grads[6].floats(),
                                grads[7].at(0), grads[8].floats()},
                               threads);
  for (const Tensor& grad : grads) Expect(grad.LeadIsIntact(), "wrote before a gradient");
  return grads;
}

Outputs RandomGradients(const Problem& problem) {
  Outputs upstream(problem.shape, problem.storage, problem.output_offset);
  for (Tensor* tensor : {&upstream.h_in, &upstream.h_post, &upstream.h_res, &upstream.h_pre, &upstream.y}) {
    *tensor = Tensor(Random(tensor->size()), tensor->storage(), problem.output_offset);
  }
  return upstream;
}

// Every value must have been written. The first, the last and two between are compared with slopes.
void ExpectAccurateGradients(Problem problem) {
  const Outputs upstream = RandomGradients(problem);
  const std::vector<Tensor> grads = Gradients(problem, upstream);
  const size_t tokens = problem.shape.tokens;
  Tensor x(problem.x.values(), kFloat32, 0), h_out(problem.h_out.values(), kFloat32, 0);
  const auto pre_loss = [&] {
    const twin::PreResult result = twin::Pre(problem.PreArgs(upstream, 0, tokens), x.values());
    return twin::Dot(result.h_in, upstream.h_in.values()) + twin::Dot(result.h_post, upstream.h_post.values()) +
           twin::Dot(result.h_res, upstream.h_res.values()) + twin::Dot(result.h_pre, upstream.h_pre.values()) +
           (problem.has_addend ? twin::Dot(x.values(), upstream.y.values()) : 0);
  };
  const auto post_loss = [&] {
    return twin::Dot(twin::Post(problem.PostArgs(upstream, 0, tokens), x.values(), h_out.values()),
                     upstream.y.values());
  };
  const auto expect = [&](const Tensor& grad, Tensor& input, auto loss, const std::string& name) {
    double largest = 1e-6;  // with one stream, some gradients are zero
    for (double value : grad.values()) {
      if (!std::isfinite(value)) Expect(false, "the gradient of " + name + " was not written");
      largest = std::max(largest, std::fabs(value));
    }
    for (size_t third = 0; third <= 3; ++third) {
      const size_t i = (grad.size() - 1) * third / 3;
      const double want = twin::Slope(input, i, loss), slack = 1e-4 * largest;
      Expect(Round(want - slack, grad.storage()) <= grad[i] && grad[i] <= Round(want + slack, grad.storage()),
             "the gradient of " + name + " is off at " + std::to_string(i));
    }
  };
  expect(grads[0], x, pre_loss, "Pre's x");
  expect(grads[1], x, post_loss, "Post's x");
  expect(grads[2], problem.phi, pre_loss, "phi");
  expect(grads[3], problem.alpha, pre_loss, "alpha");
  expect(grads[4], problem.bias, pre_loss, "bias");
  if (problem.has_premix) expect(grads[5], problem.weights, pre_loss, "the premix");
  expect(grads[6], problem.matrices, post_loss, "h_res");
  expect(grads[7], h_out, post_loss, "h_out");
  expect(grads[8], problem.weights, post_loss, "h_post");
}

void GradientsAtEveryEdge(Kernels set) {
  size_t variant = 0;
  for (Shape shape : {Shape{1, 4, 1}, Shape{2, 4, 64}, Shape{9, 4, 33}, Shape{27, 2, 71}, Shape{3, 1, 1029},
                      Shape{2, 3, 31}, Shape{1, 16, 9}}) {
    for (Storage storage : kStorages) {
      Problem problem(set, shape, storage, PhiKind::kPlain, ++variant % 5);
      problem.has_premix = variant % 2;
      problem.has_addend = variant / 2 % 2;
      problem.options.sinkhorn = variant % 7;
      problem.options.hc_eps = variant % 4 ? 1e-3f : 0.0f;
      problem.options.num_iters = 3;
      ExpectAccurateGradients(std::move(problem));
    }
  }
}

// Gradients of 4 MiB are written past the cache if they are aligned, which the second run's are not.
void GradientBitsIgnoreThreadsAndAlignment(Kernels set) {
  for (auto [storage, tokens] : {std::pair<Storage, size_t>{kFloat32, 241}, {kBFloat16, 31}}) {
    Problem problem(set, {tokens, 4, 1088}, storage, PhiKind::kPlain);
    problem.has_addend = true;
    const Outputs upstream = RandomGradients(problem);
    const std::vector<Tensor> want = Gradients(problem, upstream);
    problem.output_offset = 3;
    const std::vector<Tensor> got = Gradients(problem, upstream, {OnNewThreads, nullptr});
    for (size_t i = 0; i < got.size(); ++i)
      Expect(SameBits(got[i], want[i], 0, got[i].size()), "a gradient's bits differ");
  }
}

// A NaN with every bit set, which careless rounding to bfloat16 turns into a zero.
void NanReachesTheGradientOfX(Kernels set) {
  for (bool is_in_phi : {true, false}) {
    Problem problem(set, {7, 4, 70}, kBFloat16, PhiKind::kPlain);
    problem.has_premix = true;
    const Tensor& source = is_in_phi ? problem.phi : problem.weights;
    std::memset(source.at(0), 0xff, source.size() * sizeof(float));
    for (double value : Gradients(problem, RandomGradients(problem))[0].values()) {
      if (!std::isnan(value)) Expect(false, "a NaN was lost");
    }
  }
}

constexpr void (*kChecks[])(Kernels) = {
    EveryTail,
    EveryAlignment,
    EveryStreamCount,
    EveryTokenCount,
    NoColumns,
    RealWidthsAndScales,
    EveryOption,
    UnwantedOutputs,
    SaturatedGates,
    TinyNormEpsilon,
    OneHugeRowOfPhi,
    ConstantInputs,
    PostTransposesItsMatrix,
    EveryValueRoundsToNearestEven,
    OneSubnormalInALargeOutput,
    NanStaysInItsToken,
    BitsIgnoreBatchAndThreads,
    NanBitsIgnoreBatchAndAlignment,
    LargeOutputs,
    ConcurrentCalls,
    BitsIgnoreHowAPlainPhiIsRead,
    BitsIgnoreSplitColumns,
    GradientsAtEveryEdge,
    GradientBitsIgnoreThreadsAndAlignment,
    NanReachesTheGradientOfX,
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 1) {
    std::printf("default: %s\navailable:", Kernels::Default().name());
    for (const std::string& name : Kernels::Available()) std::printf(" %s", name.c_str());
    std::printf("\n");
    return 0;
  }
  const bool is_brief = argv[1] == std::string("--smoke");
  for (int i = 1 + is_brief; i < argc; ++i) {
    const Kernels set = Kernels::Named(argv[i]);
    Smoke(set);
    if (is_brief) continue;
    for (const auto check : kChecks) check(set);
  }
  std::printf("%zu cases passed\n", cases);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
