// The parts of Pre's gradients that are as wide as x. PreFactors has the formulas.
#pragma once

#include <type_traits>

#include "edges.h"

namespace mhc {
namespace {

template <class X>
void ReadBackward(const PreBackwardArgs& args, size_t token, float* grad_read) {
  constexpr size_t kAhead = 4096 / sizeof(X);
  const size_t n = args.forward.shape.streams, width = args.forward.shape.width, rest = width % kPairColumns;
  const X* grad_h_in = static_cast<const X*>(args.grad_h_in) + token * width;
  for (size_t j = 0; j < n; ++j) {
    const X* x = static_cast<const X*>(args.forward.x) + (token * n + j) * width;
    Pair sums = {};
    for (size_t column = 0; column < width - rest; column += kPairColumns) {
      const Pair values = LoadPair(x + column), grads = LoadPair(grad_h_in + column);
      sums = {MulAdd(values.a, grads.a, sums.a), MulAdd(values.b, grads.b, sums.b)};
      Prefetch<1, kPairColumns>(x, column + kAhead);
      if (j == n - 1) Prefetch<2, kPairColumns>(grad_h_in, column + width);
    }
    const Pair last_values = LoadShortPair(x + width - rest, rest),
               last_grads = LoadShortPair(grad_h_in + width - rest, rest);
    grad_read[j] = SumLanes(AddProducts(sums.a + sums.b, last_values, last_grads));
  }
}

// Both products are made of tiles of kTileRows panels, which fill the registers.
constexpr size_t kPanelPairs = kTileTokens / 2;
constexpr size_t kPanelColumns = kPanelPairs * kPairColumns;
constexpr size_t kTileRows = 6;
// The panels of this many tokens stay in the first-level cache.
constexpr size_t kStripTokens = 24;

// Neighbouring columns of one row, in the order that LoadPair gives for x.
struct Panel {
  Pair pairs[kPanelPairs];
};

inline size_t StripScratchBytes(size_t streams) {
  return (2 * kStripColumns / kPanelColumns * streams * (streams + 2) + kStripTokens) * sizeof(Panel);
}

// result[r] = sum over k of factors[r * across + k * along] * panels[k], or with kAdds, += that.
// fetch(k) spreads prefetches out.
template <size_t kRows, bool kAdds, class Fetch>
MHC_INLINE void MultiplyPanels(const float* factors, size_t across, size_t along, const Panel* panels, size_t count,
                               Panel* result, Fetch fetch) {
  Vec sums[kRows][2 * kPanelPairs] = {};
#pragma GCC unroll 1
  for (size_t k = 0; k < count; ++k, factors += along) {
    Vec columns[2 * kPanelPairs];
#pragma GCC unroll 16
    for (size_t v = 0; v < 2 * kPanelPairs; ++v)
      columns[v] = InRegister(v % 2 ? panels[k].pairs[v / 2].b : panels[k].pairs[v / 2].a);
#pragma GCC unroll 16
    for (size_t r = 0; r < kRows; ++r) {
      const Vec factor = Splat(factors[r * across]);
#pragma GCC unroll 16
      for (size_t v = 0; v < 2 * kPanelPairs; ++v) sums[r][v] = MulAdd(columns[v], factor, sums[r][v]);
    }
    fetch(k);
  }
#pragma GCC unroll 16
  for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (size_t p = 0; p < kPanelPairs; ++p) {
      Pair& pair = result[r].pairs[p];
      pair.a = kAdds ? pair.a + sums[r][2 * p] : sums[r][2 * p];
      pair.b = kAdds ? pair.b + sums[r][2 * p + 1] : sums[r][2 * p + 1];
    }
  }
}

// Prefetches a panel of each of some rows, one row to a call.
template <class X>
struct FetchRows {
  const X* base;
  size_t offset;
  size_t stride;
  size_t rows;

