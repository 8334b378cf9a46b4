// What a constant phi allows: fewer bytes when it is exactly bfloat16, or else fewer rows.
#include "packed_phi.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <iterator>
#include <numeric>
#include <vector>

namespace mhc {
namespace {

bool IsBFloat16(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits & 0xffff) == 0;
}

size_t ShortestRow(const float* rows, size_t count, size_t columns) {
  std::vector<double> squares;
  for (const float* row = rows; squares.size() < count; row += columns) {
    squares.push_back(std::transform_reduce(row, row + columns, 0.0, std::plus<>(), [](double v) { return v * v; }));
  }
  return static_cast<size_t>(std::min_element(squares.begin(), squares.end()) - squares.begin());
}

// softmax(a) = softmax(a - c). So among the N rows of phi that feed one softmax, one can be subtracted from all, and is
// then zero and left out. Choosing the shortest means that no row, nor its rounding error, more than doubles.
std::vector<float> DropSoftmaxRows(const float* phi, size_t n, size_t columns, bool* is_zero_row) {
  std::vector<float> rows(phi, phi + 2 * n * columns);
  rows.reserve(n * (n + 1) * columns);
  for (size_t first = 2 * n; first < n * (n + 2); first += n) {
    const size_t pivot = first + ShortestRow(phi + first * columns, n, columns);
    is_zero_row[pivot] = true;
    for (size_t m = first; m < first + n; ++m) {
      if (m == pivot) continue;
      const float* row = phi + m * columns;
      std::transform(row, row + columns, phi + pivot * columns, std::back_inserter(rows), std::minus<>());
    }
  }
  return rows;
}

}  // namespace

std::shared_ptr<const PackedPhi> Kernels::Pack(const float* values, Storage storage, size_t streams, size_t width,
                                               bool sinkhorn) const {
  const auto packed = std::make_shared<PackedPhi>();
  Phi& phi =
      packed->phi = {PhiFormat::kFloat32, streams * (streams + 2), streams * width, nullptr, packed->is_zero_row};
  std::vector<float> fewer_rows;
  if (std::all_of(values, values + phi.rows * phi.columns, IsBFloat16)) {
    const bool can_dot = storage == Storage::kBFloat16 && HasFastBFloat16(*set_);
    phi.format = can_dot ? PhiFormat::kBFloat16Dot : PhiFormat::kBFloat16;
  } else if (sinkhorn) {
    fewer_rows = DropSoftmaxRows(values, streams, phi.columns, packed->is_zero_row);
    values = fewer_rows.data();
    phi.rows -= streams;
  }
  packed->data = TryAllocate(set_->packed_bytes(phi));
  if (!packed->data) throw std::bad_alloc();
  set_->pack(values, phi, packed->data.get());
  phi.data = packed->data.get();
  return packed;
}

}  // namespace mhc
