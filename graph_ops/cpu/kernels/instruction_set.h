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

struct InstructionSet {
  const char* name;
  size_t tile_tokens;  // Pre is fastest on multiples of this
  size_t (*packed_bytes)(const Phi& phi);
  void (*pack)(const float* values, const Phi& phi, void* packed);
  size_t (*scratch_bytes)(const Phi& phi, size_t streams, size_t block_tokens);
  // These work until the queue is empty. `bypass_cache` asks for non-temporal stores.
  void (*pre)(const PreArgs& args, const Phi& phi, TokenQueue& queue, size_t block_tokens, void* scratch);
  void (*post)(const PostArgs& args, TokenQueue& queue, bool bypass_cache);
};

extern const InstructionSet kAvx512, kAvx2, kNeon, kPortable;

// Whether to use the CPU's own bfloat16 dot product and rounding.
bool HasFastBFloat16(const InstructionSet& set);

}  // namespace mhc
