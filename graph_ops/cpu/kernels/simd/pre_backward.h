// The parts of Pre's gradients that are as wide as x. PreFactors has the formulas.
#pragma once

#include "edges.h"
#include "panels.h"

namespace mhc {
namespace {

// The panels of this many tokens stay in the first-level cache.
constexpr size_t kStripTokens = 24;

inline size_t StripScratchBytes(size_t streams) {
  return (2 * kStripColumns / kPanelColumns * streams * (streams + 2) + kStripTokens) * sizeof(Panel);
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
        bypass_cache_(bypass_cache && CanBypassCache(static_cast<X*>(args.grad_x), width_)),
        wide_x_(scratch),
        phi_(wide_x_ + kStripTokens),
        grad_phi_(phi_ + CeilDiv(size_, kPanelColumns) * rows_) {}

  void Run() {
    __builtin_memset(grad_phi_, 0, CeilDiv(size_, kPanelColumns) * rows_ * sizeof(Panel));
    if (args_.grad_x) PackPhi();
    for (size_t token = 0; token < args_.forward.shape.tokens; token += kStripTokens) {
      for (size_t column = 0; column < size_; column += kPanelColumns) {
        const Block block = BlockAt(token, column);
        size_ - column < kPanelColumns ? RunPadded(block, size_ - column) : RunBlock(block, bypass_cache_);
      }
    }
    if (bypass_cache_) FenceStores();
    if (args_.grad_phi) UnpackGradPhi();
  }

 private:
  // One panel of some tokens.
  struct Block {
    size_t token, tokens, panel;
    Rows<const X> x, grad_h_in, addend;
    Rows<X> grad_x;
    size_t x_ahead, grad_h_in_ahead;  // to what is worth prefetching
  };

  Block BlockAt(size_t token, size_t column) const {
    const size_t stride = n_ * width_, at = first_ + column;
    // A few panels on in these tokens' rows or, past the strip's end, in those of the next tokens.
    constexpr size_t kLead = 256 / sizeof(X);
    const auto ahead = [&](size_t row) { return column + kLead < size_ ? kLead : kStripTokens * row + kLead - size_; };
    return {token,
            Min(kStripTokens, args_.forward.shape.tokens - token),
            column / kPanelColumns,
            Rows<const X>{static_cast<const X*>(args_.forward.x), stride}.from(token, at),
            Rows<const X>{static_cast<const X*>(args_.grad_h_in), width_}.from(token, at - stream_ * width_),
            Rows<const X>{static_cast<const X*>(args_.grad_x_addend), stride}.from(token, at),
            Rows<X>{static_cast<X*>(args_.grad_x), stride}.from(token, at),
            ahead(stride),
            ahead(width_)};
  }

  // The two products take turns, which spreads out their reads and writes.
  void RunBlock(const Block& block, bool bypass_cache) {
    if (!args_.grad_phi) WidenX(block);
    size_t row = args_.grad_phi ? 0 : rows_;
    size_t token = args_.grad_x ? 0 : block.tokens;
    while (row < rows_ || token < block.tokens) {
      if (row < rows_) row += RunGradPhiTile(block, row);
      if (token < block.tokens) token += RunGradXTile(block, token, bypass_cache);
    }
  }

  // Otherwise the first tile of grad_phi does this.
  void WidenX(const Block& block) {
    for (size_t t = 0; t < block.tokens; ++t) {
      for (size_t p = 0; p < kPanelPairs; ++p) wide_x_[t].pairs[p] = LoadPair(block.x.at(t, p));
      Prefetch<2, kPanelColumns>(block.x.at(t), block.x_ahead);
    }
  }

  // Fewer columns than a panel, through copies.
  void RunPadded(const Block& block, size_t size) {
    X copies[4][kStripTokens * kPanelColumns] = {};
    const auto pad = [&](Rows<const X> rows, X* copy) -> Rows<const X> {
      if (!rows.first) return rows;
      for (size_t t = 0; t < block.tokens; ++t)
        __builtin_memcpy(copy + t * kPanelColumns, rows.at(t), size * sizeof(X));
      return {copy, kPanelColumns};
    };
    Block padded = block;
    padded.x = pad(block.x, copies[0]);
    padded.grad_h_in = pad(block.grad_h_in, copies[1]);
    padded.addend = pad(block.addend, copies[2]);
    padded.grad_x = {copies[3], kPanelColumns};
    RunBlock(padded, false);
    for (size_t t = 0; t < block.tokens && args_.grad_x; ++t) {
      __builtin_memcpy(block.grad_x.at(t), padded.grad_x.at(t), size * sizeof(X));
    }
  }

  // Returns how many rows it did.
  MHC_INLINE size_t RunGradPhiTile(const Block& block, size_t row) {
    // Each tile prefetches x for as many tokens as it has rows.
    const GradPhiTile<X> tile{factors_.projected + block.token * rows_ + row,
                              rows_,
                              block.tokens,
                              block.x,
                              block.x_ahead + row % kStripTokens * block.x.stride,
                              wide_x_,
                              grad_phi_ + block.panel * rows_ + row};
    if (rows_ - row < kTileRows) {
      AddToGradPhi<1, true>(tile);
      return 1;
    }
    row == 0 ? AddToGradPhi<kTileRows, true>(tile) : AddToGradPhi<kTileRows, false>(tile);
    return kTileRows;
  }

  // Returns how many tokens it did.
  MHC_INLINE size_t RunGradXTile(const Block& block, size_t t, bool bypass_cache) {
    const size_t token = block.token + t;
    const GradXTile<X> tile{factors_.projected + token * rows_,
                            factors_.read + token * n_ + stream_,
                            factors_.own + token,
                            n_,
                            phi_ + block.panel * rows_,
                            wide_x_ + t,
                            block.grad_h_in.from(t),
                            block.addend.from(t),
                            block.grad_x.from(t),
                            block.x_ahead,
                            block.grad_h_in_ahead};
    return args_.grad_x_addend ? Write<true>(tile, block.tokens - t, bypass_cache)
                               : Write<false>(tile, block.tokens - t, bypass_cache);
  }

  template <bool kAdds>
  static MHC_INLINE size_t Write(const GradXTile<X>& tile, size_t tokens_left, bool bypass_cache) {
    if (tokens_left < kTileRows) {
      WriteGradX<1, kAdds, false>(tile);
      return 1;
    }
    bypass_cache ? WriteGradX<kTileRows, kAdds, true>(tile) : WriteGradX<kTileRows, kAdds, false>(tile);
    return kTileRows;
  }

  MHC_INLINE Pair& PairAt(Panel* panels, size_t row, size_t column) const {
    return panels[column / kPanelColumns * rows_ + row].pairs[column % kPanelColumns / kPairColumns];
  }

  // NaNs are unified for the reason that CopyWeights gives.
  void PackPhi() {
    for (size_t m = 0; m < rows_; ++m) {
      const float* row = args_.forward.phi + m * n_ * width_ + first_;
      for (size_t column = 0; column < RoundUp(size_, kPanelColumns); column += kPairColumns) {
        const Pair values = column < size_ ? LoadUpTo(row + column, size_ - column) : Pair{};
        PairAt(phi_, m, column) = Reorder<Order::kOfLoadPair, X>({UnifyNan(values.a), UnifyNan(values.b)});
        Prefetch<2, kPairColumns>(row, n_ * width_ + column);
      }
    }
  }

  void UnpackGradPhi() {
    for (size_t m = 0; m < rows_; ++m) {
      float* row = args_.grad_phi + m * n_ * width_ + first_;
      for (size_t column = 0; column < size_; column += kPairColumns) {
        StoreUpTo<false>(row + column, Reorder<Order::kOfMemory, X>(PairAt(grad_phi_, m, column)), size_ - column);
        Prefetch<2, kPairColumns>(row, n_ * width_ + column);
      }
    }
  }

  const PreBackwardArgs& args_;
  const PreFactors factors_;
  const size_t n_, width_, rows_, stream_;
  const size_t first_;  // of the strip's columns, among a token's N * D
  const size_t size_;
  const bool bypass_cache_;
  Panel* const wide_x_;    // [kStripTokens]
  Panel* const phi_;       // [panels,M]
  Panel* const grad_phi_;  // likewise
};

}  // namespace
}  // namespace mhc
