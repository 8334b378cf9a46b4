// MhcPre and its Sinkhorn forms, a block of tokens at a time: projection, gates, h_in.
#pragma once

#include "backlog.h"
#include "gates.h"
#include "lone_token.h"
#include "projection.h"

namespace mhc {
namespace {

// One worker's scratch memory, as offsets in vectors.
struct ScratchPlan {
  size_t sums, gates, weights, chunk, end;
};

constexpr ScratchPlan PlanScratch(const Phi& phi, size_t streams, size_t block_tokens) {
  const size_t quads = LayoutOf(phi).quads;
  const size_t gates = block_tokens * (quads + 2);
  const size_t weights = gates + streams * (streams + 2);
  const size_t chunk = weights + CeilDiv(block_tokens * streams, kLanes);
  const bool needs_chunk = phi.format == PhiFormat::kPlain || WidensChunks(phi, block_tokens);
  const size_t chunk_size = needs_chunk ? quads * kChunkLanes / kQuadColumns : 0;
  return {0, gates, weights, chunk, chunk + chunk_size};
}

inline size_t ScratchBytes(const Phi& phi, size_t streams, size_t block_tokens) {
  return PlanScratch(phi, streams, block_tokens).end * sizeof(Vec);
}

// Makes a block's gates from its sums in `scratch`, and returns the work that is left for h_in.
template <class X>
MHC_INLINE Backlog<X> FinishGates(const PreArgs& args, const Phi& phi, Range block, const ScratchPlan& plan,
                                  Vec* scratch) {
  const size_t n = args.shape.streams, width = args.shape.width, quads = LayoutOf(phi).quads;
  const size_t tokens = block.end - block.begin;
  Vec* gates = scratch + plan.gates;
  float* weights = reinterpret_cast<float*>(scratch + plan.weights);
  for (size_t t = 0; t < tokens; t += kLanes) {
    const size_t count = Min(kLanes, tokens - t);
    ComputeLogits(args, phi, scratch + plan.sums + t * (quads + 1), quads, block.begin + t, count, gates);
    ComputeGates(args, block.begin + t, count, gates);
    StoreGates(gates, n, count, weights + t * n);
  }
  if (!args.h_in) return {};
  CopyWeights(args.premix ? args.premix + block.begin * n : weights, tokens * n, weights);
  return {static_cast<const X*>(args.x) + block.begin * n * width,
          weights,
          static_cast<X*>(args.h_in) + block.begin * width,
          {tokens, n, width}};
}

template <class Product, class X>
void PreTokens(const PreArgs& args, const Phi& phi, TokenQueue& queue, size_t block_tokens, Vec* scratch) {
  const size_t n = args.shape.streams, width = args.shape.width;
  const ScratchPlan plan = PlanScratch(phi, n, block_tokens);
  Backlog<X> backlog;
  for (Range block = Claim(queue, true); block.begin < block.end; block = Claim(queue, false)) {
    const X* x = static_cast<const X*>(args.x) + block.begin * n * width;
    Projection<Product, X>(x, {block.end - block.begin, n, width}, LayoutOf(phi), scratch + plan.sums, backlog)
        .Run(phi, scratch + plan.chunk);
    backlog.Finish();
    backlog = FinishGates<X>(args, phi, block, plan, scratch);
    if (!kDefersHIn) backlog.Finish();
  }
  backlog.Finish();
}

inline ColumnSplit SplitColumns(const Phi& phi, size_t tokens) {
  const Layout layout = LayoutOf(phi);
  return {layout.groups(), layout.chunks() * tokens * (layout.quads + 1) * sizeof(Vec)};
}

template <class Product, class X>
void ProjectGroups(const PreArgs& args, const Phi& phi, Range groups, Vec* scratch, Vec* partials) {
  const ScratchPlan plan = PlanScratch(phi, args.shape.streams, args.shape.tokens);
  const X* x = static_cast<const X*>(args.x);
  if (phi.format == PhiFormat::kPlain && args.shape.tokens == 1) {
    groups = ProjectLoneToken(static_cast<const float*>(phi.data), LayoutOf(phi), x, groups, partials);
  }
  Backlog<X> nothing;
  Projection<Product, X>(x, args.shape, LayoutOf(phi), scratch + plan.sums, nothing)
      .RunGroups(phi, scratch + plan.chunk, groups, partials);
}

template <class X>
void FinishPre(const PreArgs& args, const Phi& phi, Vec* scratch, const Vec* partials) {
  const Layout layout = LayoutOf(phi);
  const ScratchPlan plan = PlanScratch(phi, args.shape.streams, args.shape.tokens);
  const size_t size = args.shape.tokens * (layout.quads + 1), chunks = layout.chunks();
  Vec* sums = scratch + plan.sums;
  __builtin_memset(sums, 0, size * sizeof(Vec));
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    for (size_t i = 0; i < size; ++i) sums[i] += partials[chunk * size + i];
  }
  FinishGates<X>(args, phi, {0, args.shape.tokens}, plan, scratch).Finish();
}

}  // namespace
}  // namespace mhc
