// Pairs of vectors at the end of a row, for the backward kernels. `size` is how many columns exist; the rest are zero.
#pragma once

#include "mix.h"

namespace mhc {
namespace {

template <class X>
__attribute__((noinline)) Pair LoadShortPair(const X* from, size_t size) {
  X padded[kPairColumns] = {};
  __builtin_memcpy(padded, from, size * sizeof(X));
  return LoadPair(padded);
}

template <class X>
__attribute__((noinline)) void StoreShortPair(X* to, Pair pair, size_t size) {
  X padded[kPairColumns];
  StorePair<false>(padded, pair);
  __builtin_memcpy(to, padded, size * sizeof(X));
}

template <class X>
MHC_INLINE Pair LoadUpTo(const X* from, size_t size) {
  return size >= kPairColumns ? LoadPair(from) : LoadShortPair(from, size);
}

template <bool kBypassCache, class X>
MHC_INLINE void StoreUpTo(X* to, Pair pair, size_t size) {
  size >= kPairColumns ? StorePair<kBypassCache>(to, pair) : StoreShortPair(to, pair, size);
}

// Whether stores past the cache suit rows of this width, which are written side by side.
template <class X>
MHC_INLINE bool CanBypassCache(const X* rows, size_t width) {
  return !kStoresStrips && reinterpret_cast<uintptr_t>(rows) % kCacheLine == 0 && width % kLineColumns<X> == 0;
}

// sum += the lanes of left * right
MHC_INLINE Vec AddProducts(Vec sum, Pair left, Pair right) {
  return MulAdd(left.b, right.b, MulAdd(left.a, right.a, sum));
}

MHC_INLINE float SumLanes(Vec sum) {
  float total = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return UnifyNan(total);
}

}  // namespace
}  // namespace mhc
