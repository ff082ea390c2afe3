#include "core/layout.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/check.h"

namespace hopkern {
namespace {

// A view's lowest address, and how far past it the dimensions with steps below `period` bytes
// reach. The size is negative if there are no elements, or if another step is no multiple of the
// period.
struct Span {
  intptr_t begin;
  int64_t size;
};

Span span_of(const Tensor& tensor, int64_t period = std::numeric_limits<int64_t>::max()) {
  const int element = size_of(tensor.dtype);
  Span span{reinterpret_cast<intptr_t>(tensor.data), element};
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t steps = tensor.shape[dim] - 1;
    const int64_t step = tensor.strides[dim] * element;
    if (steps < 0) return {0, -1};
    if (step < 0) span.begin += steps * step;
    if (std::abs(step) < period) {
      span.size += steps * std::abs(step);
    } else if (steps > 0 && step % period != 0) {
      return {0, -1};
    }
  }
  return span;
}

// Whether, with addresses taken modulo one of a's steps, the two lie apart.
bool interleave(const Tensor& a, const Tensor& b) {
  for (int dim = 0; dim < a.rank; ++dim) {
    const int64_t period = std::abs(a.strides[dim]) * size_of(a.dtype);
    if (period == 0) continue;
    const Span first = span_of(a, period), second = span_of(b, period);
    if (first.size < 0 || second.size < 0) continue;
    const int64_t gap = ((second.begin - first.begin) % period + period) % period;
    if (first.size <= gap && gap + second.size <= period) return true;
  }
  return false;
}

}  // namespace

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

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.shape[dim] != b.shape[dim] || (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim])) {
      return false;
    }
  }
  return true;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const Span first = span_of(a), second = span_of(b);
  if (first.size < 0 || second.size < 0 || a.device != b.device) return false;
  if (first.begin + first.size <= second.begin || second.begin + second.size <= first.begin)
    return false;
  return !interleave(a, b) && !interleave(b, a);
}

}  // namespace hopkern
