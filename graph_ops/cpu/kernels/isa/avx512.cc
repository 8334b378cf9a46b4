// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstddef>

namespace mhc {
namespace {

constexpr size_t kLanes = 16;
constexpr size_t kTileTokens = 4;
constexpr size_t kMixRows = 8;
constexpr bool kDefersHIn = true;
constexpr bool kStoresStrips = false;

}  // namespace
}  // namespace mhc

#include "simd/vec.h"

#define MHC_HAS_BFLOAT16_INSTRUCTIONS

namespace mhc {
namespace {

constexpr Bits kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

MHC_INLINE __m512i AsInt(Bits bits) { return reinterpret_cast<__m512i>(bits); }

Vec MulAdd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

// c + the products of two pairs of bfloat16 per lane. In assembly, so that no other code may assume the extension.
MHC_INLINE Vec DotBFloat16(Vec a, Vec b, Vec c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

Vec Widen(const Float16* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

Vec Widen(const BFloat16* from) {
  return AsVec(reinterpret_cast<Bits>(_mm512_cvtepu16_epi32(Load<__m256i>(from))) << 16);
}

MHC_INLINE Vec SpreadBits(const void* from) { return _mm512_broadcast_f32x4(Load<__m128>(from)); }

Vec Spread(const float* from, size_t half) { return SpreadBits(from + 4 * half); }

Vec Spread(const Float16* from, size_t half) {
  return _mm512_cvtph_ps(_mm256_set1_epi64x(Load<int64_t>(from + 4 * half)));
}

Vec Spread(const BFloat16* from, size_t half) {
  const __m512i four = _mm512_set1_epi64(Load<int64_t>(from + 4 * half));
  return _mm512_castsi512_ps(_mm512_unpacklo_epi16(_mm512_setzero_si512(), four));
}

Vec InRegister(Vec value) {
  asm("" : "+v"(value));
  return value;
}

// A 4x4 transposition of 128-bit parts.
void GatherQuads(const float* from, size_t stride, Vec (&quads)[4]) {
  Vec rows[4];
  for (size_t i = 0; i < 4; ++i) rows[i] = InRegister(Load(from + i * stride));
  const Vec left[] = {_mm512_shuffle_f32x4(rows[0], rows[1], 0x44), _mm512_shuffle_f32x4(rows[2], rows[3], 0x44)};
  const Vec right[] = {_mm512_shuffle_f32x4(rows[0], rows[1], 0xee), _mm512_shuffle_f32x4(rows[2], rows[3], 0xee)};
  quads[0] = _mm512_shuffle_f32x4(left[0], left[1], 0x88);
  quads[1] = _mm512_shuffle_f32x4(left[0], left[1], 0xdd);
  quads[2] = _mm512_shuffle_f32x4(right[0], right[1], 0x88);
  quads[3] = _mm512_shuffle_f32x4(right[0], right[1], 0xdd);
}

Bits NarrowToFloat16(Vec first, Vec second) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
  return reinterpret_cast<Bits>(_mm512_inserti64x4(low, _mm512_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT), 1));
}

Bits NarrowToBFloat16(Vec even, Vec odd) {
  const auto round = [](Bits bits) {
    const __mmask16 is_odd = _mm512_test_epi32_mask(AsInt(bits), _mm512_set1_epi32(0x10000));
    return _mm512_mask_add_epi32(AsInt(bits + 0x7fff), is_odd, AsInt(bits), _mm512_set1_epi32(0x8000));
  };
  const Bits upper_halves = kLaneIndex * 0x20002 + 0x210001;
  return reinterpret_cast<Bits>(
      _mm512_permutex2var_epi16(round(AsBits(even)), AsInt(upper_halves), round(AsBits(odd))));
}

// The first or second half of 2 * kLanes bfloat16, in order.
MHC_INLINE Vec WidenHalf(Vec bits, uint32_t half) {
  return reinterpret_cast<Vec>(
      _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, AsInt((kLaneIndex + half * 16) << 16), AsInt(AsBits(bits))));
}

// 2 * kLanes bfloat16, in order, rounded to nearest even. Subnormals become zero.
MHC_INLINE Bits NarrowNormalValues(Vec first, Vec second) {
  Bits bits;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(bits) : "v"(first), "v"(second));
  return bits;
}

// Whether no arithmetic in `work` had a subnormal result; if any had, its results are void. Flushing is turned on
// because an exact subnormal raises no flag otherwise. The arithmetic must be in a function that is never inlined, or
// it could move past the reading of the flag.
template <class Work>
MHC_INLINE bool RunsWithoutSubnormals(Work work) {
  const unsigned callers = _mm_getcsr();
  _mm_setcsr((callers | _MM_FLUSH_ZERO_ON) & ~unsigned{_MM_EXCEPT_UNDERFLOW});
  work();
  const unsigned flags = _mm_getcsr();
  _mm_setcsr(callers);
  return !(flags & _MM_EXCEPT_UNDERFLOW);
}

void StorePastCache(void* to, Bits bits) { _mm512_stream_ps(static_cast<float*>(to), AsVec(bits)); }
void FenceStores() { _mm_sfence(); }

}  // namespace
}  // namespace mhc

#include "simd/operators.h"

const mhc::InstructionSet mhc::kAvx512 = mhc::Describe("avx512");
