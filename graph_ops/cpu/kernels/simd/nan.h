// Arithmetic whose NaNs have the same bits wherever it is inlined.
//
// Which of two NaNs survives an instruction depends on the order of its operands, and compilers choose that afresh for
// each copy of a loop. On x86 the order is fixed, which costs nothing; elsewhere every NaN is replaced at the end.
#pragma once

#include "vec.h"

namespace mhc {
namespace {

constexpr float kNan = __builtin_nanf("");

MHC_INLINE float UnifyNan(float value) { return value == value ? value : kNan; }
MHC_INLINE Vec UnifyNan(Vec values) { return values == values ? values : Splat(kNan); }

// A weighted sum is FinishSum(AddTerm(... FirstTerm(value, weight) ..., value, weight)).
#ifdef __FMA__
// Volatile, or GCC puts the terms off until the sums have spilled.
MHC_INLINE Vec FirstTerm(Vec value, Vec weight) {
  Vec sum;
  asm volatile("vmulps %2, %1, %0" : "=v"(sum) : "v"(value), "v"(weight));
  return sum;
}

MHC_INLINE Vec AddTerm(Vec sum, Vec value, Vec weight) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(value), "v"(weight));
  return sum;
}

MHC_INLINE Vec FinishSum(Vec sum) { return sum; }
#else
MHC_INLINE Vec FirstTerm(Vec value, Vec weight) { return value * weight; }
MHC_INLINE Vec AddTerm(Vec sum, Vec value, Vec weight) { return MulAdd(value, weight, sum); }
MHC_INLINE Vec FinishSum(Vec sum) { return UnifyNan(sum); }
#endif

}  // namespace
}  // namespace mhc
