// phi[m].x[t] and x[t].x[t] for a block of tokens, each left as a few partial sums.
//
// A sum sees the same operations in the same order whatever tokens share its tile, which is why a token's bits do not
// depend on its batch.
#pragma once

#include <type_traits>

#include "backlog.h"
#include "phi.h"

namespace mhc {
namespace {

// Arithmetic on float32 lanes, with phi stored as W.
template <class Weight>
struct WideProduct {
  using W = Weight;
  static constexpr size_t kLaneColumns = 1;

  static MHC_INLINE Vec LoadQuad(const W* from) { return Widen(from); }
  template <class X>
  static MHC_INLINE Vec LoadColumns(const X* from, size_t half) {
    return Spread(from, half);
  }
  template <class X>
  static MHC_INLINE Pair LoadStep(const X* from) {
    return LoadPair(from);
  }
  static MHC_INLINE Vec Accumulate(Vec a, Vec b, Vec sum) { return MulAdd(a, b, sum); }
};

#ifdef MHC_HAS_BFLOAT16_INSTRUCTIONS
// Arithmetic on lanes that hold two bfloat16 each.
struct DotProduct {
  using W = BFloat16;
  static constexpr size_t kLaneColumns = 2;

  static MHC_INLINE Vec LoadQuad(const W* from) { return Load(from); }
  static MHC_INLINE Vec LoadColumns(const W* from, size_t half) { return SpreadBits(from + half * 2 * kQuadColumns); }
  static MHC_INLINE Pair LoadStep(const W* from) { return {Load(from), Load(from + 2 * kLanes)}; }
  static MHC_INLINE Vec Accumulate(Vec a, Vec b, Vec sum) { return DotBFloat16(a, b, sum); }
};
#endif

// A few tokens by a few quads of phi, over one chunk.
template <class X, class W>
struct Tile {
  const X* x;
  size_t x_stride;
  size_t x_ahead;  // from here to the columns that are worth prefetching
  const W* phi;
  size_t phi_ahead;  // likewise
  size_t phi_lines;  // to prefetch there on each turn; at least 1
  size_t steps;
  Vec* sums;
  size_t sums_stride;
  Vec* squares;    // [tokens]; null in all but a chunk's first tile
  Slice<X> slice;  // of the backlog, done along the way
};

template <class Product, size_t kTokens, size_t kQuads, class X>
MHC_SHORT_OF_REGISTERS void MultiplyTile(const Tile<X, typename Product::W>& tile) {
  constexpr size_t kStep = kPairColumns * Product::kLaneColumns;
  constexpr size_t kPhiLine = kLineColumns<typename Product::W>;
  constexpr size_t kParts = 8 / kTileTokens;  // of a turn, each as wide as a quad
  static_assert(!kDefersHIn || kTileTokens == 4, "each turn prefetches one of a slice's first four streams");
  Vec sums[kTokens][kQuads] = {};
  const X* x = tile.x;
  const auto* phi = tile.phi;
  const size_t stride = tile.x_stride, x_ahead = tile.x_ahead, phi_ahead = tile.phi_ahead, phi_lines = tile.phi_lines;
  Vec* const squares = tile.squares;
  Slice<X> slice = tile.slice;
  for (size_t step = tile.steps; step; --step, x += kStep) {
    // A step has a turn for each token of a full tile. Unrolling the turns makes compilers spill the sums.
#pragma GCC unroll 1
    for (size_t turn = 0; turn < kTileTokens; ++turn) {
      const size_t offset = turn * (kStep / kTileTokens);
      // sums[t,m] += x[t] * phi[m]
#pragma GCC unroll 16
      for (size_t part = 0; part < kParts; ++part) {
        Vec columns[kTokens];
#pragma GCC unroll 16
        for (size_t t = 0; t < kTokens; ++t)
          columns[t] = Product::LoadColumns(x + t * stride + offset + part / 2 * (kStep / 4), part % 2);
#pragma GCC unroll 16
        for (size_t m = 0; m < kQuads; ++m, phi += kStep / 2) {
          const Vec quad = InRegister(Product::LoadQuad(phi));
#pragma GCC unroll 16
          for (size_t t = 0; t < kTokens; ++t) sums[t][m] = Product::Accumulate(columns[t], quad, sums[t][m]);
        }
        // Prefetches are spread out, because a burst of them would stall the arithmetic.
        if (kDefersHIn && part == 0 && slice.steps) Prefetch<1, kStep>(slice.x, turn * slice.width + slice.x_ahead);
      }
      Prefetch<1>(phi, phi_ahead);
#pragma GCC unroll 1
      for (size_t line = 1; line < phi_lines; ++line) Prefetch<1>(phi, phi_ahead + line * kPhiLine);
      if (!squares || (kTokens < kTileTokens && turn >= kTokens)) continue;
      Prefetch<2, kStep>(x + turn * stride, x_ahead);

      // squares[t] += x[t]^2, for the token whose turn it is
      const Pair values = Product::LoadStep(x + turn * stride);
      squares[turn] = Product::Accumulate(values.b, values.b, Product::Accumulate(values.a, values.a, squares[turn]));
    }
    for (size_t i = 0; kDefersHIn && i < Product::kLaneColumns && slice.steps; ++i) slice.Step();
  }
  // Starting each chunk from zero keeps the rounding error from growing with the width.
#pragma GCC unroll 16
  for (size_t t = 0; t < kTokens; ++t) {
    Vec* totals = tile.sums + t * tile.sums_stride;
#pragma GCC unroll 16
    for (size_t m = 0; m < kQuads; ++m) totals[m] += sums[t][m];
  }
}

template <class Product, size_t kTokens = kTileTokens, class X>
MHC_INLINE void Multiply(size_t tokens, size_t quads, const Tile<X, typename Product::W>& tile) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return Multiply<Product, kTokens - 1>(tokens, quads, tile);
  }
  quads == 5 ? MultiplyTile<Product, kTokens, 5>(tile) : MultiplyTile<Product, kTokens, 6>(tile);
}

