// The entry points of one instruction set: from run-time types to templates.
#pragma once

#include "gates_backward.h"
#include "instruction_set.h"
#include "post.h"
#include "post_backward.h"
#include "pre.h"
#include "pre_backward.h"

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

// Calls run(product, element) with the types that a Pre works in.
template <class Run>
void WithProduct(Storage storage, const Phi& phi, size_t block_tokens, Run run) {
#ifdef MHC_HAS_BFLOAT16_INSTRUCTIONS
  if (phi.format == PhiFormat::kBFloat16Dot) return run(DotProduct{}, BFloat16{});
#endif
  WithElement(storage, [&](auto element) {
    const bool reads_bfloat16 = phi.format == PhiFormat::kBFloat16 && !WidensChunks(phi, block_tokens);
    reads_bfloat16 ? run(WideProduct<BFloat16>{}, element) : run(WideProduct<float>{}, element);
  });
}

inline void Pre(const PreArgs& args, const Phi& phi, TokenQueue& queue, size_t block_tokens, void* scratch) {
  WithProduct(args.storage, phi, block_tokens, [&](auto product, auto element) {
    PreTokens<decltype(product), decltype(element)>(args, phi, queue, block_tokens, static_cast<Vec*>(scratch));
  });
}

inline void Post(const PostArgs& args, TokenQueue& queue, bool bypass_cache) {
  WithElement(args.storage, [&](auto element) { PostTokens<decltype(element)>(args, queue, bypass_cache); });
}

inline void ProjectGroups(const PreArgs& args, const Phi& phi, Range groups, void* scratch, void* partials) {
  WithProduct(args.storage, phi, args.shape.tokens, [&](auto product, auto element) {
    ProjectGroups<decltype(product), decltype(element)>(args, phi, groups, static_cast<Vec*>(scratch),
                                                        static_cast<Vec*>(partials));
  });
}

inline void FinishPre(const PreArgs& args, const Phi& phi, void* scratch, const void* partials) {
  WithElement(args.storage, [&](auto element) {
    FinishPre<decltype(element)>(args, phi, static_cast<Vec*>(scratch), static_cast<const Vec*>(partials));
  });
}

inline void GatesBackward(const PreBackwardArgs& args, Range tokens, const PreFactors& factors, float* grad_logits,
                          void* scratch) {
  WithElement(args.forward.storage, [&](auto element) {
    GatesBackward<decltype(element)>(args, tokens, factors, grad_logits, static_cast<Doubles*>(scratch));
  });
}

inline void StripBackward(const PreBackwardArgs& args, const PreFactors& factors, size_t stream, Range columns,
                          bool bypass_cache, void* scratch) {
  WithElement(args.forward.storage, [&](auto element) {
    Strip<decltype(element)>(args, factors, stream, columns, bypass_cache, static_cast<Panel*>(scratch)).Run();
  });
}

inline void PostBackward(const PostBackwardArgs& args, Range tokens, bool bypass_cache) {
  WithElement(args.forward.storage, [&](auto element) { PostBackward<decltype(element)>(args, tokens, bypass_cache); });
}

constexpr InstructionSet Describe(const char* name) {
  return {name,
          kTileTokens,
          PackedBytes,
          Pack,
          ScratchBytes,
          Pre,
          Post,
          SplitColumns,
          ProjectGroups,
          FinishPre,
          GatesScratchBytes,
          GatesBackward,
          StripScratchBytes,
          StripBackward,
          PostBackward};
}

}  // namespace
}  // namespace mhc
