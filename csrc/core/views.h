// Parts of a view, and the same elements in another order.
#pragma once

#include <utility>

#include "hopkern/tensor.h"

namespace hopkern {

// `count` entries of dimension `dim`, from `first` on.
inline Tensor narrowed(Tensor tensor, int dim, int64_t first, int64_t count) {
  if (tensor.data != nullptr) {
    tensor.data =
        static_cast<char*>(tensor.data) + first * tensor.stride(dim) * size_of(tensor.dtype);
  }
  tensor.shape[dim] = count;
  return tensor;
}

inline Tensor transposed(Tensor matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

}  // namespace hopkern
