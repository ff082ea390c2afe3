// One dimension of a caller's tensor. The kernels read and write any strides through these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "hopkern/tensor.h"

namespace hopkern::cpu {

struct Row {
  char* data = nullptr;
  int64_t size = 0;
  int64_t step = 0;  // in bytes
  DType dtype = DType::kFloat32;

  [[nodiscard]] Row slice(int64_t first, int64_t count) const {
    return {data + first * step, count, step, dtype};
  }

  [[nodiscard]] bool is_contiguous() const { return step == size_of(dtype); }

  template <class T>
  [[nodiscard]] T& at(int64_t index) const {
    return *reinterpret_cast<T*>(data + index * step);
  }

  // Asks for an element ahead of its use.
  void prefetch(int64_t index) const {
    __builtin_prefetch(data + index * step, 0, 2);
    asm volatile("");  // GCC deletes a loop that holds nothing but prefetches
  }

  // The same for all of a contiguous row.
  void prefetch() const {
    if (!is_contiguous()) return;
    const Row bytes{data, size * step, 1};
    for (int64_t byte = 0; byte < bytes.size; byte += 64) bytes.prefetch(byte);
  }
};

// The row along `dim` through the element at `index`, whose missing entries are 0.
[[gnu::always_inline]] inline Row row_along(const Tensor& tensor, int dim,
                                            std::initializer_list<int64_t> index = {}) {
  const int64_t bytes = size_of(tensor.dtype);
  int64_t offset = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < index.size(); ++i) offset += index.begin()[i] * tensor.strides[i];
  char* data = static_cast<char*>(tensor.data);
  if (tensor.rank == 0) return {data, 1, bytes, tensor.dtype};
  // An empty tensor may have no memory to point into.
  return {tensor.size(dim) == 0 ? data : data + offset * bytes, tensor.size(dim),
          tensor.stride(dim) * bytes, tensor.dtype};
}

// tensor[index..., :]
[[gnu::always_inline]] inline Row row_at(const Tensor& tensor,
                                         std::initializer_list<int64_t> index = {}) {
  return row_along(tensor, -1, index);
}

// Row `index` of the tensor seen as [rows, last dimension].
inline Row nth_row(const Tensor& tensor, int64_t index) {
  Row row = row_at(tensor);
  if (row.size == 0) return row;
  int64_t offset = 0;
  for (int dim = tensor.rank - 2; dim > 0; --dim) {
    offset += index % tensor.shape[dim] * tensor.strides[dim];
    index /= tensor.shape[dim];
  }
  if (tensor.rank > 1) row.data += (offset + index * tensor.strides[0]) * size_of(tensor.dtype);
  return row;
}

// The product of all dimensions but the last.
inline int64_t count_rows(const Tensor& tensor) {
  int64_t rows = 1;
  for (int dim = 0; dim < tensor.rank - 1; ++dim) rows *= tensor.shape[dim];
  return rows;
}

}  // namespace hopkern::cpu
