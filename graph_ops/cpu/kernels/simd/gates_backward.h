// From the gradients of a Pre's outputs to those of its logits, and to its PreFactors. Each lane is one token.
#pragma once

#include "edges.h"
#include "sinkhorn_backward.h"

namespace mhc {
namespace {

// grad_h_in . x[stream], which is the gradient of the weight that h_in gives that stream.
template <class X>
float ReadBackward(const PreBackwardArgs& args, size_t token, size_t stream) {
  constexpr size_t kAhead = 4096 / sizeof(X);
  const size_t n = args.forward.shape.streams, width = args.forward.shape.width, rest = width % kPairColumns;
  const X* grad_h_in = static_cast<const X*>(args.grad_h_in) + token * width;
  const X* x = static_cast<const X*>(args.forward.x) + (token * n + stream) * width;
  Pair sums = {};
  for (size_t column = 0; column < width - rest; column += kPairColumns) {
    const Pair values = LoadPair(x + column), grads = LoadPair(grad_h_in + column);
    sums = {MulAdd(values.a, grads.a, sums.a), MulAdd(values.b, grads.b, sums.b)};
    Prefetch<1, kPairColumns>(x, column + kAhead);
    if (stream == n - 1) Prefetch<2, kPairColumns>(grad_h_in, column + width);
  }
  const Pair last_values = LoadShortPair(x + width - rest, rest);
  const Pair last_grads = LoadShortPair(grad_h_in + width - rest, rest);
  return SumLanes(AddProducts(sums.a + sums.b, last_values, last_grads));
}

// Up to kDoubleLanes tokens, as the lanes of vectors. Each array is [T,size].
struct TokenLanes {
  size_t first, count;

  // Spare lanes repeat the last token.
  MHC_INLINE Doubles Gather(const float* array, size_t size, size_t index) const {
    Doubles values = {};
    for (size_t t = 0; t < kDoubleLanes; ++t) values[t] = array[(first + Min(t, count - 1)) * size + index];
    return values;
  }

  MHC_INLINE void Scatter(Doubles values, float* array, size_t size, size_t index) const {
    for (size_t t = 0; t < count; ++t) array[(first + t) * size + index] = UnifyNan(static_cast<float>(values[t]));
  }
};

inline Doubles SigmoidSlope(Doubles x) {
  const Doubles small = Exp(x < 0 ? x : -x);
  return small / ((1 + small) * (1 + small));
}

constexpr size_t CountSteps(const PreArgs& args) { return args.sinkhorn ? 2 * static_cast<size_t>(args.num_iters) : 0; }

inline size_t GatesScratchBytes(const PreArgs& args) {
  const size_t n = args.shape.streams;
  return (2 * n * (n + 2) + CountSteps(args) * StepSize(n)) * sizeof(Doubles);
}

// h_pre = sigmoid(logit) + hc_eps; h_post = 2 sigmoid(logit). h_in reads the streams through h_pre, or the premix.
// `grad` goes in with the N results of ReadBackward, and comes out as the gradient of the first 2 N logits.
inline void SigmoidsBackward(const PreBackwardArgs& args, TokenLanes tokens, const Doubles* logits, Doubles* grad,
                             float* read) {
  const PreArgs& forward = args.forward;
  const size_t n = forward.shape.streams;
  for (size_t i = 0; i < n; ++i) {
    Doubles grad_h_pre = args.grad_h_pre ? tokens.Gather(args.grad_h_pre, n, i) : Doubles{};
    if (forward.premix) {
      tokens.Scatter(tokens.Gather(forward.premix, n, i), read, n, i);
      tokens.Scatter(grad[i], args.grad_premix, n, i);
    } else {
      tokens.Scatter(1 / (1 + Exp(-logits[i])) + static_cast<double>(forward.hc_eps), read, n, i);
      grad_h_pre += grad[i];
    }
    grad[i] = grad_h_pre * SigmoidSlope(logits[i]);
    grad[n + i] = 2 * tokens.Gather(args.grad_h_post, n, i) * SigmoidSlope(logits[n + i]);
  }
}

// `scratch` starts with what SigmoidsBackward wants in `grad`.
inline void LogitsBackward(const PreBackwardArgs& args, TokenLanes tokens, const PreFactors& factors,
                           float* grad_logits, Doubles* scratch) {
  const PreArgs& forward = args.forward;
  const size_t n = forward.shape.streams, rows = n * (n + 2), steps = CountSteps(forward);
  Doubles *const grad = scratch, *const logits = grad + rows, *const history = logits + rows;
  for (size_t m = 0; m < rows; ++m) {
    const double alpha = forward.alpha[AlphaIndex(m, n)], bias = forward.bias[m];
    logits[m] = tokens.Gather(forward.normalised, rows, m) * alpha + bias;
  }
  SigmoidsBackward(args, tokens, logits, grad, factors.read);

  for (size_t i = 0; i < n * n; ++i) grad[2 * n + i] = tokens.Gather(args.grad_h_res, n * n, i);
  if (forward.sinkhorn && forward.hc_eps == 0) {
    LogSinkhornBackward(logits + 2 * n, n, steps, grad + 2 * n, history);
  } else if (forward.sinkhorn && n == 4) {
    SinkhornBackward(logits + 8, 4, steps, forward.hc_eps, grad + 8, history);
  } else if (forward.sinkhorn) {
    SinkhornBackward(logits + 2 * n, n, steps, forward.hc_eps, grad + 2 * n, history);
  }

  // normalised[m] = phi[m].x / rms, and the gradient of rms is x / (N * D * rms).
  const Doubles rms = tokens.Gather(forward.rms, 1, 0);
  Doubles through_rms = {};
  for (size_t m = 0; m < rows; ++m) {
    const Doubles grad_normalised = grad[m] * static_cast<double>(forward.alpha[AlphaIndex(m, n)]);
    tokens.Scatter(grad[m], grad_logits, rows, m);
    tokens.Scatter(grad_normalised / rms, factors.projected, rows, m);
    through_rms -= grad_normalised * tokens.Gather(forward.normalised, rows, m);
  }
  tokens.Scatter(through_rms / (rms * rms * static_cast<double>(n * forward.shape.width)), factors.own, 1, 0);
}

template <class X>
void GatesBackward(const PreBackwardArgs& args, Range block, const PreFactors& factors, float* grad_logits,
                   Doubles* scratch) {
  for (size_t first = block.begin; first < block.end; first += kDoubleLanes) {
    const TokenLanes tokens{first, Min(kDoubleLanes, block.end - first)};
    for (size_t t = 0; t < kDoubleLanes; ++t) {
      for (size_t j = 0; j < args.forward.shape.streams; ++j) {
        scratch[j][t] = t < tokens.count ? ReadBackward<X>(args, first + t, j) : 0;
      }
    }
    LogitsBackward(args, tokens, factors, grad_logits, scratch);
  }
}

}  // namespace
}  // namespace mhc
