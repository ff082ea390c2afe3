#include "ops/dyt/gpu/plan.h"

#include <gtest/gtest.h>

#include <initializer_list>

namespace hopkern::dynamic_tanh {
namespace {

constexpr int kSms = 132;

Tensor dense(std::initializer_list<int64_t> shape) {
  return Tensor::contiguous(nullptr, DType::kBFloat16, {}, shape);
}

Layout layout_of(const Tensor& x, const Tensor& result, int channel_dim) {
  Operands operands{x, x, result};
  channel_dim = sort_dimensions(operands, channel_dim);
  return plan_layout(operands, channel_dim);
}

Layout layout_of(const Tensor& x, int channel_dim) { return layout_of(x, x, channel_dim); }

void expect_exact_cover(const Layout& layout, const Tiling& tiling) {
  EXPECT_EQ(layout.columns() % layout.width, 0);
  EXPECT_EQ(tiling.lanes() * tiling.height(), kThreads);
  EXPECT_EQ(tiling.tiles, ceil_div(layout.columns(), tiling.lanes() * layout.width));
  EXPECT_EQ(tiling.groups, ceil_div(layout.rows.size, tiling.group_rows) * layout.slabs);
  EXPECT_LT(tiling.tiles, int64_t{1} << 31);
  EXPECT_LT(tiling.groups, int64_t{1} << 31);
}

TEST(DytPlan, CoversEveryElementOnce) {
  for (const int64_t batch : {1, 3, 64, 70001}) {
    for (const int64_t channels : {1, 7, 96, 4096}) {
      for (const int64_t run : {1, 49, 1031, 3136, 1 << 20}) {
        const Tensor x = dense({batch, channels, run});
        if (x.numel() > int64_t{1} << 36) continue;
        const Layout layout = layout_of(x, 1);
        const int64_t rows = layout.run > layout.span ? 1 : layout.rows.size;
        EXPECT_EQ(layout.slabs * rows * layout.channels.size * layout.run, x.numel());
        expect_exact_cover(layout, plan_forward(layout, kSms));
        expect_exact_cover(layout, plan_backward(layout, kSms));
      }
    }
  }
}

TEST(DytPlan, TakesVectorsWhereverTheyFit) {
  EXPECT_EQ(layout_of(dense({4, 197, 768}), 2).access, Access::kMatrix);
  EXPECT_EQ(layout_of(dense({64, 768, 7, 7}), 1).access, Access::kVector);
  EXPECT_EQ(layout_of(dense({2, 3, 56, 56}), 1).access, Access::kVector);
  EXPECT_EQ(layout_of(dense({4, 197, 767}), 2).access, Access::kScalar);

  Tensor image = dense({2, 96, 5, 7});
  image.strides = {3360, 1, 672, 96};  // the channels-last memory format
  EXPECT_EQ(layout_of(image, 1).access, Access::kMatrix);

  Tensor patches = dense({4, 197, 768});
  patches.shape[1] = 196;
  const Layout sliced = layout_of(patches, dense({4, 196, 768}), 2);
  EXPECT_EQ(sliced.access, Access::kVector);
  EXPECT_EQ(sliced.rows.size, 196);
  EXPECT_EQ(sliced.slabs, 4);
}

TEST(DytPlan, LargeSizesLeave32BitIndices) {
  EXPECT_EQ(layout_of(dense({int64_t{1} << 31, 8}), 1).access, Access::kVector);
  EXPECT_EQ(layout_of(dense({2, int64_t{1} << 32}), 1).access, Access::kVector);
}

TEST(DytPlan, BackwardFillsTheDeviceWithFewerGroupsThanSms) {
  for (const int64_t rows : {4096, 50000, 500000}) {
    for (int64_t hidden = 384; hidden <= 16384; hidden += 128) {
      const Tiling tiling = plan_backward(layout_of(dense({rows, hidden}), 1), kSms);
      EXPECT_LT(tiling.groups, kSms) << rows << " x " << hidden;
      EXPECT_GT(tiling.blocks(), kSms * kBackwardBlocksPerSm * 0.85) << rows << " x " << hidden;
    }
  }
}

}  // namespace
}  // namespace hopkern::dynamic_tanh
