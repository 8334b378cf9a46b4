// From a token's sums to its gates. Each lane is one token, so no token can affect another.
#pragma once

#include "instruction_set.h"
#include "nan.h"
#include "vec.h"

namespace mhc {
namespace {

// e^x = 2^n e^r, with x = n ln 2 + r. Clamping x to [-80, 80] keeps every later reciprocal finite; a NaN stays one.
MHC_INLINE Vec Exp(Vec x) {
  x = x < -80.0f ? Splat(-80.0f) : x > 80.0f ? Splat(80.0f) : x;
  const Vec rounder = Splat(0x1.8p23f);  // adding it leaves the nearest integer in the lowest bits
  const Vec shifted = MulAdd(x, Splat(1.44269504f), rounder), n = shifted - rounder;
  const Vec r = MulAdd(n, Splat(2.12194440e-4f), MulAdd(n, Splat(-0.693359375f), x));
  const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
  Vec series = Splat(1 / 5040.0f);
  for (float coefficient : taylor) series = MulAdd(series, r, Splat(coefficient));
  return series * AsVec((AsBits(shifted) + 127) << 23);
}

MHC_INLINE Vec Sigmoid(Vec x) { return 1.0f / (1.0f + Exp(-x)); }

// ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), with x = 2^n m, for x of 1 or more. A NaN stays one.
MHC_INLINE Vec Log(Vec x) {
  const Bits exponent = AsBits(x) >> 23 & 0xff;
  const Vec m = x * AsVec((254 - exponent) << 23), s = (m - 1.0f) / (m + 1.0f);
  Vec series = {};
  for (int power = 15; power > 0; power -= 2) series = MulAdd(series, s * s, Splat(2.0f / static_cast<float>(power)));
  return MulAdd(__builtin_convertvector(exponent, Vec) - 127.0f, Splat(0.693147181f), series * s);
}

// R[i,j] /= sum over j of R[i,j] + eps, where R[i,j] is matrix[i * across + j * along].
MHC_INLINE void Normalise(Vec* matrix, size_t n, size_t across, size_t along, float eps) {
  for (size_t i = 0; i < n; ++i) {
    Vec* line = matrix + i * across;
    Vec sum = line[0];
    for (size_t j = 1; j < n; ++j) sum += line[j * along];
    const Vec scale = 1.0f / (sum + eps);
    for (size_t j = 0; j < n; ++j) line[j * along] *= scale;
  }
}

// R = softmax of each row + eps; then normalise columns, rows, columns, ..., columns.
MHC_INLINE void Sinkhorn(Vec* matrix, size_t n, int iterations, float eps) {
  for (Vec* row = matrix; row < matrix + n * n; row += n) {
    Vec largest = row[0];
    for (size_t j = 1; j < n; ++j) largest = row[j] > largest ? row[j] : largest;
    for (size_t j = 0; j < n; ++j) row[j] = Exp(row[j] - largest);
  }
  Normalise(matrix, n, n, 1, 0);
  for (size_t i = 0; i < n * n; ++i) matrix[i] += eps;
  Normalise(matrix, n, 1, n, eps);
  for (int i = 1; i < iterations; ++i) {
    Normalise(matrix, n, n, 1, eps);
    Normalise(matrix, n, 1, n, eps);
  }
}

// L[i,j] -= ln of the sum over j of e^L[i,j], laid out as in Normalise.
inline void NormaliseLogarithms(Vec* matrix, size_t n, size_t across, size_t along) {
  for (size_t i = 0; i < n; ++i) {
    Vec* line = matrix + i * across;
    Vec largest = line[0], sum = {};
    for (size_t j = 1; j < n; ++j) largest = line[j * along] > largest ? line[j * along] : largest;
    for (size_t j = 0; j < n; ++j) sum += Exp(line[j * along] -= largest);
    const Vec shift = Log(sum);
    for (size_t j = 0; j < n; ++j) line[j * along] -= shift;
  }
}

// Sinkhorn with eps = 0, where entries and whole columns would underflow and yet come to matter.
inline void SinkhornInLogSpace(Vec* matrix, size_t n, int iterations) {
  for (int i = 0; i < iterations; ++i) {
    NormaliseLogarithms(matrix, n, n, 1);
    NormaliseLogarithms(matrix, n, 1, n);
  }
  for (size_t i = 0; i < n * n; ++i) matrix[i] = Exp(matrix[i]);
}

// to[t,i] = lane t of gates[i]
inline void StoreGates(const Vec* gates, size_t size, size_t tokens, float* to) {
  for (size_t t = 0; t < tokens; ++t) {
    for (size_t i = 0; i < size; ++i) to[t * size + i] = UnifyNan(gates[i][t]);
  }
}

// Lane t is the sum of kCount lanes of sums[t * stride], from lane `first` on.
template <size_t kCount>
MHC_INLINE Vec GatherSums(const Vec* sums, size_t stride, size_t tokens, size_t first) {
  float totals[kLanes] = {};
  for (size_t t = 0; t < tokens; ++t) {
    for (size_t i = 0; i < kCount; ++i) totals[t] += sums[t * stride][first + i];
  }
  return Load(totals);
}

// logit[m] = phi[m].x / sqrt(mean(x^2) + norm_eps) * alpha + bias[m], for up to kLanes tokens of a Projection.
inline void ComputeLogits(const PreArgs& args, const Phi& phi, const Vec* sums, size_t quads, size_t first,
                          size_t tokens, Vec* logits) {
  const size_t n = args.shape.streams;
  Vec rms = GatherSums<kLanes>(sums + quads, quads + 1, tokens, 0) / static_cast<float>(phi.columns) + args.norm_eps;
  for (size_t t = 0; t < kLanes; ++t) rms[t] = __builtin_sqrtf(rms[t]);
  for (size_t m = 0, row = 0; m < n * (n + 2); ++m) {
    Vec product = {};
    if (!phi.is_zero_row || !phi.is_zero_row[m]) {
      product = GatherSums<kQuadColumns>(sums + row / 4, quads + 1, tokens, row % 4 * kQuadColumns);
      ++row;
    }
    logits[m] = product / rms;
  }
  if (args.rms) StoreGates(&rms, 1, tokens, args.rms + first);
  if (args.normalised) StoreGates(logits, n * (n + 2), tokens, args.normalised + first * n * (n + 2));
  for (size_t m = 0; m < n * (n + 2); ++m) {
    logits[m] = MulAdd(logits[m], Splat(args.alpha[AlphaIndex(m, n)]), Splat(args.bias[m]));
  }
}

// Turns the logits of up to kLanes tokens into gates in place, and writes those that are wanted from token `first` on.
inline void ComputeGates(const PreArgs& args, size_t first, size_t tokens, Vec* gates) {
  const size_t n = args.shape.streams;

  // h_pre = sigmoid(logit) + hc_eps; h_post = 2 sigmoid(logit)
  for (size_t i = 0; i < n; ++i) {
    gates[i] = Sigmoid(gates[i]) + args.hc_eps;
    gates[n + i] = 2.0f * Sigmoid(gates[n + i]);
  }
  if (args.h_pre) StoreGates(gates, n, tokens, args.h_pre + first * n);
  if (args.h_post) StoreGates(gates + n, n, tokens, args.h_post + first * n);
  if (!args.h_res) return;

  // h_res = Sinkhorn(logits). A constant N keeps the matrix in registers.
  Vec* matrix = gates + 2 * n;
  if (args.sinkhorn && args.hc_eps == 0) {
    SinkhornInLogSpace(matrix, n, args.num_iters);
  } else if (args.sinkhorn && n == 4) {
    Sinkhorn(matrix, 4, args.num_iters, args.hc_eps);
  } else if (args.sinkhorn) {
    Sinkhorn(matrix, n, args.num_iters, args.hc_eps);
  }
  StoreGates(matrix, n * n, tokens, args.h_res + first * n * n);
}

}  // namespace
}  // namespace mhc
