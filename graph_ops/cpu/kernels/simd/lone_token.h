// The projection of a single token by a plain phi. It would use a packed chunk only once, so it reads phi in place.
// Its time goes to that read, which is fastest along whole rows. Each sum has the bits that a tile would give it.
#pragma once

#include "mix.h"
#include "phi.h"

namespace mhc {
namespace {

// Two quads of two chunks at a time give four sums, which is enough to hide the latency of a multiply-add.
constexpr size_t kLoneQuads = 2;
constexpr size_t kLoneChunks = 2;

// Sets the partial sums of kLoneChunks chunks. With kSquares, it also adds their x^2 to `squares`.
template <bool kSquares, class X>
MHC_INLINE void MultiplyInPlace(const float* rows, const Layout& layout, const X* x, Vec* partials, Vec& squares) {
  static_assert(kLoneChunks * kLanes == kPairColumns, "each turn squares one pair");
  Vec sums[kLoneChunks][kLoneQuads] = {};
  for (size_t turn = 0; turn < kChunkLanes / kLanes; ++turn) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kLoneChunks * kLoneQuads; ++i) {
      const size_t chunk = i / kLoneQuads, quad = i % kLoneQuads, column = chunk * kChunkLanes + turn * kLanes;
      Vec parts[4];
      GatherQuads(rows + 4 * quad * layout.columns + column, layout.columns, parts);
#pragma GCC unroll 4
      for (size_t part = 0; part < 4; ++part) {
        const Vec values = Spread(x + column + part / 2 * 2 * kQuadColumns, part % 2);
        sums[chunk][quad] = MulAdd(values, parts[part], sums[chunk][quad]);
      }
    }
    if (!kSquares) continue;
    const Pair values = LoadPair(x + turn * kPairColumns);
    squares = MulAdd(values.b, values.b, MulAdd(values.a, values.a, squares));
  }
  for (size_t chunk = 0; chunk < kLoneChunks; ++chunk) {
    for (size_t quad = 0; quad < kLoneQuads; ++quad) partials[chunk * (layout.quads + 1) + quad] = sums[chunk][quad];
  }
}

// Does the leading `groups` that it can, as Projection::RunGroups would, and returns the rest.
// It needs whole groups, and rows in eights, as they are for any even N.
template <class X>
Range ProjectLoneToken(const float* phi, const Layout& layout, const X* x, Range groups, Vec* partials) {
  constexpr size_t kStride = kLoneChunks * kChunkLanes;
  const size_t end = Min(groups.end, layout.columns / layout.group_columns()), size = layout.quads + 1;
  if (layout.rows % (4 * kLoneQuads) != 0 || end <= groups.begin) return groups;
  __builtin_memset(partials + groups.begin * kGroupChunks * size, 0,
                   (end - groups.begin) * kGroupChunks * size * sizeof(Vec));
  for (size_t row = 0; row < layout.rows; row += 4 * kLoneQuads) {
    for (size_t group = groups.begin; group < end; ++group) {
      Vec squares = {};
      for (size_t at = group * layout.group_columns(); at < (group + 1) * layout.group_columns(); at += kStride) {
        const float* rows = phi + row * layout.columns + at;
        Vec* sums = partials + at / kChunkLanes * size + row / 4;
        row == 0 ? MultiplyInPlace<true>(rows, layout, x + at, sums, squares)
                 : MultiplyInPlace<false>(rows, layout, x + at, sums, squares);
      }
      if (row == 0) partials[(group + 1) * kGroupChunks * size - 1] = squares;
    }
  }
  return {end, groups.end};
}

}  // namespace
}  // namespace mhc
