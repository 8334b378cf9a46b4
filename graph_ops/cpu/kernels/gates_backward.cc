// The gates are computed again from the saved projection, in float64. A saturated softmax's gradient is a difference of
// nearly equal numbers, of which float32 would leave only noise.
#include "gates_backward.h"

#include <algorithm>
#include <cmath>

namespace mhc {
namespace {

// Sinkhorn's even steps work on rows, and its odd ones on columns. Entry j of line i is at i * across + j * along.
struct Lines {
  size_t across, along;
};

Lines LinesOf(size_t step, size_t n) { return step % 2 ? Lines{1, n} : Lines{n, 1}; }

// A step keeps its matrix, and then the reciprocal of each line's sum.
size_t StepSize(size_t n) { return n * n + n; }

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double SigmoidSlope(double x) {
  const double small = std::exp(-std::fabs(x));
  return small / ((1 + small) * (1 + small));
}

void LogSoftmax(const double* from, size_t n, Lines lines, double* to) {
  for (size_t i = 0; i < n; ++i, from += lines.across, to += lines.across) {
    double largest = from[0], sum = 0;
    for (size_t j = 1; j < n; ++j) largest = std::max(largest, from[j * lines.along]);
    for (size_t j = 0; j < n; ++j) sum += std::exp(from[j * lines.along] - largest);
    const double shift = largest + std::log(sum);
    for (size_t j = 0; j < n; ++j) to[j * lines.along] = from[j * lines.along] - shift;
  }
}

// With hc_eps = 0, every step is a log-softmax. `grad` goes in as that of h_res, and comes out as that of the logits.
void LogSinkhornBackward(const double* logits, size_t n, size_t steps, double* grad, double* history) {
  for (size_t step = 0; step < steps; ++step) {
    double* logs = history + step * StepSize(n);
    LogSoftmax(step ? logs - StepSize(n) : logits, n, LinesOf(step, n), logs);
  }
  for (size_t i = 0; i < n * n; ++i) grad[i] *= std::exp(history[(steps - 1) * StepSize(n) + i]);
  for (size_t step = steps; step--;) {
    const auto [across, along] = LinesOf(step, n);
    const double* logs = history + step * StepSize(n);
    for (size_t i = 0; i < n; ++i) {
      double sum = 0;
      for (size_t j = 0; j < n; ++j) sum += grad[i * across + j * along];
      for (size_t j = 0; j < n; ++j) grad[i * across + j * along] -= sum * std::exp(logs[i * across + j * along]);
    }
  }
}

// to = from / (the sum of its line + eps)
inline __attribute__((always_inline)) void Normalise(const double* from, size_t n, Lines lines, double eps,
                                                     double* to) {
  for (size_t i = 0; i < n; ++i) {
    double sum = eps;
    for (size_t j = 0; j < n; ++j) sum += from[i * lines.across + j * lines.along];
    const double scale = to[n * n + i] = 1 / sum;
    for (size_t j = 0; j < n; ++j)
      to[i * lines.across + j * lines.along] = from[i * lines.across + j * lines.along] * scale;
  }
}

// grad = (grad - the sum over its line of grad * result) / the line's divisor
inline __attribute__((always_inline)) void NormaliseBackward(const double* result, size_t n, Lines lines,
                                                             double* grad) {
  for (size_t i = 0; i < n; ++i) {
    double* line = grad + i * lines.across;
    double dot = 0;
    for (size_t j = 0; j < n; ++j) dot += line[j * lines.along] * result[i * lines.across + j * lines.along];
    for (size_t j = 0; j < n; ++j) line[j * lines.along] = (line[j * lines.along] - dot) * result[n * n + i];
  }
}

// As LogSinkhornBackward, for any other hc_eps. Inlined, so that a constant N unrolls it.
inline __attribute__((always_inline)) void SinkhornBackward(const double* logits, size_t n, size_t steps, double eps,
                                                            double* __restrict grad, double* __restrict history) {
  const Lines rows = LinesOf(0, n), columns = LinesOf(1, n);
  const size_t size = StepSize(n);
  double powers[kMaxStreams * kMaxStreams], start[kMaxStreams * kMaxStreams];
  for (size_t i = 0; i < n; ++i) {
    const double largest = *std::max_element(logits + i * n, logits + (i + 1) * n);
    for (size_t j = 0; j < n; ++j) powers[i * n + j] = std::exp(logits[i * n + j] - largest);
  }
  Normalise(powers, n, rows, 0, history);
  for (size_t i = 0; i < n * n; ++i) start[i] = history[i] + eps;
  Normalise(start, n, columns, eps, history + size);
  for (size_t step = 2; step < steps; step += 2) {
    Normalise(history + (step - 1) * size, n, rows, eps, history + step * size);
    Normalise(history + step * size, n, columns, eps, history + (step + 1) * size);
  }
  for (size_t step = steps; step; step -= 2) {
    NormaliseBackward(history + (step - 1) * size, n, columns, grad);
    NormaliseBackward(history + (step - 2) * size, n, rows, grad);
  }
  for (size_t i = 0; i < n * n; ++i) grad[i] *= powers[i];
}

size_t CountSteps(const PreArgs& args) { return args.sinkhorn ? 2 * static_cast<size_t>(args.num_iters) : 0; }

}  // namespace

size_t GatesScratchBytes(const PreArgs& args) {
  return CountSteps(args) * StepSize(args.shape.streams) * sizeof(double);
}

void GatesBackward(const PreBackwardArgs& args, size_t token, const float* grad_read, const PreFactors& factors,
                   float* grad_logits, void* scratch) {
  const PreArgs& forward = args.forward;
  const size_t n = forward.shape.streams, rows = n * (n + 2), steps = CountSteps(forward);
  const float* normalised = forward.normalised + token * rows;
  double logits[kMaxStreams * (kMaxStreams + 2)], grad[kMaxStreams * (kMaxStreams + 2)];
  for (size_t m = 0; m < rows; ++m) {
    logits[m] = static_cast<double>(normalised[m]) * forward.alpha[AlphaIndex(m, n)] + forward.bias[m];
  }

  // h_pre = sigmoid(logit) + hc_eps; h_post = 2 sigmoid(logit). h_in reads the streams through h_pre, or the premix.
  for (size_t i = 0, at = token * n; i < n; ++i, ++at) {
    double grad_h_pre = args.grad_h_pre ? args.grad_h_pre[at] : 0;
    if (forward.premix) {
      factors.read[at] = forward.premix[at];
      args.grad_premix[at] = grad_read[i];
    } else {
      factors.read[at] = static_cast<float>(Sigmoid(logits[i]) + forward.hc_eps);
      grad_h_pre += grad_read[i];
    }
    grad[i] = grad_h_pre * SigmoidSlope(logits[i]);
    grad[n + i] = 2.0 * args.grad_h_post[at] * SigmoidSlope(logits[n + i]);
  }

  std::copy_n(args.grad_h_res + token * n * n, n * n, grad + 2 * n);
  double* history = static_cast<double*>(scratch);
  if (forward.sinkhorn && forward.hc_eps == 0) {
    LogSinkhornBackward(logits + 2 * n, n, steps, grad + 2 * n, history);
  } else if (forward.sinkhorn && n == 4) {
    SinkhornBackward(logits + 8, 4, steps, forward.hc_eps, grad + 8, history);
  } else if (forward.sinkhorn) {
    SinkhornBackward(logits + 2 * n, n, steps, forward.hc_eps, grad + 2 * n, history);
  }

  // normalised[m] = phi[m].x / rms, and the gradient of rms is x / (N * D * rms).
  const double rms = forward.rms[token];
  double through_rms = 0;
  for (size_t m = 0; m < rows; ++m) {
    const double grad_normalised = grad[m] * forward.alpha[AlphaIndex(m, n)];
    grad_logits[m] = static_cast<float>(grad[m]);
    factors.projected[token * rows + m] = static_cast<float>(grad_normalised / rms);
    through_rms -= grad_normalised * normalised[m];
  }
  factors.own[token] = static_cast<float>(through_rms / (rms * rms * static_cast<double>(n * forward.shape.width)));
}

}  // namespace mhc