// The projection of one block. Each token gets layout.quads vectors in `sums`, and then one of squares.
// After those, `sums` needs room for one more vector a token.
template <class Product, class X>
class Projection {
 public:
  Projection(const X* x, const Shape& block, const Layout& layout, Vec* sums, Backlog<X>& backlog)
      : x_(x),
        block_(block),
        layout_(layout),
        sums_(sums),
        squares_(sums + block.tokens * (layout.quads + 1)),
        backlog_(backlog) {}

  // A phi that is not stored as tiles of W is put into `room` that way, a chunk at a time.
  void Run(const Phi& phi, Vec* room) {
    __builtin_memset(sums_, 0, block_.tokens * (layout_.quads + 2) * sizeof(Vec));
    const size_t phi_lines = CountPhiLines();
    for (size_t column = 0; column < layout_.columns; column += layout_.ChunkSize(column)) {
      RunChunk(phi, room, column, phi_lines);
    }
  }

  // Does only the chunks of some groups. `partials` is [chunk][what Run leaves in `sums`], and adds up to that.
  void RunGroups(const Phi& phi, Vec* room, Range groups, Vec* partials) {
    const size_t size = block_.tokens * (layout_.quads + 1), phi_lines = CountPhiLines();
    __builtin_memset(sums_, 0, block_.tokens * (layout_.quads + 2) * sizeof(Vec));
    const size_t end = Min(groups.end * layout_.group_columns(), layout_.columns);
    partials += groups.begin * kGroupChunks * size;
    for (size_t column = groups.begin * layout_.group_columns(); column < end; column += layout_.ChunkSize(column)) {
      RunChunk(phi, room, column, phi_lines);
      for (size_t i = 0; i < size; ++i) {
        *partials++ = sums_[i];
        sums_[i] = Vec{};
      }
    }
  }

 private:
  using W = typename Product::W;
  static constexpr size_t kStep = kPairColumns * Product::kLaneColumns;