  MHC_INLINE void operator()(size_t row) const {
    if (row < rows) Prefetch<2, kPanelColumns>(base, offset + row * stride);
  }
};

// As MultiplyPanels, for the first rows of `left`. Returns how many it did. `projected` is [tokens,M]. With kAdds the
// sum is over its tokens, for grad_phi. Without, it is over M, for grad_x.
template <bool kAdds, class X>
MHC_SHORT_OF_REGISTERS size_t MultiplyRows(size_t left, const float* projected, size_t stride, const Panel* panels,
                                           size_t count, Panel* result, const FetchRows<X>& fetch) {
  const size_t across = kAdds ? 1 : stride, along = kAdds ? stride : 1;
  if (left >= kTileRows) {
    MultiplyPanels<kTileRows, kAdds>(projected, across, along, panels, count, result, fetch);
    return kTileRows;
  }
  MultiplyPanels<1, kAdds>(projected, across, along, panels, count, result, fetch);
  return 1;
}

// grad_x and grad_phi for some columns of one stream. Their part of phi stays in the cache while all tokens pass by.
template <class X>
class Strip {
 public:
  Strip(const PreBackwardArgs& args, const PreFactors& factors, size_t stream, Range columns, bool bypass_cache,
        Panel* scratch)
      : args_(args),
        factors_(factors),
        n_(args.forward.shape.streams),
        width_(args.forward.shape.width),
        rows_(n_ * (n_ + 2)),
        stream_(stream),
        first_(stream * width_ + columns.begin),
        size_(columns.end - columns.begin),
        x_(static_cast<const X*>(args.forward.x)),
        grad_h_in_(static_cast<const X*>(args.grad_h_in)),
        bypass_cache_(bypass_cache && CanBypassCache(static_cast<X*>(args.grad_x), width_)),
        wide_x_(scratch),
        phi_(wide_x_ + kStripTokens),
        grad_phi_(phi_ + CeilDiv(size_, kPanelColumns) * rows_) {}

  void Run() {
    __builtin_memset(grad_phi_, 0, CeilDiv(size_, kPanelColumns) * rows_ * sizeof(Panel));
    if (args_.grad_x) PackPhi();
    for (size_t token = 0; token < args_.forward.shape.tokens; token += kStripTokens) {
      const size_t tokens = Min(kStripTokens, args_.forward.shape.tokens - token);
      for (size_t column = 0; column < size_; column += kPanelColumns) {
        WidenX(token, tokens, column);
        if (args_.grad_phi) AddToGradPhi(token, tokens, column);
        if (args_.grad_x)
          bypass_cache_ ? WriteGradX<true>(token, tokens, column) : WriteGradX<false>(token, tokens, column);
      }
    }
    if (bypass_cache_) FenceStores();
    if (args_.grad_phi) UnpackGradPhi();
  }

 private:
  // Where a pair keeps the column that comes i-th in memory.
  static constexpr size_t PlaceOf(size_t i) { return std::is_same_v<X, BFloat16> ? i % 2 * kLanes + i / 2 : i; }

  MHC_INLINE Pair& PairAt(Panel* panels, size_t row, size_t column) const {
    return panels[column / kPanelColumns * rows_ + row].pairs[column % kPanelColumns / kPairColumns];
  }

  void PackPhi() {
    for (size_t m = 0; m < rows_; ++m) {
      const float* row = args_.forward.phi + m * n_ * width_ + first_;
      for (size_t column = 0; column < RoundUp(size_, kPanelColumns); column += kPairColumns) {
        float from[kPairColumns], to[kPairColumns];
        Store(from, column < size_ ? LoadUpTo(row + column, size_ - column) : Pair{});
#pragma GCC unroll 32
        for (size_t i = 0; i < kPairColumns; ++i) to[PlaceOf(i)] = from[i];
        PairAt(phi_, m, column) = Load<Pair>(to);
      }
    }
  }

  void UnpackGradPhi() {
    for (size_t m = 0; m < rows_; ++m) {
      float* row = args_.grad_phi + m * n_ * width_ + first_;
      for (size_t column = 0; column < size_; column += kPairColumns) {
        float from[kPairColumns], to[kPairColumns];
        Store(from, PairAt(grad_phi_, m, column));
#pragma GCC unroll 32
        for (size_t i = 0; i < kPairColumns; ++i) to[i] = from[PlaceOf(i)];
        StoreUpTo<false>(row + column, Load<Pair>(to), size_ - column);
      }
    }
  }

