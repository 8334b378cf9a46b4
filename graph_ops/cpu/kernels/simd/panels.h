// The tiles of Pre's backward pass: a few rows by one panel of columns, which together fill the registers.
#pragma once

#include <type_traits>

#include "mix.h"

namespace mhc {
namespace {

constexpr size_t kPanelPairs = kTileTokens / 2;
constexpr size_t kPanelColumns = kPanelPairs * kPairColumns;
constexpr size_t kTileRows = 6;

// Neighbouring columns of one row, in the order that LoadPair gives for x.
struct Panel {
  Pair pairs[kPanelPairs];
};

// Member by member, which compilers keep in registers.
MHC_INLINE Panel CopyOf(const Panel& panel) {
  Panel copy;
#pragma GCC unroll 16
  for (size_t p = 0; p < kPanelPairs; ++p) copy.pairs[p] = {panel.pairs[p].a, panel.pairs[p].b};
  return copy;
}

MHC_INLINE Pair Add(const Pair& sum, const Pair& term) { return {sum.a + term.a, sum.b + term.b}; }

MHC_INLINE Pair AddScaled(const Pair& sum, const Pair& term, Vec factor) {
  return {MulAdd(term.a, factor, sum.a), MulAdd(term.b, factor, sum.b)};
}

enum class Order { kOfMemory, kOfLoadPair };

// From the other order into kOrder. LoadPair puts bfloat16's even columns in `a` and its odd ones in `b`.
template <Order kOrder, class X>
MHC_INLINE Pair Reorder(Pair pair) {
  if (!std::is_same_v<X, BFloat16>) return pair;
  float from[kPairColumns], to[kPairColumns];
  Store(from, pair);
#pragma GCC unroll 32
  for (size_t column = 0; column < kPairColumns; ++column) {
    const size_t place = column % 2 * kLanes + column / 2;
    if (kOrder == Order::kOfMemory) {
      to[column] = from[place];
    } else {
      to[place] = from[column];
    }
  }
  return Load<Pair>(to);
}

// A panel's columns in successive rows.
template <class X>
struct Rows {
  X* first;
  size_t stride;

  MHC_INLINE X* at(size_t row, size_t pair = 0) const { return first + row * stride + pair * kPairColumns; }
  // No rows stay no rows.
  MHC_INLINE Rows from(size_t row, size_t column = 0) const { return {first ? at(row) + column : nullptr, stride}; }
};

// Prefetches a panel of kTileRows rows, a cache line to a call. In a burst, they would stall the arithmetic.
// `ahead` may lead outside the array.
template <class X>
MHC_INLINE void FetchLine(Rows<X> rows, size_t ahead, size_t call) {
  constexpr size_t kLines = CeilDiv(kPanelColumns, kLineColumns<X>);
  const size_t line = Min(call, kTileRows * kLines - 1);
  Prefetch<2>(rows.first, ahead + line / kLines * rows.stride + line % kLines * kLineColumns<X>);
}

// sums[r] = sum over k of factors[r * across + k * along] * panel(k)
template <size_t kRows, class GetPanel>
MHC_INLINE void MultiplyPanels(const float* factors, size_t across, size_t along, size_t count, Panel (&sums)[kRows],
                               GetPanel panel) {
#pragma GCC unroll 1
  for (size_t k = 0; k < count; ++k, factors += along) {
    Panel columns = panel(k);
#pragma GCC unroll 16
    for (Pair& pair : columns.pairs) pair = {InRegister(pair.a), InRegister(pair.b)};
#pragma GCC unroll 16
    for (size_t r = 0; r < kRows; ++r) {
      const Vec factor = Splat(factors[r * across]);
#pragma GCC unroll 16
      for (size_t p = 0; p < kPanelPairs; ++p) sums[r].pairs[p] = AddScaled(sums[r].pairs[p], columns.pairs[p], factor);
    }
  }
}

// A few rows of grad_phi, from a block of tokens.
template <class X>
struct GradPhiTile {
  const float* projected;  // [tokens,M], from the tile's first row on
  size_t projected_stride;
  size_t tokens;
  Rows<const X> x;
  size_t x_ahead;
  Panel* wide_x;  // [tokens]. Rows of x itself would evict each other from the first-level cache.
  Panel* totals;
};

// A panel's first tile fills wide_x for the others.
template <size_t kRows, bool kIsFirst, class X>
MHC_SHORT_OF_REGISTERS void AddToGradPhi(const GradPhiTile<X>& given) {
  const GradPhiTile<X> tile = given;  // or the compiler must assume that each store changes it
  Panel sums[kRows] = {};
  MultiplyPanels(tile.projected, 1, tile.projected_stride, tile.tokens, sums, [&](size_t t) {
    FetchLine(tile.x, tile.x_ahead, t);
#pragma GCC unroll 16
    for (size_t p = 0; kIsFirst && p < kPanelPairs; ++p) tile.wide_x[t].pairs[p] = LoadPair(tile.x.at(t, p));
    return CopyOf(tile.wide_x[t]);
  });
#pragma GCC unroll 16
  for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (size_t p = 0; p < kPanelPairs; ++p) tile.totals[r].pairs[p] = Add(tile.totals[r].pairs[p], sums[r].pairs[p]);
  }
}

// A few tokens of grad_x. The factors are as in PreFactors, from the tile's first token on.
template <class X>
struct GradXTile {
  const float* projected;
  const float* read;  // of this stream
  const float* own;
  size_t streams;
  const Panel* phi;  // [M]
  const Panel* wide_x;
  Rows<const X> grad_h_in;
  Rows<const X> addend;  // laid out as x is, like grad_x
  Rows<X> grad_x;
  size_t x_ahead;
  size_t grad_h_in_ahead;
};

template <size_t kRows, bool kAdds, bool kBypassCache, class X>
MHC_SHORT_OF_REGISTERS void WriteGradX(const GradXTile<X>& given) {
  const GradXTile<X> tile = given;
  const size_t rows = tile.streams * (tile.streams + 2);
  Panel sums[kRows] = {};
  MultiplyPanels(tile.projected, rows, 1, rows, sums, [&](size_t m) {
    FetchLine(tile.grad_h_in, tile.grad_h_in_ahead, m);
    if (kAdds) FetchLine(tile.addend, tile.x_ahead, m);
    if (!kBypassCache) FetchLine(tile.grad_x, tile.x_ahead, m);
    return CopyOf(tile.phi[m]);
  });
#pragma GCC unroll 16
  for (size_t t = 0; t < kRows; ++t) {
    const Vec read = Splat(tile.read[t * tile.streams]), own = Splat(tile.own[t]);
#pragma GCC unroll 16
    for (size_t p = 0; p < kPanelPairs; ++p) {
      Pair sum = AddScaled(sums[t].pairs[p], LoadPair(tile.grad_h_in.at(t, p)), read);
      sum = AddScaled(sum, tile.wide_x[t].pairs[p], own);
      if (kAdds) sum = Add(sum, LoadPair(tile.addend.at(t, p)));
      sums[t].pairs[p] = {InRegister(sum.a), InRegister(sum.b)};
    }
  }
  // After all the loads, which would wait for a store to the same place in another page.
#pragma GCC unroll 16
  for (size_t t = 0; t < kRows; ++t) {
#pragma GCC unroll 16
    for (size_t p = 0; p < kPanelPairs; ++p) StorePair<kBypassCache>(tile.grad_x.at(t, p), sums[t].pairs[p]);
  }
}

}  // namespace
}  // namespace mhc
