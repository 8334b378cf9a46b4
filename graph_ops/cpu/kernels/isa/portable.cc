// For any little-endian CPU: the compiler maps these vectors to whatever its baseline has.
#include <cstddef>

namespace mhc {
namespace {

constexpr size_t kLanes = 4;
constexpr size_t kTileTokens = 2;
constexpr size_t kMixRows = 4;
constexpr bool kDefersHIn = false;
constexpr bool kStoresStrips = false;

}  // namespace
}  // namespace mhc

#include "simd/vec.h"

namespace mhc {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kRebias = (127 - 15) << 23;  // from float16's exponent to float32's

Vec MulAdd(Vec a, Vec b, Vec c) { return a * b + c; }

MHC_INLINE Bits LoadHalves(const void* from) { return __builtin_convertvector(Load<Halves>(from), Bits); }

// Float32 numbers from 0.5 up are spaced as float16's subnormals are, which converts those in both directions.
Vec Widen(const Float16* from) {
  const Bits bits = LoadHalves(from), size = bits & 0x7fff;
  const Bits subnormal = AsBits(AsVec(size | AsBits(Splat(0.5f))) - 0.5f);
  const Bits normal = (size << 13) + kRebias;
  return AsVec((bits ^ size) << 16 | (size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias));
}

MHC_INLINE Halves RoundToFloat16(Vec value) {
  const Bits size = AsBits(value) & 0x7fffffff;
  const Bits subnormal = AsBits(AsVec(size) + 0.5f) - AsBits(Splat(0.5f));
  const Bits normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits not_finite = value == value ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits rounded = AsVec(size) < 0x1p-14f ? subnormal : AsVec(size) < 0x1p16f ? normal : not_finite;
  return __builtin_convertvector((AsBits(value) ^ size) >> 16 | rounded, Halves);
}

Vec Widen(const BFloat16* from) { return AsVec(LoadHalves(from) << 16); }

Vec Spread(const float* from, size_t half) { return Splat(from[half]); }
Vec Spread(const BFloat16* from, size_t half) { return AsVec((Bits{} + static_cast<uint16_t>(from[half])) << 16); }

Vec Spread(const Float16* from, size_t half) {
  const Float16 padded[kLanes] = {from[0], from[1]};
  return Splat(Widen(padded)[half]);
}

void GatherQuads(const float* from, size_t stride, Vec (&quads)[4]) {
  for (size_t i = 0; i < 4; ++i) quads[i] = Vec{from[i], from[stride + i], from[2 * stride + i], from[3 * stride + i]};
}

Vec InRegister(Vec value) { return value; }

Bits NarrowToFloat16(Vec first, Vec second) {
  const Halves halves[] = {RoundToFloat16(first), RoundToFloat16(second)};
  return Load<Bits>(halves);
}

Bits NarrowToBFloat16(Vec even, Vec odd) { return RoundToBFloat16(even) >> 16 | (RoundToBFloat16(odd) & 0xffff0000); }

void StorePastCache(void* to, Bits bits) { Store(to, bits); }
void FenceStores() {}

}  // namespace
}  // namespace mhc

#include "simd/operators.h"

const mhc::InstructionSet mhc::kPortable = mhc::Describe("portable");
