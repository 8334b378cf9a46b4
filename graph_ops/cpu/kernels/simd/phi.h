// The order in which the projection reads phi, and the packing that makes it one sequential stream.
//
// A vector of phi is a quad: four rows by kLanes / 4 neighbouring columns. Rows are taken a tile of five or six quads
// at a time, and columns a chunk at a time. Packed phi is [chunk][tile][columns][quad of the tile], with zeros up to
// whole tiles and steps.
#pragma once

#include "instruction_set.h"
#include "vec.h"

namespace mhc {
namespace {

// A chunk of phi stays in the first-level cache while all the tokens of a block pass by.
constexpr size_t kChunkLanes = 256;
// A sum of squares runs on through a group of chunks: as many additions as the other sums take in one chunk.
constexpr size_t kGroupChunks = 4;

struct Layout {
  size_t rows;
  size_t columns;
  size_t lane_columns;  // 2 where a lane holds a pair of bfloat16
  size_t tile_quads;
  size_t quads;  // in whole tiles

  constexpr size_t step() const { return kPairColumns * lane_columns; }

  // The chunk that starts at `column` is whole steps, or else the last few columns on their own.
  constexpr size_t ChunkSize(size_t column) const {
    const size_t left = columns - column;
    return left < step() ? left : Min(kChunkLanes * lane_columns, left - left % step());
  }

  constexpr size_t chunks() const {
    return CeilDiv(columns - columns % step(), kChunkLanes * lane_columns) + (columns % step() != 0);
  }

  constexpr size_t group_columns() const { return kGroupChunks * kChunkLanes * lane_columns; }
  constexpr size_t groups() const { return CeilDiv(columns, group_columns()); }

  // Of the chunk that starts at `column`.
  constexpr bool EndsGroup(size_t column) const {
    const size_t end = column + ChunkSize(column);
    return (end & (group_columns() - 1)) == 0 || end == columns;
  }
};

constexpr Layout LayoutOf(const Phi& phi) {
  const size_t quads = CeilDiv(phi.rows, 4);
  const size_t tile_quads = RoundUp(quads, 5) < RoundUp(quads, 6) ? 5 : 6;
  return {phi.rows, phi.columns, phi.format == PhiFormat::kBFloat16Dot ? 2u : 1u, tile_quads,
          RoundUp(quads, tile_quads)};
}

inline void Convert(float value, float& to) { to = value; }
inline void Convert(float value, BFloat16& to) { to = static_cast<BFloat16>(Load<uint32_t>(&value) >> 16); }

// `size` columns of four rows.
template <class W>
MHC_INLINE void PackQuads(const float* from, size_t stride, size_t size, W* to, size_t tile_rows) {
  for (size_t column = 0; column < size; column += kLanes) {
    Vec quads[4];
    GatherQuads(from + column, stride, quads);
    for (size_t i = 0; i < 4; ++i) Store(to + (column + i * kQuadColumns) * tile_rows, quads[i]);
  }
}

// Packs the chunk that starts at `column`. Each row has kWidth columns in a quad.
template <size_t kWidth, class W>
void PackChunk(const float* phi, const Layout& layout, size_t column, W* packed) {
  const size_t size = layout.ChunkSize(column), padded_size = RoundUp(size, 8 * kWidth);
  const size_t tile_rows = 4 * layout.tile_quads;
  for (size_t row = 0; row < 4 * layout.quads; ++row) {
    W* to = packed + (row - row % tile_rows) * padded_size + row % tile_rows * kWidth;
    // A plain phi is packed on every call, so the common case takes whole vectors.
    if (sizeof(W) == sizeof(float) && row % 4 == 0 && row + 4 <= layout.rows && size == padded_size) {
      PackQuads(phi + row * layout.columns + column, layout.columns, size, to, tile_rows);
      row += 3;
      continue;
    }
    const size_t count = row < layout.rows ? size : 0;
    for (size_t i = 0; i < padded_size; ++i) {
      Convert(i < count ? phi[row * layout.columns + column + i] : 0, to[i / kWidth * kWidth * tile_rows + i % kWidth]);
    }
  }
}

template <size_t kWidth, class W>
void PackChunks(const float* phi, const Layout& layout, W* packed) {
  for (size_t column = 0; column < layout.columns; column += layout.ChunkSize(column)) {
    PackChunk<kWidth>(phi, layout, column, packed + column * 4 * layout.quads);
  }
}

constexpr bool kIsTileSmall = kTileTokens < 4;

// A small tile spends as long on widening a bfloat16 phi as on multiplying. So a call of three tiles or more widens
// each chunk once for a whole block. The bits are the same either way.
constexpr bool WidensChunks(const Phi& phi, size_t block_tokens) {
  return kIsTileSmall && phi.format == PhiFormat::kBFloat16 && block_tokens > 2 * kTileTokens;
}

inline void WidenChunk(const BFloat16* packed, const Layout& layout, size_t column, Vec* wide) {
  const size_t count = 4 * layout.quads * RoundUp(layout.ChunkSize(column), layout.step()) / kLanes;
  const BFloat16* from = packed + column * 4 * layout.quads;
  for (size_t i = 0; i < count; ++i) wide[i] = Widen(from + i * kLanes);
}

inline size_t PackedBytes(const Phi& phi) {
  const Layout layout = LayoutOf(phi);
  return 4 * layout.quads * RoundUp(layout.columns, layout.step()) * (phi.format == PhiFormat::kFloat32 ? 4 : 2);
}

inline void Pack(const float* values, const Phi& phi, void* packed) {
  const Layout layout = LayoutOf(phi);
  if (phi.format == PhiFormat::kFloat32) return PackChunks<kQuadColumns>(values, layout, static_cast<float*>(packed));
  const auto pack =
      layout.lane_columns == 1 ? PackChunks<kQuadColumns, BFloat16> : PackChunks<2 * kQuadColumns, BFloat16>;
  pack(values, layout, static_cast<BFloat16*>(packed));
}

}  // namespace
}  // namespace mhc
