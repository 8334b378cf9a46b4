// Uninitialised memory that starts on a cache line.
#pragma once

#include <memory>
#include <new>

#include "instruction_set.h"

namespace mhc {

struct AlignedDelete {
  void operator()(void* memory) const { ::operator delete(memory, std::align_val_t{kCacheLine}); }
};

using Buffer = std::unique_ptr<void, AlignedDelete>;

// Null when there is no memory.
inline Buffer TryAllocate(size_t bytes) {
  return Buffer(::operator new(bytes, std::align_val_t{kCacheLine}, std::nothrow));
}

inline Buffer Allocate(size_t bytes) { return Buffer(::operator new(bytes, std::align_val_t{kCacheLine})); }

}  // namespace mhc
