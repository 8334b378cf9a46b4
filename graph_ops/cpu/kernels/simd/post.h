// MhcPost: y[i] = h_post[i] * h_out + sum over j of h_res[j,i] * x[j]. It is bound by memory.
#pragma once

#include <type_traits>

#include "mix.h"

namespace mhc {
namespace {

// Several pages, because a prefetch that must first walk the page tables takes far longer than memory does.
constexpr size_t kPostFarBytes = 16 << 10;

template <class X>
constexpr size_t kPostStep = RoundUp(kPairColumns, kLineColumns<X>);

template <class X>
MHC_INLINE size_t ColumnsBeforeLine(const X* row) {
  return -reinterpret_cast<uintptr_t>(row) % kCacheLine / sizeof(X);
}

// Prefetches one step's worth of an input. Memory is fastest when read in order, so a large x is first fetched that
// way, `far` tokens early. By its turn it has sunk to the second-level cache, so a short lead along each row will do.
template <bool kIsLarge, class X>
struct FetchAhead {
  const Mix<X>& mix;
  size_t column;
  size_t far;

  MHC_INLINE void operator()(size_t input) const {
    constexpr size_t kStep = kPostStep<X>, kNear = 512 / sizeof(X), kPage = 4096 / sizeof(X);
    // h_out is read in order anyway.
    if (input == 0) return Prefetch<1, kStep>(mix.first, column + (kIsLarge ? kPage : kNear));
    const size_t row = input - 1, near = row * mix.stride + column + kNear;
    if (kIsLarge) Prefetch<1, kStep>(mix.rest, (far * mix.stride + column) * mix.outputs + row * kStep);
    Prefetch<1, kStep>(mix.rest, near);
    if (!kIsLarge) Prefetch<1, kStep>(mix.out, near);
  }
};

// Whole cache lines of y, and at least one pair of vectors.
template <bool kBypassCache, class X, class Fetch>
MHC_INLINE void PostStep(const Mix<X>& mix, size_t column, Fetch fetch) {
  MixStep<kBypassCache>(mix, column, fetch);
  for (size_t pair = kPairColumns; pair < kPostStep<X>; pair += kPairColumns) MixStep<kBypassCache>(mix, column + pair);
}

template <bool kBypassCache, class X>
MHC_INLINE void PostLines(const Mix<X>& mix, size_t begin, size_t end, size_t far) {
  for (size_t column = begin; column < end; column += kPostStep<X>) {
    PostStep<kBypassCache>(mix, column, FetchAhead<kBypassCache, X>{mix, column, far});
  }
}

// A strip is computed aside, and leaves from there a row at a time. On Zen 3, stores past the cache are several times
// slower when they alternate between rows.
//
// kIsSkewed is for rows whose cache lines start at different columns. The strip is then one step longer, so that it
// holds each row's own lines, and the columns covered for certain start one line after `first`.
template <bool kIsSkewed, class X>
MHC_INLINE void PostStrips(const Mix<X>& mix, size_t first, size_t end, size_t far) {
  constexpr size_t kStep = kPostStep<X>, kStrip = 8 * kLineColumns<X>;
  alignas(kCacheLine) X aside[kMaxStreams][kStrip + kStep];
  for (size_t begin = first; begin < end; begin += kStrip) {
    const size_t size = Min(kStrip, end - begin);
    const Mix<X> strip{mix.first + begin, mix.rest + begin, aside[0],    mix.stride,
                       mix.inputs,        mix.outputs,      mix.weights, kStrip + kStep};
    for (size_t column = 0; kIsSkewed ? column <= size : column < size; column += kStep) {
      PostStep<false>(strip, column, FetchAhead<true, X>{mix, begin + column, far});
    }
    for (size_t i = 0; i < mix.outputs; ++i) {
      X* row = mix.out + i * mix.stride + begin;
      const size_t skew = kIsSkewed ? ColumnsBeforeLine(row) : 0;
      for (size_t column = skew; column < skew + size; column += sizeof(Bits) / sizeof(X)) {
        StorePastCache(row + column, Load<Bits>(&aside[i][column]));
      }
    }
  }
}

// kStreams is N, or 0 for any. RunsWithoutSubnormals relies on the noinline.
template <class X, size_t kStreams>
__attribute__((noinline)) void PostToken(const PostArgs& args, size_t token, bool bypass_cache) {
  const size_t n = kStreams ? kStreams : args.shape.streams, width = args.shape.width;
  float weights[(kMaxStreams + 1) * kMaxStreams];
  CopyWeights(args.h_post + token * n, n, weights);
  CopyWeights(args.h_res + token * n * n, n * n, weights + n);
  const Mix<X> mix{static_cast<const X*>(args.h_out) + token * width,
                   static_cast<const X*>(args.x) + token * n * width,
                   static_cast<X*>(args.y) + token * n * width,
                   width,
                   n + 1,
                   n,
                   weights};
  if (width < kPairColumns) return MixNarrow(mix, width);

  constexpr size_t kStep = kPostStep<X>;
  const bool is_skewed = bypass_cache && width % kLineColumns<X> != 0 && width >= 2 * kStep;
  const size_t begin = is_skewed ? kLineColumns<X> : Min(width, ColumnsBeforeLine(mix.out));
  const size_t end = is_skewed ? width - width % kStep - kStep : width - (width - begin) % kStep;
  const size_t far = Min(CeilDiv(kPostFarBytes, n * width * sizeof(X)), args.shape.tokens - 1 - token);
  MixColumns(mix, 0, begin);
  if (is_skewed) {
    PostStrips<true>(mix, 0, end, far);
  } else if (bypass_cache && width % kLineColumns<X> == 0) {
    kStoresStrips ? PostStrips<false>(mix, begin, end, far) : PostLines<true>(mix, begin, end, far);
  } else {
    PostLines<false>(mix, begin, end, far);
  }
  MixColumns(mix, end, width);
}

template <class X>
void PostBlock(const PostArgs& args, Range block, bool bypass_cache) {
  const size_t n = args.shape.streams;
  const auto run = n == 4 ? PostToken<X, 4> : n == 8 ? PostToken<X, 8> : PostToken<X, 0>;
  for (size_t token = block.begin; token < block.end; ++token) run(args, token, bypass_cache);
}

template <class X>
void PostTokens(const PostArgs& args, TokenQueue& queue, bool bypass_cache) {
  for (Range block = Claim(queue, true); block.begin < block.end; block = Claim(queue, false)) {
#ifdef MHC_HAS_BFLOAT16_INSTRUCTIONS
    // The CPU's own rounding is shorter, and gives the same bits unless a value is subnormal.
    if (std::is_same_v<X, BFloat16> && HasFastBFloat16(kAvx512) &&
        RunsWithoutSubnormals([&] { PostBlock<NormalBFloat16>(args, block, bypass_cache); })) {
      continue;
    }
#endif
    PostBlock<X>(args, block, bypass_cache);
  }
  if (bypass_cache) FenceStores();
}

}  // namespace
}  // namespace mhc
