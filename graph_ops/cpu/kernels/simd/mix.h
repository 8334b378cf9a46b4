// Weighted sums of rows, out[i] = sum over j of weight[j,i] * in[j]: all of MhcPost, and h_in.
#pragma once

#include "instruction_set.h"
#include "nan.h"
#include "vec.h"

namespace mhc {
namespace {

// Two vectors of neighbouring columns, in whichever order is cheapest for their type to load and store.
struct Pair {
  Vec a, b;
};

template <class X>
MHC_INLINE Pair LoadPair(const X* from) {
  return {Widen(from), Widen(from + kLanes)};
}

MHC_INLINE Pair LoadPair(const BFloat16* from) {
  const Bits bits = Load<Bits>(from);
  return {AsVec(bits << 16), AsVec(bits & 0xffff0000)};
}

template <bool kBypassCache>
MHC_INLINE void Put(void* to, Bits bits) {
  kBypassCache ? StorePastCache(to, bits) : Store(to, bits);
}

template <bool kBypassCache>
MHC_INLINE void StorePair(float* to, Pair pair) {
  Put<kBypassCache>(to, AsBits(pair.a));
  Put<kBypassCache>(to + kLanes, AsBits(pair.b));
}

template <bool kBypassCache>
MHC_INLINE void StorePair(Float16* to, Pair pair) {
  Put<kBypassCache>(to, NarrowToFloat16(pair.a, pair.b));
}

template <bool kBypassCache>
MHC_INLINE void StorePair(BFloat16* to, Pair pair) {
  Put<kBypassCache>(to, NarrowToBFloat16(pair.a, pair.b));
}

#ifdef MHC_HAS_BFLOAT16_INSTRUCTIONS
// A bfloat16 whose stores are right only within RunsWithoutSubnormals.
enum class NormalBFloat16 : uint16_t {};

MHC_INLINE Pair LoadPair(const NormalBFloat16* from) {
  const Vec bits = InRegister(Load(from));
  return {WidenHalf(bits, 0), WidenHalf(bits, 1)};
}

template <bool kBypassCache>
MHC_INLINE void StorePair(NormalBFloat16* to, Pair pair) {
  Put<kBypassCache>(to, NarrowNormalValues(pair.a, pair.b));
}
#endif

// Gives every NaN a zero lower half. The sums inherit that, so rounding them to bfloat16 needs no test for NaN.
inline void CopyWeights(const float* from, size_t count, float* to) {
  for (size_t i = 0; i < count; ++i) to[i] = UnifyNan(from[i]);
}

// One token's sums.
template <class X>
struct Mix {
  const X* first;  // in[0]
  const X* rest;   // in[1], in[2], ...
  X* out;
  size_t stride;  // between rows of `rest`
  size_t inputs;
  size_t outputs;
  const float* weights;  // [inputs,outputs], from CopyWeights
  size_t out_stride = stride;
};

struct NoFetch {
  void operator()(size_t) const {}
};

// kPairColumns columns of kRows outputs from `row` on. fetch(j) runs as in[j] is read, to spread prefetches out.
template <size_t kRows, bool kBypassCache, class X, class Fetch = NoFetch>
MHC_INLINE void MixRows(const Mix<X>& mix, size_t row, size_t column, Fetch fetch = {}) {
  Pair sums[kRows];
  const Pair first = LoadPair(mix.first + column);
  if (row == 0) fetch(0);
#pragma GCC unroll 16
  for (size_t i = 0; i < kRows; ++i) {
    const Vec weight = Splat(mix.weights[row + i]);
    sums[i] = {FirstTerm(first.a, weight), FirstTerm(first.b, weight)};
  }
#pragma GCC unroll 4
  for (size_t j = 1; j < mix.inputs; ++j) {
    const Pair in = LoadPair(mix.rest + (j - 1) * mix.stride + column);
    if (row == 0) fetch(j);
#pragma GCC unroll 16
    for (size_t i = 0; i < kRows; ++i) {
      const Vec weight = Splat(mix.weights[j * mix.outputs + row + i]);
      sums[i] = {AddTerm(sums[i].a, in.a, weight), AddTerm(sums[i].b, in.b, weight)};
    }
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kRows; ++i) {
    StorePair<kBypassCache>(mix.out + (row + i) * mix.out_stride + column,
                            Pair{FinishSum(sums[i].a), FinishSum(sums[i].b)});
  }
}

// kPairColumns columns of every output, as many at once as the registers hold.
template <bool kBypassCache, size_t kRows = kMixRows, class X, class Fetch = NoFetch>
MHC_INLINE void MixStep(const Mix<X>& mix, size_t column, Fetch fetch = {}, size_t row = 0) {
  for (; row + kRows <= mix.outputs; row += kRows) MixRows<kRows, kBypassCache>(mix, row, column, fetch);
  if constexpr (kRows > 1) MixStep<kBypassCache, kRows / 2>(mix, column, fetch, row);
}

// Fewer columns than a step, through padded copies.
template <class X>
void MixNarrow(const Mix<X>& mix, size_t width) {
  X in[kMaxStreams + 1][kPairColumns] = {}, out[kMaxStreams][kPairColumns];
  for (size_t j = 0; j < mix.inputs; ++j) {
    __builtin_memcpy(in[j], j ? mix.rest + (j - 1) * mix.stride : mix.first, width * sizeof(X));
  }
  MixStep<false, 1>(Mix<X>{in[0], in[1], out[0], kPairColumns, mix.inputs, mix.outputs, mix.weights}, 0);
  for (size_t i = 0; i < mix.outputs; ++i) __builtin_memcpy(mix.out + i * mix.stride, out[i], width * sizeof(X));
}

// Columns [begin, end) of rows that are at least a step wide. The last step backs up rather than run past the end.
template <class X>
MHC_INLINE void MixColumns(const Mix<X>& mix, size_t begin, size_t end) {
  for (size_t column = begin; column < end; column += kPairColumns) {
    MixStep<false>(mix, Min(column, mix.stride - kPairColumns));
  }
}

}  // namespace
}  // namespace mhc