  MHC_INLINE void RunChunk(const Phi& phi, Vec* room, size_t column, size_t phi_lines) {
    if (phi.format == PhiFormat::kPlain) {
      PackChunk<kQuadColumns>(static_cast<const float*>(phi.data), layout_, column, reinterpret_cast<float*>(room));
      AddChunk(column, reinterpret_cast<const W*>(room), 1);
    } else if (kIsTileSmall && phi.format == PhiFormat::kBFloat16 && std::is_same_v<W, float>) {
      WidenChunk(static_cast<const BFloat16*>(phi.data), layout_, column, room);
      AddChunk(column, reinterpret_cast<const W*>(room), 1);
    } else {
      AddChunk(column, static_cast<const W*>(phi.data) + column * 4 * layout_.quads, phi_lines);
    }
    if (layout_.EndsGroup(column)) FlushSquares();
  }

  // In a model, each site's phi comes from main memory. So between them, the tiles of a block prefetch every line of
  // the phi that comes next. A lone token gains as much from one line a turn, which gets the page walks started.
  // A phi that goes through `room` is left to the hardware's prefetcher.
  size_t CountPhiLines() const {
    const size_t tiles = CeilDiv(block_.tokens, kTileTokens);
    return block_.tokens == 1 ? 1 : CeilDiv(layout_.tile_quads * kStep * (4 / kTileTokens), tiles * kLineColumns<W>);
  }

  void AddChunk(size_t column, const W* chunk, size_t phi_lines) {
    const size_t size = layout_.ChunkSize(column), stride = layout_.quads + 1;
    Tile<X, W> tile;
    tile.steps = CeilDiv(size, kStep);
    tile.sums_stride = stride;
    tile.phi_lines = phi_lines;
    tile.x_stride = size < kStep ? kStep : layout_.columns;
    // After a token's last chunk comes the first of a token in the next block.
    tile.x_ahead = layout_.columns - column - size >= kStep ? size : block_.tokens * layout_.columns - column;
    // A tile's slice of the backlog reads as much of x as the tile itself does, so that the two end together.
    const size_t share =
        CeilDiv(kTileTokens * size * layout_.tile_quads, layout_.quads * block_.streams * kPairColumns);
    const size_t slice_steps = Min(share, tile.steps * Product::kLaneColumns);

    // Copies, because the compiler must assume that a tile changes members.
    const size_t block_tokens = block_.tokens, tile_quads = layout_.tile_quads, columns = layout_.columns;
    for (size_t quad = 0; quad < layout_.quads; quad += tile_quads) {
      tile.phi = chunk + 4 * quad * tile.steps * kStep;
      tile.phi_ahead = 4 * tile_quads * size;
      for (size_t token = 0; token < block_tokens; token += kTileTokens) {
        const size_t tokens = Min(kTileTokens, block_tokens - token);
        tile.x = x_ + token * columns + column;
        if (size < kStep) tile.x = Pad(tile.x, tokens, size);
        tile.sums = sums_ + token * stride + quad;
        tile.squares = quad == 0 ? squares_ + token : nullptr;
        tile.slice = backlog_.Take(slice_steps);
        Multiply<Product>(tokens, tile_quads, tile);
        tile.phi_ahead += phi_lines * kLineColumns<W>;
      }
    }
  }

  void FlushSquares() {
    for (size_t t = 0; t < block_.tokens; ++t) {
      sums_[t * (layout_.quads + 1) + layout_.quads] += squares_[t];
      squares_[t] = Vec{};
    }
  }

  // Fewer columns than a step are copied, so that the rest of the step is zeros and not the next token.
  const X* Pad(const X* x, size_t tokens, size_t size) {
    for (size_t t = 0; t < tokens; ++t)
      __builtin_memcpy(padded_ + t * kStep, x + t * layout_.columns, size * sizeof(X));
    return padded_;
  }

  const X* const x_;
  const Shape block_;
  const Layout layout_;
  Vec* const sums_;
  Vec* const squares_;  // [tokens], since the last flush
  Backlog<X>& backlog_;
  X padded_[kTileTokens * kStep] = {};
};

}  // namespace
}  // namespace mhc
