// The entry points of one instruction set: from run-time types to templates.
#pragma once

#include "instruction_set.h"
#include "post.h"
#include "pre.h"

namespace mhc {
namespace {

template <class Run>
void WithElement(Storage storage, Run run) {
  switch (storage) {
    case Storage::kFloat32:
      return run(float{});
    case Storage::kFloat16:
      return run(Float16{});
    case Storage::kBFloat16:
      return run(BFloat16{});
  }
}

inline void Pre(const PreArgs& args, const Phi& phi, TokenQueue& queue, size_t block_tokens, void* scratch) {
  Vec* vectors = static_cast<Vec*>(scratch);
#ifdef MHC_HAS_BFLOAT16_INSTRUCTIONS
  if (phi.format == PhiFormat::kBFloat16Dot)
    return PreTokens<DotProduct, BFloat16>(args, phi, queue, block_tokens, vectors);
#endif
  WithElement(args.storage, [&](auto element) {
    using X = decltype(element);
    const bool reads_bfloat16 = phi.format == PhiFormat::kBFloat16 && !WidensChunks(phi, block_tokens);
    const auto run = reads_bfloat16 ? PreTokens<WideProduct<BFloat16>, X> : PreTokens<WideProduct<float>, X>;
    run(args, phi, queue, block_tokens, vectors);
  });
}

inline void Post(const PostArgs& args, TokenQueue& queue, bool bypass_cache) {
  WithElement(args.storage, [&](auto element) { PostTokens<decltype(element)>(args, queue, bypass_cache); });
}

constexpr InstructionSet Describe(const char* name) {
  return {name, kTileTokens, PackedBytes, Pack, ScratchBytes, Pre, Post};
}

}  // namespace
}  // namespace mhc
