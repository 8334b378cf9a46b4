// The thin vector type. A file in isa/ sets these constants, includes this, and defines the functions declared at the
// end.
//
//   kLanes         float32 values in a vector
//   kTileTokens    tokens that share each load of phi: 2 with 16 registers, 4 with 32
//   kMixRows       rows of y that are summed at once
//   kDefersHIn     whether h_in runs inside the next block's projection; see backlog.h
//   kStoresStrips  whether a large y leaves in strips even where its rows are whole cache lines; see post.h
#pragma once

#include <cstddef>
#include <cstdint>

#include "instruction_set.h"

#define MHC_INLINE inline __attribute__((always_inline))
// Stops GCC from hoisting constants into registers and spilling running sums to make room.
#ifdef __clang__
#define MHC_SHORT_OF_REGISTERS __attribute__((noinline))
#else
#define MHC_SHORT_OF_REGISTERS __attribute__((noinline, optimize("ira-loop-pressure", "fp-contract=off")))
#endif

namespace mhc {
namespace {

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr size_t kPairColumns = 2 * kLanes;
constexpr size_t kQuadColumns = kLanes / 4;
template <class X>
constexpr size_t kLineColumns = kCacheLine / sizeof(X);

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr size_t Min(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t RoundUp(size_t a, size_t b) { return CeilDiv(a, b) * b; }

template <class V = Vec>
MHC_INLINE V Load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
MHC_INLINE void Store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Fetches kCount elements from base[index] on into the first-level cache, or with kLevel = 2 no closer than the second.
// The address may lie outside the array, so it is formed as an integer.
template <int kLevel, size_t kCount = 1, class T>
MHC_INLINE void Prefetch(const T* base, size_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + index * sizeof(T);
  for (size_t line = 0; line < kCount * sizeof(T); line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 4 - kLevel);
  }
}

MHC_INLINE Vec Splat(float value) { return value - Vec{}; }
MHC_INLINE Vec AsVec(Bits bits) { return reinterpret_cast<Vec>(bits); }
MHC_INLINE Bits AsBits(Vec value) { return reinterpret_cast<Bits>(value); }

// Leaves the nearest bfloat16, ties to even, in each lane's upper half. Right for a NaN if its lower half is zero.
MHC_INLINE Bits RoundToBFloat16(Vec value) { return AsBits(value) + 0x7fff + (AsBits(value) >> 16 & 1); }

// a * b + c
MHC_INLINE Vec MulAdd(Vec a, Vec b, Vec c);
// kLanes values, in order.
MHC_INLINE Vec Widen(const float* from) { return Load(from); }
MHC_INLINE Vec Widen(const Float16* from);
MHC_INLINE Vec Widen(const BFloat16* from);
// The first or second half of 2 * kQuadColumns values, four times over.
MHC_INLINE Vec Spread(const float* from, size_t half);
MHC_INLINE Vec Spread(const Float16* from, size_t half);
MHC_INLINE Vec Spread(const BFloat16* from, size_t half);
// kLanes columns of four rows. Each quad has kQuadColumns values from each row.
MHC_INLINE void GatherQuads(const float* from, size_t stride, Vec (&quads)[4]);
// Stops the compiler from loading the value again for each use.
MHC_INLINE Vec InRegister(Vec value);
// 2 * kLanes values, rounded to nearest even.
MHC_INLINE Bits NarrowToFloat16(Vec first, Vec second);
MHC_INLINE Bits NarrowToBFloat16(Vec even, Vec odd);
// A store to an aligned address that need not pass through the cache, and the fence that must follow the last one.
MHC_INLINE void StorePastCache(void* to, Bits bits);
MHC_INLINE void FenceStores();

}  // namespace
}  // namespace mhc
