#include <arm_neon.h>

#include <cstddef>

namespace mhc {
namespace {

constexpr size_t kLanes = 4;
constexpr size_t kTileTokens = 4;
constexpr size_t kMixRows = 8;
constexpr bool kDefersHIn = true;
constexpr bool kStoresStrips = false;

}  // namespace
}  // namespace mhc

#include "simd/vec.h"

namespace mhc {
namespace {

Vec MulAdd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

Vec Widen(const Float16* from) { return vcvt_f32_f16(Load<float16x4_t>(from)); }
Vec Widen(const BFloat16* from) { return vreinterpretq_f32_u32(vshll_n_u16(Load<uint16x4_t>(from), 16)); }

// The compiler folds the choice of lane into the multiply-add.
MHC_INLINE float16x4_t LoadTwo(const void* from) { return vreinterpret_f16_u32(vdup_n_u32(Load<uint32_t>(from))); }
Vec Spread(const float* from, size_t half) { return Splat(vld1_f32(from)[half]); }
Vec Spread(const Float16* from, size_t half) { return Splat(vcvt_f32_f16(LoadTwo(from))[half]); }

Vec Spread(const BFloat16* from, size_t half) {
  return Splat(vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_f16(LoadTwo(from)), 16))[half]);
}

void GatherQuads(const float* from, size_t stride, Vec (&quads)[4]) {
  for (size_t i = 0; i < 4; ++i) quads[i] = Vec{from[i], from[stride + i], from[2 * stride + i], from[3 * stride + i]};
}

Vec InRegister(Vec value) { return value; }

Bits NarrowToFloat16(Vec first, Vec second) {
  return vreinterpretq_u32_f16(vcvt_high_f16_f32(vcvt_f16_f32(first), second));
}

Bits NarrowToBFloat16(Vec even, Vec odd) { return vsriq_n_u32(RoundToBFloat16(odd), RoundToBFloat16(even), 16); }

// Arm cores notice a run of whole-line stores by themselves.
void StorePastCache(void* to, Bits bits) { Store(to, bits); }
void FenceStores() {}

}  // namespace
}  // namespace mhc

#include "simd/operators.h"

const mhc::InstructionSet mhc::kNeon = mhc::Describe("neon");
