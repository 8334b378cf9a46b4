// h_in = sum over j of h_pre[j] * x[j], for tokens whose gates are known.
//
// This is bound by memory and the projection by arithmetic, so one block's h_in is done in slices inside the next
// block's projection, where it costs little. With 16 registers, deferring slows the projection by more than it saves,
// so without kDefersHIn the backlog is finished at once.
#pragma once

#include "mix.h"

namespace mhc {
namespace {

// Some whole steps of one token's h_in.
template <class X>
struct Slice {
  const X* x;
  X* h_in;
  const float* weights;
  size_t streams;
  size_t width;
  size_t steps;
  size_t x_ahead;  // from `x` to the columns that are worth prefetching

  static constexpr size_t kAhead = 1024 / sizeof(X);

  // A constant N saves a loop.
  MHC_INLINE void Step() { __builtin_expect(streams == 4, true) ? Step(4) : Step(streams); }

  // A tile prefetches the first four streams, spread over its own work.
  MHC_INLINE void Step(size_t n) {
    MixRows<1, false>(Mix<X>{x, x + width, h_in, width, n, 1, weights}, 0, 0);
    Prefetch<1, kPairColumns>(h_in, kAhead);
    for (size_t j = 4; j < n; ++j) Prefetch<2, kPairColumns>(x, j * width + x_ahead);
    x += kPairColumns, h_in += kPairColumns, --steps;
  }
};

template <class X>
class Backlog {
 public:
  Backlog() = default;

  // `weights` is [tokens,N], from CopyWeights.
  Backlog(const X* x, const float* weights, X* h_in, const Shape& shape)
      : x_(x), weights_(weights), h_in_(h_in), left_(shape) {
    const size_t width = shape.width;
    if (width >= kPairColumns) return;
    while (left_.tokens) {
      MixNarrow(Mix<X>{x_, x_ + width, h_in_, width, shape.streams, 1, weights_}, width);
      NextToken();
    }
  }

  // At most this many steps. A row's last slice backs up rather than run past the end.
  MHC_INLINE Slice<X> Take(size_t steps) {
    const size_t width = left_.width;
    if (left_.tokens == 0) return {};
    steps = Min(steps, Min(CeilDiv(width - column_, kPairColumns), width / kPairColumns));
    const size_t begin = Min(column_, width - steps * kPairColumns);
    column_ = begin + steps * kPairColumns;
    // Past a row's end comes the same row of the next token.
    const size_t skip = begin + Slice<X>::kAhead < width ? 0 : (left_.streams - 1) * width;
    const Slice<X> slice{x_ + begin, h_in_ + begin, weights_, left_.streams, width, steps, Slice<X>::kAhead + skip};
    if (column_ == width) NextToken();
    return slice;
  }

  void Finish() {
    while (left_.tokens) {
      Slice<X> slice = Take(left_.width);
      while (slice.steps) slice.Step();
    }
  }

 private:
  MHC_INLINE void NextToken() {
    x_ += left_.streams * left_.width, weights_ += left_.streams, h_in_ += left_.width;
    column_ = 0, --left_.tokens;
  }

  const X* x_ = nullptr;
  const float* weights_ = nullptr;
  X* h_in_ = nullptr;
  Shape left_{0, 0, 0};
  size_t column_ = 0;
};

}  // namespace
}  // namespace mhc
