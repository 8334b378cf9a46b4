// What kernels.cc and the code compiled once per instruction set know of each other.
//
// That code must share no inline function or template with the rest of the program: the linker could keep its copy,
// AVX instructions and all, for everyone. So it lives in an unnamed namespace and instantiates nothing from std.
#pragma once

#include <cstddef>

#include "kernels.h"

namespace mhc {

constexpr size_t kCacheLine = 64;

struct Range {
  size_t begin;
  size_t end;
};

// Which of alpha's three values scales row m. Static, for the reason above.
static constexpr size_t AlphaIndex(size_t m, size_t streams) { return (m >= streams) + (m >= 2 * streams); }

class TokenQueue;

// The calling worker's next tokens; empty once there are none.
Range Claim(TokenQueue& queue, bool is_first_claim);

enum class PhiFormat {
  kPlain,        // the caller's own [M,N*D]
  kFloat32,      // packed
  kBFloat16,     // packed in half the bytes, which loses nothing for this phi
  kBFloat16Dot,  // the same, for the CPU's bfloat16 dot product
};

struct Phi {
  PhiFormat format;
  size_t rows;  // M, less those that are left out
  size_t columns;
  const void* data;
  const bool* is_zero_row;  // [M]: the rows left out; null if there are none
};

// A Pre of one tile of tokens at most, whose threads share out phi's columns instead.
struct ColumnSplit {
  size_t groups;         // of columns; a thread takes whole ones
  size_t partial_bytes;  // for the sums of every chunk
};

// For each token, grad_x[j] = read[j] * grad_h_in + own * x[j] + sum over m of projected[m] * phi[m,j].
// And grad_phi[m] = sum over the tokens of projected[m] * x. A NaN among them is as CopyWeights leaves it.
struct PreFactors {
  float* projected;  // [T,M]
  float* read;       // [T,N]
  float* own;        // [T]
};

// Pre's backward pass works on strips of one stream's columns.
constexpr size_t kStripColumns = 1024;

struct InstructionSet {
  const char* name;
  size_t tile_tokens;  // Pre is fastest on multiples of this
  size_t (*packed_bytes)(const Phi& phi);
  void (*pack)(const float* values, const Phi& phi, void* packed);
  size_t (*scratch_bytes)(const Phi& phi, size_t streams, size_t block_tokens);
  // These work until the queue is empty. `bypass_cache` asks for non-temporal stores.
  void (*pre)(const PreArgs& args, const Phi& phi, TokenQueue& queue, size_t block_tokens, void* scratch);
  void (*post)(const PostArgs& args, TokenQueue& queue, bool bypass_cache);

  ColumnSplit (*split_columns)(const Phi& phi, size_t tokens);
  void (*project_groups)(const PreArgs& args, const Phi& phi, Range groups, void* scratch, void* partials);
  void (*finish_pre)(const PreArgs& args, const Phi& phi, void* scratch, const void* partials);

  size_t (*gates_scratch_bytes)(const PreArgs& args);
  // Writes these tokens' `factors`, their grad_premix, and their rows of `grad_logits`, which is [T,M].
  void (*gates_backward)(const PreBackwardArgs& args, Range tokens, const PreFactors& factors, float* grad_logits,
                         void* scratch);
  size_t (*strip_scratch_bytes)(size_t streams);
  void (*strip_backward)(const PreBackwardArgs& args, const PreFactors& factors, size_t stream, Range columns,
                         bool bypass_cache, void* scratch);
  void (*post_backward)(const PostBackwardArgs& args, Range tokens, bool bypass_cache);
};

extern const InstructionSet kAvx512, kAvx2, kNeon, kPortable;

// Whether to use the CPU's own bfloat16 dot product and rounding.
bool HasFastBFloat16(const InstructionSet& set);

}  // namespace mhc
