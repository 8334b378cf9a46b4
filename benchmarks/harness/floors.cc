// What the hardware allows: moving an operator's compulsory bytes, or doing its multiply-adds, and nothing else.
// Each entry point splits its work among `threads` and returns the seconds that it took.
#include <sched.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#if defined(__AVX__)
#include <immintrin.h>
#endif

int helper_core;  // where a second thread runs

namespace {

#if defined(__AVX512F__)
constexpr size_t kBytes = 64, kChains = 24;
#elif defined(__AVX__)
constexpr size_t kBytes = 32, kChains = 12;
#elif defined(__aarch64__)
constexpr size_t kBytes = 16, kChains = 24;
#else
constexpr size_t kBytes = 16, kChains = 12;
#endif
constexpr size_t kLine = 64 / kBytes;

using Floats = float __attribute__((vector_size(kBytes)));
using Bits = long long __attribute__((vector_size(kBytes)));

thread_local volatile Bits sink;
volatile float half = 0.5f;

void StorePastCache(Bits* to, Bits value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), value);
#elif defined(__AVX__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), value);
#else
  *to = value;
#endif
}

double Now(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void MoveToCore(int core) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

template <class Work>
double Time(size_t threads, Work work) {
  std::vector<double> starts(threads), ends(threads);
  double cpu = 0;
  std::atomic<size_t> ready{0};
  const auto run = [&](size_t index) {
    if (index > 0) MoveToCore(helper_core);
    if (threads > 1) work(index);  // a new thread's core is cold
    for (++ready; ready < threads;) continue;
    const double cpu_start = Now(CLOCK_THREAD_CPUTIME_ID);
    starts[index] = Now(CLOCK_MONOTONIC);
    work(index);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    ends[index] = Now(CLOCK_MONOTONIC);
    if (index == 0) cpu = Now(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
  };
  std::vector<std::thread> helpers;
  for (size_t index = 1; index < threads; ++index) helpers.emplace_back(run, index);
  run(0);
  for (std::thread& helper : helpers) helper.join();
  const double wall = *std::max_element(ends.begin(), ends.end()) - *std::min_element(starts.begin(), starts.end());
  return threads == 1 && cpu > 5e-4 ? std::min(wall, cpu) : wall;  // as in timing.py
}

// Post reads kStreams + 1 rows of each token and writes kStreams. Pre reads kStreams and writes one. Rows are
// prefetched side by side, `ahead` vectors on; `in_order` also prefetches the next token from start to end.
// Each row gets kRun vectors before the next row gets any.
template <size_t kStreams, bool kIsPost, bool kBypassCache, size_t kRun = 1>
void MoveRows(const Bits* x, const Bits* h_out, Bits* y, size_t begin, size_t end, size_t row, size_t ahead,
              bool in_order) {
  constexpr size_t kOutputs = kIsPost ? kStreams : 1;
  Bits run[kRun];
  for (size_t t = begin; t < end; ++t) {
    for (size_t line = 0; line < row; line += kLine) {
      if (kBypassCache) {
        const size_t next = line + ahead + (line + ahead < row ? 0 : (kStreams - 1) * row);
        for (size_t j = 0; j < kStreams; ++j) __builtin_prefetch(x + (t * kStreams + j) * row + next);
        if (kIsPost) __builtin_prefetch(h_out + t * row + line + (in_order ? 4096 / kBytes : ahead));
        for (size_t j = 0; j < kStreams && in_order; ++j)
          __builtin_prefetch(x + ((t + 1) * row + line) * kStreams + j * kLine);
      }
      for (size_t i = line; i < line + kLine; ++i) {
        Bits value = kIsPost ? h_out[t * row + i] : Bits{};
        for (size_t j = 0; j < kStreams; ++j) value ^= x[(t * kStreams + j) * row + i];
        const size_t last = i % kRun;
        run[last] = value;
        if (last + 1 < kRun && i + 1 < row) continue;
        for (size_t j = 0; j < kOutputs; ++j) {
          Bits* to = y + (t * kOutputs + j) * row + i - last;
          for (size_t k = 0; k <= last; ++k) kBypassCache ? StorePastCache(to + k, run[k]) : void(to[k] = run[k]);
        }
      }
    }
  }
}

template <size_t kStreams>
auto ChooseMover(bool is_post, bool bypass_cache, bool in_runs) {
  if (is_post && in_runs) return MoveRows<kStreams, true, true, 8 * kLine>;
  if (is_post) return bypass_cache ? MoveRows<kStreams, true, true> : MoveRows<kStreams, true, false>;
  return bypass_cache ? MoveRows<kStreams, false, true> : MoveRows<kStreams, false, false>;
}

}  // namespace

// `streams` is 4 or 8. Post has an h_out and Pre a phi. With bytes to prefetch ahead, stores bypass the cache.
extern "C" double MoveBytes(size_t threads, const Bits* x, const Bits* h_out, Bits* y, const Bits* phi,
                            size_t phi_bytes, size_t tokens, size_t streams, size_t row_bytes, size_t ahead_bytes,
                            size_t in_order, size_t in_runs) {
  const auto move = (streams == 4 ? ChooseMover<4> : ChooseMover<8>)(h_out, ahead_bytes, in_runs);
  return Time(threads, [=](size_t index) {
    const size_t share = phi_bytes / kBytes / threads;
    Bits a = {}, b = {};
    for (size_t i = index * share; i + 1 < (index + 1) * share; i += 2) a ^= phi[i], b ^= phi[i + 1];
    sink = a ^ b;
    move(x, h_out, y, tokens * index / threads, tokens * (index + 1) / threads, row_bytes / kBytes,
         ahead_bytes / kBytes, in_order);
  });
}

// In float32, in registers.
extern "C" double MultiplyAdd(size_t threads, size_t count) {
  return Time(threads, [=](size_t) {
    const Floats a = Floats{} + half;
    Floats sums[kChains];
    for (size_t j = 0; j < kChains; ++j) sums[j] = a + static_cast<float>(j);
    for (size_t i = count / threads / (kChains * kBytes / 4); i; --i) {
#pragma GCC unroll 24
      for (size_t j = 0; j < kChains; ++j) sums[j] = sums[j] * a + a;
    }
    for (size_t j = 0; j < kChains; ++j) sink = reinterpret_cast<Bits>(sums[j]);
  });
}
