// The policies around the backward kernels. No sum is shared between threads, so none depends on their number.
#include <algorithm>
#include <vector>

#include "instruction_set.h"
#include "kernels.h"
#include "workers.h"

namespace mhc {
namespace {

constexpr size_t kClaimTokens = 32;

size_t StreamBytes(const Shape& shape, Storage storage) {
  return shape.tokens * shape.streams * shape.width * ElementBytes(storage);
}

// logit[m] = normalised[m] * alpha + bias[m]
void SumOverTokens(const PreBackwardArgs& args, const std::vector<float>& grad_logits) {
  const size_t n = args.forward.shape.streams, rows = n * (n + 2);
  std::vector<double> grad_bias(rows), grad_scales(rows);
  for (size_t first = 0; first < grad_logits.size(); first += rows) {
    for (size_t m = 0; m < rows; ++m) {
      grad_bias[m] += grad_logits[first + m];
      grad_scales[m] += static_cast<double>(grad_logits[first + m]) * args.forward.normalised[first + m];
    }
  }
  double grad_alpha[3] = {};
  for (size_t m = 0; m < rows; ++m) grad_alpha[AlphaIndex(m, n)] += grad_scales[m];
  std::copy(grad_alpha, grad_alpha + 3, args.grad_alpha);
  std::copy(grad_bias.begin(), grad_bias.end(), args.grad_bias);
}

}  // namespace

// First the threads share out tokens, for the gates. Then they share out columns, because grad_phi sums over tokens.
void Kernels::PreBackward(const PreBackwardArgs& args, const Threads& threads) const {
  const size_t tokens = args.forward.shape.tokens, n = args.forward.shape.streams, width = args.forward.shape.width;
  const size_t rows = n * (n + 2), bytes = StreamBytes(args.forward.shape, args.forward.storage);
  std::vector<float> grad_logits(tokens * rows), projected(tokens * rows), read(tokens * n), own(tokens);
  const PreFactors factors{projected.data(), read.data(), own.data()};

  ShareOut(threads, CountWorkers(threads, std::min(tokens, bytes / kMinBytesPerWorker)), tokens, kClaimTokens,
           set_->gates_scratch_bytes(args.forward), [&](Range block, void* scratch) {
             set_->gates_backward(args, block, factors, grad_logits.data(), scratch);
           });
  SumOverTokens(args, grad_logits);
  if (!args.grad_x && !args.grad_phi) return;

  const size_t strips = n * CeilDiv(width, kStripColumns);
  const size_t workers = CountWorkers(threads, std::min(strips, tokens * rows * n * width / kMinMultiplyAddsPerWorker));
  ShareOut(threads, workers, strips, 1, set_->strip_scratch_bytes(n), [&](Range strip, void* scratch) {
    const size_t begin = strip.begin / n * kStripColumns;
    const Range columns{begin, std::min(begin + kStripColumns, width)};
    set_->strip_backward(args, factors, strip.begin % n, columns, bytes >= kBypassCacheBytes, scratch);
  });
}

void Kernels::PostBackward(const PostBackwardArgs& args, const Threads& threads) const {
  const size_t tokens = args.forward.shape.tokens, bytes = StreamBytes(args.forward.shape, args.forward.storage);
  ShareOut(threads, CountWorkers(threads, std::min(tokens, bytes / kMinBytesPerWorker)), tokens, kClaimTokens, 0,
           [&](Range block, void*) { set_->post_backward(args, block, bytes >= kBypassCacheBytes); });
}

}  // namespace mhc
