#include "core/layout.h"

#include <algorithm>

#include "core/check.h"

namespace hopkern {

Tensor Tensor::contiguous(void* data, DType dtype, Device device,
                          std::initializer_list<int64_t> shape) {
  HOPKERN_REQUIRE(shape.size() <= kMaxRank, "a tensor must have at most ", kMaxRank,
                  " dimensions, got ", shape.size());
  Tensor tensor{.dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  return packed_like(tensor, data, tensor.rank > 0 ? tensor.size(-1) : 1);
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
  return count;
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && strides[dim] != expected) return numel() == 0;
    expected *= shape[dim];
  }
  return true;
}

Tensor packed_like(const Tensor& like, void* data, int64_t row_stride) {
  Tensor tensor = like;
  tensor.data = data;
  int64_t stride = 1;
  for (int dim = like.rank - 1; dim >= 0; --dim) {
    tensor.strides[dim] = stride;
    stride *= dim == like.rank - 1 ? row_stride : like.shape[dim];
  }
  return tensor;
}

bool has_aligned_rows(const Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) return false;
  if (tensor.rank > 0 && tensor.size(-1) > 1 && tensor.stride(-1) != 1) return false;
  for (int dim = 0; dim < tensor.rank - 1; ++dim) {
    const int64_t bytes = tensor.strides[dim] * size_of(tensor.dtype);
    if (tensor.shape[dim] > 1 && (bytes <= 0 || bytes % 16 != 0)) return false;
  }
  return true;
}

bool is_matrix(const Tensor& tensor) {
  int64_t rows = 1;
  int64_t row_stride = 0;
  for (int dim = tensor.rank - 2; dim >= 0; rows *= tensor.shape[dim--]) {
    if (tensor.shape[dim] == 1) continue;
    if (rows == 1) row_stride = tensor.strides[dim];
    if (tensor.strides[dim] != rows * row_stride) return tensor.numel() == 0;
  }
  return true;
}

Tensor as_matrix(const Tensor& tensor) {
  if (tensor.rank == 2 && tensor.shape[0] != 1) return tensor;
  const int64_t columns = tensor.rank > 0 ? tensor.size(-1) : 1;
  int64_t rows = 1;
  int64_t row_stride = columns;
  for (int dim = tensor.rank - 2; dim >= 0; rows *= tensor.shape[dim--]) {
    if (rows == 1 && tensor.shape[dim] != 1) row_stride = tensor.strides[dim];
  }
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .device = tensor.device,
          .rank = 2,
          .shape = {rows, columns},
          .strides = {row_stride, tensor.rank > 0 ? tensor.stride(-1) : 1}};
}

Tensor unsqueeze(const Tensor& tensor, int dim) {
  Tensor view = tensor;
  for (int i = view.rank++; i > dim; --i) {
    view.shape[i] = view.shape[i - 1];
    view.strides[i] = view.strides[i - 1];
  }
  view.shape[dim] = 1;
  view.strides[dim] = dim < tensor.rank ? tensor.shape[dim] * tensor.strides[dim] : 1;
  return view;
}

bool is_broadcast(const Tensor& tensor) {
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] == 0) return tensor.numel() > 0;
  }
  return false;
}

}  // namespace hopkern
