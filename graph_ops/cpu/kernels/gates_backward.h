// From the gradients of one token's gates to those of its logits.
#pragma once

#include "instruction_set.h"

namespace mhc {

// Which of alpha's three values scales row m.
inline size_t AlphaIndex(size_t m, size_t streams) { return (m >= streams) + (m >= 2 * streams); }

size_t GatesScratchBytes(const PreArgs& args);

// Writes the token's `factors`, its grad_premix and its M `grad_logits`. `grad_read` is from read_backward.
void GatesBackward(const PreBackwardArgs& args, size_t token, const float* grad_read, const PreFactors& factors,
                   float* grad_logits, void* scratch);

}  // namespace mhc
