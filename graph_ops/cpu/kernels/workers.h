// How many threads a call uses, and running work on them.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>
#include <thread>

#include "buffer.h"
#include "kernels.h"
#include "token_queue.h"

namespace mhc {

// Waking a thread costs a few microseconds, so each must get at least this much to do.
constexpr size_t kMinMultiplyAddsPerWorker = 1 << 20;
constexpr size_t kMinBytesPerWorker = 256 << 10;
constexpr size_t kMinWeightsPerWorker = 80 << 10;
// A larger output will have left the cache before anything reads it.
constexpr size_t kBypassCacheBytes = 4 << 20;

inline size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
inline size_t ElementBytes(Storage storage) { return storage == Storage::kFloat32 ? 4 : 2; }

inline size_t CountWorkers(const Threads& threads, size_t worthwhile) {
  static const size_t cpus = std::max(1u, std::thread::hardware_concurrency());
  return threads.parallel_for ? std::clamp<size_t>(worthwhile, 1, cpus) : 1;
}

// A pool does not tell its size, and splitting work for a pool of one wastes time. So each caller remembers whether any
// other thread took a task of its last call.
inline thread_local bool was_helped = true;

inline size_t ExpectWorkers(size_t workers) { return was_helped ? workers : 1; }

template <class Work>
void RunWorkers(const Threads& threads, size_t workers, Work work) {
  if (workers == 1) return work();
  std::atomic<bool> is_helped{false};
  auto task = [&, caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != caller) is_helped = true;
    work();
  };
  threads.parallel_for(
      threads.pool, [](void* data, size_t) { (*static_cast<decltype(task)*>(data))(); }, &task, workers);
  was_helped = is_helped;
}

// Calls work(range, scratch) on ranges of at most `largest` items, which together cover `count`.
template <class Work>
void ShareOut(const Threads& threads, size_t workers, size_t count, size_t largest, size_t scratch_bytes, Work work) {
  TokenQueue queue(count, 1, largest, ExpectWorkers(workers));
  RunWorkers(threads, workers, [&] {
    if (queue.empty()) return;
    const Buffer scratch = TryAllocate(scratch_bytes);
    if (!scratch) return;  // the others may have memory
    for (Range range = Claim(queue, true); range.begin < range.end; range = Claim(queue, false)) {
      work(range, scratch.get());
    }
  });
  if (!queue.empty()) throw std::bad_alloc();
}

}  // namespace mhc
