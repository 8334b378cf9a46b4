// From the gradient of h_res to that of its logits. Each lane is one token.
//
// Sinkhorn is run again, in float64. A saturated softmax's gradient is a difference of nearly equal numbers, of which
// float32 would leave only noise.
#pragma once

#include "vec.h"

namespace mhc {
namespace {

using Doubles = double __attribute__((vector_size(sizeof(Vec))));
constexpr size_t kDoubleLanes = kLanes / 2;

inline Doubles Exp(Doubles x) {
  for (size_t lane = 0; lane < kDoubleLanes; ++lane) x[lane] = __builtin_exp(x[lane]);
  return x;
}

inline Doubles Log(Doubles x) {
  for (size_t lane = 0; lane < kDoubleLanes; ++lane) x[lane] = __builtin_log(x[lane]);
  return x;
}

MHC_INLINE Doubles Largest(const Doubles* line, size_t n, size_t along) {
  Doubles largest = line[0];
  for (size_t j = 1; j < n; ++j) largest = line[j * along] > largest ? line[j * along] : largest;
  return largest;
}

// Sinkhorn's even steps work on rows, and its odd ones on columns. Entry j of line i is at i * across + j * along.
struct Lines {
  size_t across, along;
};

constexpr Lines LinesOf(size_t step, size_t n) { return step % 2 ? Lines{1, n} : Lines{n, 1}; }

// In `history`, a step keeps its matrix, and then the reciprocal of each line's sum.
constexpr size_t StepSize(size_t n) { return n * n + n; }

inline void LogSoftmax(const Doubles* from, size_t n, Lines lines, Doubles* to) {
  for (size_t i = 0; i < n; ++i, from += lines.across, to += lines.across) {
    const Doubles largest = Largest(from, n, lines.along);
    Doubles sum = {};
    for (size_t j = 0; j < n; ++j) sum += Exp(from[j * lines.along] - largest);
    const Doubles shift = largest + Log(sum);
    for (size_t j = 0; j < n; ++j) to[j * lines.along] = from[j * lines.along] - shift;
  }
}

// With hc_eps = 0, every step is a log-softmax. `grad` goes in as that of h_res, and comes out as that of the logits.
inline void LogSinkhornBackward(const Doubles* logits, size_t n, size_t steps, Doubles* grad, Doubles* history) {
  for (size_t step = 0; step < steps; ++step) {
    Doubles* logs = history + step * StepSize(n);
    LogSoftmax(step ? logs - StepSize(n) : logits, n, LinesOf(step, n), logs);
  }
  for (size_t i = 0; i < n * n; ++i) grad[i] *= Exp(history[(steps - 1) * StepSize(n) + i]);
  for (size_t step = steps; step--;) {
    const auto [across, along] = LinesOf(step, n);
    const Doubles* logs = history + step * StepSize(n);
    for (size_t i = 0; i < n; ++i) {
      Doubles sum = {};
      for (size_t j = 0; j < n; ++j) sum += grad[i * across + j * along];
      for (size_t j = 0; j < n; ++j) grad[i * across + j * along] -= sum * Exp(logs[i * across + j * along]);
    }
  }
}

// to = from / (the sum of its line + eps)
MHC_INLINE void NormaliseInto(const Doubles* from, size_t n, Lines lines, double eps, Doubles* to) {
  for (size_t i = 0; i < n; ++i) {
    Doubles sum = Doubles{} + eps;
    for (size_t j = 0; j < n; ++j) sum += from[i * lines.across + j * lines.along];
    const Doubles scale = to[n * n + i] = 1.0 / sum;
    for (size_t j = 0; j < n; ++j)
      to[i * lines.across + j * lines.along] = from[i * lines.across + j * lines.along] * scale;
  }
}

// grad = (grad - the sum over its line of grad * result) / the line's divisor
MHC_INLINE void NormaliseBackward(const Doubles* result, size_t n, Lines lines, Doubles* grad) {
  for (size_t i = 0; i < n; ++i) {
    Doubles* line = grad + i * lines.across;
    Doubles dot = {};
    for (size_t j = 0; j < n; ++j) dot += line[j * lines.along] * result[i * lines.across + j * lines.along];
    for (size_t j = 0; j < n; ++j) line[j * lines.along] = (line[j * lines.along] - dot) * result[n * n + i];
  }
}

// As LogSinkhornBackward, for any other hc_eps. It overwrites the logits. Inlined, so that a constant N unrolls it.
MHC_INLINE void SinkhornBackward(Doubles* logits, size_t n, size_t steps, double eps, Doubles* __restrict grad,
                                 Doubles* __restrict history) {
  const Lines rows = LinesOf(0, n), columns = LinesOf(1, n);
  const size_t size = StepSize(n);
  Doubles* const powers = logits;
  for (Doubles* row = powers; row < powers + n * n; row += n) {
    const Doubles largest = Largest(row, n, 1);
    for (size_t j = 0; j < n; ++j) row[j] = Exp(row[j] - largest);
  }
  NormaliseInto(powers, n, rows, 0, history);
  for (size_t i = 0; i < n * n; ++i) history[size + i] = history[i] + eps;
  NormaliseInto(history + size, n, columns, eps, history + size);
  for (size_t step = 2; step < steps; step += 2) {
    NormaliseInto(history + (step - 1) * size, n, rows, eps, history + step * size);
    NormaliseInto(history + step * size, n, columns, eps, history + (step + 1) * size);
  }
  for (size_t step = steps; step; step -= 2) {
    NormaliseBackward(history + (step - 1) * size, n, columns, grad);
    NormaliseBackward(history + (step - 2) * size, n, rows, grad);
  }
  for (size_t i = 0; i < n * n; ++i) grad[i] *= powers[i];
}

}  // namespace
}  // namespace mhc
