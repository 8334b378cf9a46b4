// MhcPre and its Sinkhorn forms, a block of tokens at a time: projection, gates, h_in.
#pragma once

#include "backlog.h"
#include "gates.h"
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

template <class Product, class X>
void PreTokens(const PreArgs& args, const Phi& phi, TokenQueue& queue, size_t block_tokens, Vec* scratch) {
  const size_t n = args.shape.streams, width = args.shape.width, quads = LayoutOf(phi).quads;
  const ScratchPlan plan = PlanScratch(phi, n, block_tokens);
  Vec *sums = scratch + plan.sums, *gates = scratch + plan.gates;
  float* weights = reinterpret_cast<float*>(scratch + plan.weights);

  Backlog<X> backlog;
  for (Range block = Claim(queue, true); block.begin < block.end; block = Claim(queue, false)) {
    const size_t tokens = block.end - block.begin;
    const X* x = static_cast<const X*>(args.x) + block.begin * n * width;
    Projection<Product, X>(x, {tokens, n, width}, LayoutOf(phi), sums, backlog).Run(phi, scratch + plan.chunk);
    backlog.Finish();

    for (size_t t = 0; t < tokens; t += kLanes) {
      const size_t count = Min(kLanes, tokens - t);
      ComputeLogits(args, phi, sums + t * (quads + 1), quads, count, gates);
      ComputeGates(args, block.begin + t, count, gates);
      StoreGates(gates, n, count, weights + t * n);
    }
    if (!args.h_in) continue;
    CopyWeights(args.premix ? args.premix + block.begin * n : weights, tokens * n, weights);
    backlog = Backlog<X>(x, weights, static_cast<X*>(args.h_in) + block.begin * width, {tokens, n, width});
    if (!kDefersHIn) backlog.Finish();
  }
  backlog.Finish();
}

}  // namespace
}  // namespace mhc