  void WidenX(size_t token, size_t tokens, size_t column) {
    const size_t stride = n_ * width_, size = size_ - column;
    const X* x = x_ + token * stride + first_ + column;
    for (size_t t = 0; t < tokens; ++t) {
      for (size_t p = 0, at = 0; p < kPanelPairs; ++p, at += kPairColumns) {
        wide_x_[t].pairs[p] = at < size ? LoadUpTo(x + t * stride + at, size - at) : Pair{};
      }
    }
  }

  // A few panels on in these tokens' rows or, past the strip's end, in those of the next tokens.
  FetchRows<X> FetchAhead(const X* base, size_t first, size_t stride, size_t token, size_t column) const {
    const size_t ahead = column + 512 / sizeof(X);
    const size_t offset = ahead < size_ ? ahead : kStripTokens * stride + ahead - size_;
    return {base, token * stride + first + offset, stride, kStripTokens};
  }

  void AddToGradPhi(size_t token, size_t tokens, size_t column) {
    Panel* totals = grad_phi_ + column / kPanelColumns * rows_;
    FetchRows<X> fetch = FetchAhead(x_, first_, n_ * width_, token, column);
    for (size_t m = 0; m < rows_; fetch.rows = 0) {
      m += MultiplyRows<true>(rows_ - m, factors_.projected + token * rows_ + m, rows_, wide_x_, tokens, totals + m,
                              fetch);
    }
  }

  template <bool kBypassCache>
  void WriteGradX(size_t token, size_t tokens, size_t column) {
    const size_t size = size_ - column, stride = n_ * width_, first_of_h_in = first_ - stream_ * width_;
    const Panel* phi = phi_ + column / kPanelColumns * rows_;
    const X* grad_h_in = grad_h_in_ + token * width_ + first_of_h_in + column;
    X* grad_x = static_cast<X*>(args_.grad_x) + token * stride + first_ + column;
    // Successive tiles prefetch for grad_h_in, for x unless grad_phi's tiles do, and for grad_x if it will be read.
    FetchRows<X> fetches[4] = {FetchAhead(grad_h_in_, first_of_h_in, width_, token, column)};
    if (!args_.grad_phi) fetches[1] = FetchAhead(x_, first_, stride, token, column);
    if (!kBypassCache) fetches[2] = FetchAhead(static_cast<X*>(args_.grad_x), first_, stride, token, column);
    for (size_t t = 0, tile = 0; t < tokens; ++tile) {
      Panel sums[kTileRows];
      const size_t count = MultiplyRows<false>(tokens - t, factors_.projected + (token + t) * rows_, rows_, phi, rows_,
                                               sums, fetches[Min(tile, 3)]);
      for (size_t r = 0; r < count; ++r, ++t) {
        const Vec read = Splat(factors_.read[(token + t) * n_ + stream_]), own = Splat(factors_.own[token + t]);
        // A NaN from phi may have any lower half, which rounding to bfloat16 could carry into a number.
        const auto finish = [&](Vec sum, Vec grad, Vec x) {
          sum = MulAdd(own, x, MulAdd(read, grad, sum));
          return sum == sum ? sum : Splat(kNan);
        };
        for (size_t p = 0, at = 0; p < kPanelPairs && at < size; ++p, at += kPairColumns) {
          const Pair sum = sums[r].pairs[p], x = wide_x_[t].pairs[p];
          const Pair grad = LoadUpTo(grad_h_in + t * width_ + at, size - at);
          StoreUpTo<kBypassCache>(grad_x + t * stride + at,
                                  Pair{finish(sum.a, grad.a, x.a), finish(sum.b, grad.b, x.b)}, size - at);
        }
      }
    }
  }

  const PreBackwardArgs& args_;
  const PreFactors factors_;
  const size_t n_, width_, rows_, stream_;
  const size_t first_;  // of the strip's columns, among a token's N * D
  const size_t size_;
  const X* const x_;
  const X* const grad_h_in_;
  const bool bypass_cache_;
  Panel* const wide_x_;    // [kStripTokens]
  Panel* const phi_;       // [panels,M]
  Panel* const grad_phi_;  // likewise
};

}  // namespace
}  // namespace mhc
