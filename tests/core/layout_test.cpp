#include "core/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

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

Tensor floats(float* data, std::initializer_list<int64_t> shape,
              std::initializer_list<int64_t> strides) {
  Tensor tensor = Tensor::contiguous(data, DType::kFloat32, {}, shape);
  std::copy(strides.begin(), strides.end(), tensor.strides.begin());
  return tensor;
}

TEST(Overlap, ColumnsOfOneMatrixDoNotOverlap) {
  float memory[4][12];
  const Tensor left = floats(&memory[0][0], {4, 2, 2}, {12, 2, 1});
  EXPECT_FALSE(may_overlap(left, floats(&memory[0][4], {4, 8}, {12, 1})));
  EXPECT_TRUE(may_overlap(left, floats(&memory[0][3], {4, 8}, {12, 1})));
  EXPECT_TRUE(may_overlap(left, floats(&memory[0][4], {3, 9}, {12, 1})));
  EXPECT_FALSE(may_overlap(left, floats(&memory[0][0], {0, 8}, {12, 1})));
}

TEST(Overlap, NoSharedElementIsMissed) {
  std::mt19937 random(0);
  const auto draw = [&](int low, int high) {
    return int64_t{std::uniform_int_distribution(low, high)(random)};
  };
  float memory[200];
  for (int trial = 0; trial < 20000; ++trial) {
    std::array<Tensor, 2> views;
    std::array<int, 200> owners{};
    for (int i = 0; i < 2; ++i) {
      const int64_t first = draw(90, 110), down = draw(-12, 12), across = draw(-3, 3);
      views[i] = floats(memory + first, {draw(1, 4), draw(1, 4)}, {down, across});
      for (int64_t at = 0; at < views[i].numel(); ++at) {
        owners[first + at / views[i].size(1) * down + at % views[i].size(1) * across] |= 1 << i;
      }
    }
    if (std::ranges::count(owners, 3) > 0) {
      ASSERT_TRUE(may_overlap(views[0], views[1])) << trial;
    }
  }
}

}  // namespace
}  // namespace hopkern
