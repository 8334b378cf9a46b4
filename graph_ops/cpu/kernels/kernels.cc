// The policies around the forward kernels: blocks, threads and scratch memory.
#include "kernels.h"

#include <algorithm>
#include <new>

#include "buffer.h"
#include "instruction_set.h"
#include "packed_phi.h"
#include "token_queue.h"
#include "workers.h"

namespace mhc {
namespace {

// Pre reads phi once per block of this many tokens.
constexpr size_t kBlockTokens = 48;
constexpr size_t kMostBlocksOfPlainPhi = 2;  // for each thread

// A few tokens spend their time on reading phi, so the threads share out its columns. Each chunk's sums are kept apart
// and then added in order, which gives the bits of one thread.
void PreByColumns(const InstructionSet& set, const PreArgs& args, const Phi& phi, const Threads& threads,
                  size_t workers) {
  const size_t scratch_bytes = set.scratch_bytes(phi, args.shape.streams, args.shape.tokens);
  const ColumnSplit split = set.split_columns(phi, args.shape.tokens);
  const Buffer partials = Allocate(split.partial_bytes);
  ShareOut(threads, workers, split.groups, split.groups, scratch_bytes,
           [&](Range groups, void* scratch) { set.project_groups(args, phi, groups, scratch, partials.get()); });
  set.finish_pre(args, phi, Allocate(scratch_bytes).get(), partials.get());
}

}  // namespace

void Kernels::Pre(const PreArgs& args, const Threads& threads) const {
  const size_t tokens = args.shape.tokens, tile = set_->tile_tokens;
  if (tokens == 0) return;
  const size_t n = args.shape.streams;
  Phi phi = args.packed_phi ? args.packed_phi->phi
                            : Phi{PhiFormat::kPlain, n * (n + 2), n * args.shape.width, args.phi, nullptr};
  const size_t block = std::min(tokens, CeilDiv(kBlockTokens, tile) * tile);
  const size_t weights = phi.rows * phi.columns;
  const bool is_one_tile = tokens <= tile;
  const size_t workers = CountWorkers(
      threads, is_one_tile ? weights / kMinWeightsPerWorker
                           : std::min(CeilDiv(tokens, tile), tokens * weights / kMinMultiplyAddsPerWorker));
  const bool reads_phi_in_place = tokens == 1 && !args.packed_phi;
  if (reads_phi_in_place || (is_one_tile && ExpectWorkers(workers) > 1)) {
    return PreByColumns(*set_, args, phi, threads, workers);
  }
  // Each block would pack a plain phi for itself. Packing it once gives the same bits.
  Buffer packed;
  if (!args.packed_phi && tokens > kMostBlocksOfPlainPhi * block * ExpectWorkers(workers)) {
    phi.format = PhiFormat::kFloat32;
    packed = Allocate(set_->packed_bytes(phi));
    set_->pack(args.phi, phi, packed.get());
    phi.data = packed.get();
  }

  TokenQueue queue(tokens, tile, block, ExpectWorkers(workers));
  RunWorkers(threads, workers, [&] {
    if (queue.empty()) return;
    const Buffer scratch = TryAllocate(set_->scratch_bytes(phi, n, block));
    if (scratch) set_->pre(args, phi, queue, block, scratch.get());
  });
  // A worker without memory leaves its share to the others.
  if (!queue.empty()) throw std::bad_alloc();
}

void Kernels::Post(const PostArgs& args, const Threads& threads) const {
  const Shape& shape = args.shape;
  const size_t token_bytes = shape.streams * shape.width * ElementBytes(args.storage);
  const size_t bytes = shape.tokens * token_bytes;
  if (bytes == 0 || !args.y) return;
  const size_t workers = CountWorkers(threads, std::min(shape.tokens, bytes / kMinBytesPerWorker));

  TokenQueue queue(shape.tokens, 1, CeilDiv(kBypassCacheBytes, token_bytes), ExpectWorkers(workers));
  RunWorkers(threads, workers, [&] { set_->post(args, queue, bytes >= kBypassCacheBytes); });
}

}  // namespace mhc
