// Questions about a view's strides, and other views of the same memory.
#pragma once

#include "core/arithmetic.h"
#include "hopkern/tensor.h"

namespace hopkern {

// A kernel's view of [batch, token, head, column], with contiguous rows. Strides count Ts.
template <class T>
struct HeadRows {
  T* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] HOPKERN_HOST_DEVICE T* row(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// `like`'s shape, dtype and device, row-major at `data`. Rows begin every `row_stride` elements.
Tensor packed_like(const Tensor& like, void* data, int64_t row_stride);

// Whether the last dimension is contiguous and every row begins on a multiple of 16 bytes, with no
// negative or broadcast stride: what TMA and 16-byte accesses need.
bool has_aligned_rows(const Tensor& tensor);

// Whether one stride leads from each row to the next, through all the leading dimensions.
bool is_matrix(const Tensor& tensor);

// Such a view as [rows, last dimension].
Tensor as_matrix(const Tensor& tensor);

// The view with a dimension of size 1 inserted before `dim`.
Tensor unsqueeze(const Tensor& tensor, int dim);

// Whether two elements of the view certainly share an address, as after expand().
bool is_broadcast(const Tensor& tensor);

bool is_same_view(const Tensor& a, const Tensor& b);

// False if the two certainly share no byte: they lie apart, or interleave as columns of one matrix
// do.
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace hopkern
