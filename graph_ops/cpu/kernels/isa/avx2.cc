#include <immintrin.h>

#include <cstddef>

namespace mhc {
namespace {

constexpr size_t kLanes = 8;
constexpr size_t kTileTokens = 2;
constexpr size_t kMixRows = 4;
constexpr bool kDefersHIn = false;
constexpr bool kStoresStrips = true;

}  // namespace
}  // namespace mhc

#include "simd/vec.h"

namespace mhc {
namespace {

Vec MulAdd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

Vec Widen(const Float16* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

Vec Widen(const BFloat16* from) {
  return AsVec(reinterpret_cast<Bits>(_mm256_cvtepu16_epi32(Load<__m128i>(from))) << 16);
}

Vec Spread(const float* from, size_t half) {
  return _mm256_castsi256_ps(_mm256_set1_epi64x(Load<int64_t>(from + 2 * half)));
}

// As a float, the pair is broadcast by the load itself.
Vec Spread(const Float16* from, size_t half) {
  return _mm256_cvtph_ps(_mm_castps_si128(_mm_set1_ps(Load<float>(from + 2 * half))));
}

Vec Spread(const BFloat16* from, size_t half) {
  const __m256i two = _mm256_set1_epi32(Load<int32_t>(from + 2 * half));
  return _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), two));
}

// A 4x4 transposition of 64-bit parts, half of which the loads do.
void GatherQuads(const float* from, size_t stride, Vec (&quads)[4]) {
  for (size_t half = 0; half < 2; ++half, from += 4) {
    const auto rows = [&](size_t i) {
      return _mm256_set_m128d(Load<__m128d>(from + (i + 2) * stride), Load<__m128d>(from + i * stride));
    };
    quads[2 * half] = _mm256_castpd_ps(_mm256_unpacklo_pd(rows(0), rows(1)));
    quads[2 * half + 1] = _mm256_castpd_ps(_mm256_unpackhi_pd(rows(0), rows(1)));
  }
}

Vec InRegister(Vec value) {
  asm("" : "+x"(value));
  return value;
}

Bits NarrowToFloat16(Vec first, Vec second) {
  return reinterpret_cast<Bits>(_mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                                                 _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT)));
}

Bits NarrowToBFloat16(Vec even, Vec odd) {
  const auto halves = [](Bits a, Bits b) {
    return _mm256_blend_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b), 0xaa);
  };
  const __m256i upper = halves(AsBits(even) >> 16, AsBits(odd)), lower = halves(AsBits(even), AsBits(odd) << 16);
  // Round up where the lower half has its top bit set, once an even upper half has taken 1 from it to lose a tie.
  const __m256i rest = _mm256_subs_epu16(lower, _mm256_andnot_si256(upper, _mm256_set1_epi16(1)));
  return reinterpret_cast<Bits>(_mm256_add_epi16(upper, _mm256_srli_epi16(rest, 15)));
}

void StorePastCache(void* to, Bits bits) { _mm256_stream_ps(static_cast<float*>(to), AsVec(bits)); }
void FenceStores() { _mm_sfence(); }

}  // namespace
}  // namespace mhc

#include "simd/operators.h"

const mhc::InstructionSet mhc::kAvx2 = mhc::Describe("avx2");
