#include "core/layout.h"

#include <gtest/gtest.h>

#include <array>

namespace hopkern {
namespace {

alignas(16) std::array<char, 32> memory;

Tensor halves(std::initializer_list<int64_t> shape) {
  return Tensor::contiguous(memory.data(), DType::kFloat16, {}, shape);
}

TEST(Layout, AlignedRowsNeedAnAlignedStartAndStrides) {
  EXPECT_TRUE(has_aligned_rows(halves({3, 8})));
  EXPECT_TRUE(has_aligned_rows(halves({1, 7})));
  EXPECT_FALSE(has_aligned_rows(halves({3, 7})));
  Tensor shifted = halves({3, 8});
  shifted.data = memory.data() + 2;
  EXPECT_FALSE(has_aligned_rows(shifted));
  Tensor broadcast = halves({3, 8});
  broadcast.strides[0] = 0;
  EXPECT_FALSE(has_aligned_rows(broadcast));
  EXPECT_TRUE(is_broadcast(broadcast));
}

TEST(Layout, LeadingDimensionsMergeOnlyIfEvenlySpaced) {
  Tensor columns = halves({2, 1, 3, 16});
  columns.shape[3] = 8;
  EXPECT_TRUE(is_matrix(columns));
  const Tensor matrix = as_matrix(columns);
  EXPECT_EQ(matrix.shape, (decltype(matrix.shape){6, 8}));
  EXPECT_EQ(matrix.strides, (decltype(matrix.strides){16, 1}));
  columns.shape[2] = 2;
  EXPECT_FALSE(is_matrix(columns));
}

}  // namespace
}  // namespace hopkern
