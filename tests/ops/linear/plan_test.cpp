#include "ops/linear/sm90/plan.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>
#include <vector>

#include "ops/linear/scales.h"

namespace hopkern::gemm {
namespace {

constexpr int kMultiprocessors = 132;

std::vector<Extents> many_shapes() {
  constexpr int kHuge = 2'000'000'000;
  std::vector<Extents> shapes{{kHuge, 8, 16}, {1, kHuge, 16}, {17, kHuge, 1}, {1, 8, kHuge}};
  for (const int rows : {1, 8, 9, 16, 17, 64, 65, 105, 129, 512, 1000, 70000}) {
    for (const int channels : {1, 15, 136, 1536, 4100, 14336}) {
      for (const int depth : {0, 1, 128, 200, 400, 2048, 14336}) {
        shapes.push_back({rows, channels, depth, false});
        shapes.push_back({rows, channels, depth, true});
        shapes.push_back({rows, channels, depth, false, true});
      }
    }
  }
  return shapes;
}

void expect_runnable(const Extents& extents, const Plan& plan) {
  EXPECT_GE(plan.tile_rows, 1);
  const bool swapped = plan.kernel == Kernel::kSwapped;
  const int height = plan.groups * kGroupRows;
  EXPECT_TRUE(plan.kernel == Kernel::kSplit || swapped == extents.swappable);
  EXPECT_LE(plan.groups, plan.kernel == Kernel::kPersistent ? 4 : 3);
  EXPECT_TRUE(!swapped || plan.width >= kLeastSwappedWidth);
  EXPECT_TRUE(!swapped || plan.width <= most_swapped_width(plan.groups));
  EXPECT_TRUE(plan.overlaps || plan.kernel != Kernel::kSplit);
  EXPECT_LE(plan.tile_rows, swapped ? plan.width : height);
  EXPECT_GE(plan.tile_channels, 8);
  EXPECT_LE(plan.tile_channels, swapped ? height : plan.width);
  EXPECT_EQ(plan.tile_channels % 8, 0);
  EXPECT_EQ(plan.width % (8 * plan.split), 0);
  EXPECT_TRUE(!extents.block_scales || kBlock % plan.tile_channels == 0);
  EXPECT_TRUE(plan.prefetching.pause > 0 || plan.prefetching.blocks <= 32);
  EXPECT_LE(1.0 * plan.prefetching.blocks * kBlock * plan.split * extents.channels, 50e6);
  EXPECT_TRUE(extents.depth > 0 || plan.kernel == Kernel::kSplit);
  EXPECT_TRUE(plan.split == 1 || plan.split == 2 || plan.split == 4);
  EXPECT_TRUE(plan.split == 1 || plan.split <= ceil_div(extents.depth, kBlock));
}

TEST(Fp8Plan, EveryPlanFitsItsKernel) {
  for (const int multiprocessors : {1, 4, 114, kMultiprocessors}) {
    for (const Extents& extents : many_shapes()) {
      SCOPED_TRACE(testing::Message() << extents.rows << " x " << extents.depth << " x "
                                      << extents.channels << " on " << multiprocessors);
      const Plans plans = plans_for(extents, multiprocessors);
      expect_runnable(extents, plans.plain);
      expect_runnable(extents, plans.quantized);
      if (plans.fusing == Fusing::kNever) continue;
      expect_runnable(extents, plans.fused);
      EXPECT_EQ(plans.fused.kernel, Kernel::kSplit);
      // What equal bits from FP8 and 16-bit input rest on.
      EXPECT_EQ(plans.fused.split, plans.plain.split);
      EXPECT_EQ(plans.fused.groups, 1);
    }
  }
}

TEST(Fp8Plan, FewRowsAreOneLaunchAndManyArePersistent) {
  for (const int rows : {1, 16, 64}) {
    EXPECT_NE(plans_for({rows, 1536, 1536}, kMultiprocessors).fusing, Fusing::kNever);
  }
  const Plans large = plans_for({8192, 4096, 4096}, kMultiprocessors);
  EXPECT_EQ(large.plain.kernel, Kernel::kPersistent);
  EXPECT_EQ(large.fusing, Fusing::kNever);
}

TEST(Fp8Plan, RowsThatFitNoMultipleOf64AreSwapped) {
  const Extents extents{.rows = 520, .channels = 6400, .depth = 8192, .swappable = true};
  const Plan plan = plans_for(extents, kMultiprocessors).plain;
  EXPECT_EQ(plan.kernel, Kernel::kSwapped);
  EXPECT_LT(round_up(extents.rows, plan.tile_rows), round_up(extents.rows, kGroupRows));
}

TEST(Fp8Plan, OnlyShortPersistentLaunchesStartEarly) {
  const Plans brief = plans_for({512, 2048, 2048, false, true}, kMultiprocessors);
  EXPECT_EQ(brief.plain.kernel, Kernel::kSwapped);
  EXPECT_TRUE(brief.plain.overlaps);
  const Plans lengthy = plans_for({640, 2048, 12288, false, true}, kMultiprocessors);
  EXPECT_FALSE(lengthy.plain.overlaps);
  EXPECT_FALSE(lengthy.quantized.overlaps);
}

TEST(Fp8Plan, TheQuantizerFetchesOnlyWeightsThatStayInL2) {
  EXPECT_EQ(plans_for({64, 3072, 2048}, kMultiprocessors).quantizer.blocks, 2048 / kBlock);
  EXPECT_EQ(plans_for({64, 8192, 8192}, kMultiprocessors).quantizer.blocks, 0);
}

TEST(Fp8Plan, EagerFusedBlocksTakeWholeSmsIfThereAreEnough) {
  std::set<bool> seen;
  for (int rows = 33; rows <= 128; ++rows) {
    const Extents extents{.rows = rows, .channels = 2048, .depth = 2048};
    const Plans plans = plans_for(extents, kMultiprocessors);
    if (plans.fusing != Fusing::kOutsideGraphs) continue;
    EXPECT_EQ(plans.fused.exclusive, count_blocks(extents, plans.fused) <= kMultiprocessors);
    seen.insert(plans.fused.exclusive);
  }
  EXPECT_EQ(std::ssize(seen), 2);
}

TEST(Fp8Plan, TheLastTileMovesBackInside) {
  const Extents extents{.rows = 430, .channels = 1004};
  EXPECT_EQ(first_row(extents, 2, 112), 224);
  EXPECT_EQ(first_row(extents, 3, 112), 318);
  EXPECT_EQ(first_row(extents, 0, 512), 0);
  EXPECT_EQ(first_channel(extents, 7, 128), 880);
  EXPECT_EQ(first_channel({.channels = 1004, .block_scales = true}, 7, 128), 896);
}

TEST(Fp8Plan, SplitsShareOutEveryBlockOfK) {
  for (const int split : {1, 2, 4}) {
    for (int blocks = split; blocks < 40; ++blocks) {
      const Divisor divisor(split);
      EXPECT_EQ(first_block(blocks, 0, divisor), 0);
      EXPECT_EQ(first_block(blocks, split, divisor), blocks);
      for (int rank = 0; rank < split; ++rank) {
        EXPECT_LT(first_block(blocks, rank, divisor), first_block(blocks, rank + 1, divisor));
      }
    }
  }
}

TEST(Fp8Plan, TileOrderVisitsEachTileOnce) {
  for (const int rows : {1, 7, 8, 9, 25}) {
    const TileOrder order{rows, 5, 8};
    std::set<std::pair<int, int>> seen;
    for (int index = 0; index < order.count(); ++index) {
      const auto [row, column] = order[index];
      EXPECT_TRUE(row >= 0 && row < rows && column >= 0 && column < 5);
      seen.emplace(row, column);
    }
    EXPECT_EQ(std::ssize(seen), rows * 5);
  }
}

}  // namespace
}  // namespace hopkern::gemm
