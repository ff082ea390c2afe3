// How the host describes a tensor to TMA, Hopper's copy engine.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "hopkern/tensor.h"

namespace hopkern::sm90 {

// What the L2 cache does with the lines that a bulk copy reads.
enum class Eviction : uint8_t { kNormal, kFirst, kLast };

// A TMA descriptor. It goes into a kernel's parameters.
struct alignas(64) TensorMap {
  std::array<std::byte, 128> opaque;
};

// Innermost dimension first. Elements outside `sizes` load as zero and are not stored.
struct TensorMapShape {
  static constexpr int kMaxRank = 5;

  const void* data = nullptr;
  int element_bytes = 2;
  int rank = 0;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};  // in elements. The first is 1 and is not read
  std::array<int, kMaxRank> box{};
  int swizzle_bytes = 128;  // 0, 32, 64 or 128

  bool operator==(const TensorMapShape&) const = default;
};

TensorMap encode(const TensorMapShape& shape);

// A map over a non-empty view with aligned rows. `box` is in the view's order, outermost first;
// the kernel's coordinates go the other way, innermost first.
inline TensorMap tensor_map(const Tensor& tensor, std::initializer_list<int> box,
                            int swizzle_bytes = 128) {
  TensorMapShape shape{.data = tensor.data,
                       .element_bytes = size_of(tensor.dtype),
                       .rank = tensor.rank,
                       .swizzle_bytes = swizzle_bytes};
  for (int dim = 0; dim < tensor.rank; ++dim) {
    shape.sizes[dim] = tensor.size(-1 - dim);
    shape.strides[dim] = tensor.stride(-1 - dim);
    shape.box[dim] = box.begin()[tensor.rank - 1 - dim];
  }
  return encode(shape);
}

// A map over [batch, tokens, heads, columns] of 16 bits, whose boxes of [rows, 64] can begin with
// zeros in place of any tokens. Two dimensions step through the tokens, and the first is negative
// for the zeros: the box at (column, -n, head, token, batch) has n of them, and then `token` on.
inline TensorMap clipping_map(const Tensor& tensor, int rows) {
  const int64_t tokens = tensor.size(1);
  return encode(
      {.data = tensor.data,
       .rank = 5,
       .sizes = {tensor.size(3), std::min<int64_t>(rows, tokens), tensor.size(2), tokens,
                 tensor.size(0)},
       .strides = {1, tensor.stride(1), tensor.stride(2), tensor.stride(1), tensor.stride(0)},
       .box = {64, rows, 1, 1, 1}});
}

}  // namespace hopkern::sm90
