// Gradients that owe nothing to the backward kernels' formulas: slopes of the float64 twin, by central differences.
#pragma once

#include "twin.h"

namespace twin {

inline double Dot(const Values& a, const Values& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// The slope of loss() in tensor[index]. The step is one that float32 holds exactly.
template <class Loss>
double Slope(Tensor& tensor, size_t index, Loss loss) {
  const double centre = tensor[index];
  tensor.Set(index, centre + 0x1p-11);
  const double high = tensor[index], above = loss();
  tensor.Set(index, centre - 0x1p-11);
  const double low = tensor[index], below = loss();
  tensor.Set(index, centre);
  return (above - below) / (high - low);
}

}  // namespace twin
