// MhcPost's gradients, in one pass. With in = h_out, x[0], x[1], ... and y[i] = sum over j of weight[j,i] * in[j]:
//
//   grad_in[j] = sum over i of weight[j,i] * grad_y[i]
//   grad_weight[j,i] = in[j] . grad_y[i]
#pragma once

#include "edges.h"

namespace mhc {
namespace {

// kStreams is N, or 0 for any.
template <class X, size_t kStreams, bool kBypassCache>
void PostTokenBackward(const PostBackwardArgs& args, size_t token) {
  constexpr size_t kMost = kStreams ? kStreams : kMaxStreams, kAhead = 1024 / sizeof(X);
  const size_t n = kStreams ? kStreams : args.forward.shape.streams, width = args.forward.shape.width;
  const X* x = static_cast<const X*>(args.forward.x) + token * n * width;
  const X* h_out = static_cast<const X*>(args.forward.h_out) + token * width;
  const X* grad_y = static_cast<const X*>(args.grad_y) + token * n * width;
  X* grad_x = static_cast<X*>(args.grad_x) + token * n * width;
  X* grad_h_out = static_cast<X*>(args.grad_h_out) + token * width;
  float weights[(kMost + 1) * kMost];
  CopyWeights(args.forward.h_post + token * n, n, weights);
  CopyWeights(args.forward.h_res + token * n * n, n * n, weights + n);
  Vec dots[(kMost + 1) * kMost];
  for (size_t i = 0; i < (n + 1) * n; ++i) dots[i] = Vec{};

  const auto step = [&](size_t column, size_t size) __attribute__((always_inline)) {
    // Past a row's end comes the same row of the next token.
    const size_t ahead = column + kAhead + (column + kAhead < width ? 0 : (n - 1) * width);
    Pair grads[kMost];
    for (size_t i = 0; i < n; ++i) {
      grads[i] = LoadUpTo(grad_y + i * width + column, size);
      Prefetch<1, kPairColumns>(grad_y, i * width + ahead);
    }
#pragma GCC unroll 5
    for (size_t j = 0; j <= n; ++j) {
      const X* in = j ? x + (j - 1) * width : h_out;
      const Pair values = LoadUpTo(in + column, size);
      Prefetch<1, kPairColumns>(in, j ? ahead : column + kAhead);
      Pair sum = {};
      for (size_t i = 0; i < n; ++i) {
        const Vec weight = Splat(weights[j * n + i]);
        sum = {MulAdd(grads[i].a, weight, sum.a), MulAdd(grads[i].b, weight, sum.b)};
        dots[j * n + i] = AddProducts(dots[j * n + i], values, grads[i]);
      }
      StoreUpTo<kBypassCache>((j ? grad_x + (j - 1) * width : grad_h_out) + column, sum, size);
    }
  };
  const size_t rest = width % kPairColumns;
  for (size_t column = 0; column < width - rest; column += kPairColumns) step(column, kPairColumns);
  if (rest) step(width - rest, rest);

  for (size_t i = 0; i < n; ++i) args.grad_h_post[token * n + i] = SumLanes(dots[i]);
  for (size_t i = 0; i < n * n; ++i) args.grad_h_res[token * n * n + i] = SumLanes(dots[n + i]);
}

template <class X>
void PostBackward(const PostBackwardArgs& args, Range tokens, bool bypass_cache) {
  const size_t width = args.forward.shape.width;
  bypass_cache = bypass_cache && CanBypassCache(static_cast<X*>(args.grad_x), width) &&
                 CanBypassCache(static_cast<X*>(args.grad_h_out), width);
  const auto for_four = bypass_cache ? PostTokenBackward<X, 4, true> : PostTokenBackward<X, 4, false>;
  const auto run = args.forward.shape.streams == 4 ? for_four : PostTokenBackward<X, 0, false>;
  for (size_t token = tokens.begin; token < tokens.end; ++token) run(args, token);
  if (bypass_cache) FenceStores();
}

}  // namespace
}  // namespace mhc
