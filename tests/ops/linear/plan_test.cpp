#include "ops/linear/sm90/plan.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>
#include <vector>

#include "ops/linear/sm90/costs.h"

namespace hopkern::gemm {
namespace {

constexpr Capacity kH100{132, 132, 120, 120};

std::vector<Problem> many_problems() {
  constexpr int kHuge = 2'000'000'000;
  std::vector<Problem> problems{{kHuge, 8, 16}, {1, kHuge, 16}, {17, kHuge, 1}, {1, 8, kHuge}};
  problems.push_back({.rows = 1, .channels = 8, .depth = kHuge, .fp8 = false});
  for (const int rows : {1, 8, 9, 33, 65, 129, 1000, 70000}) {
    for (const int channels : {16, 144, 4112}) {
      for (const int depth : {0, 1, 200, 400, 14336}) {
        for (const bool gated : {false, true}) {
          problems.push_back({rows, channels, depth, false, gated});
          problems.push_back({rows, channels, depth, true, gated});
          problems.push_back({rows, channels, depth, true, gated, false, true, 0, true});
          problems.push_back({rows, channels, depth, true, gated, false, false, gated ? 16 : 128});
        }
      }
    }
  }
  return problems;
}

bool split_fits(const Problem& problem, const Plan& plan) {
  const SplitLayout layout(problem, plan);
  const int split = plan.cluster.split;
  const int partial_sums = plan.groups * kGroupRows * plan.width / split * (split - 1) * 4;
  return plan.tile_rows <= plan.groups * kGroupRows && plan.tile_channels <= plan.width &&
         plan.width % ((problem.gated ? 16 : 8) * split) == 0 && layout.stages >= 4 &&
         partial_sums <= (layout.stages - 1) * layout.stage_bytes &&
         (split == 1 || split <= problem.blocks()) &&
         (!plan.fused || (plan.groups == 1 && plan.cluster.rows == 1 && problem.depth % 16 == 0));
}

bool persistent_fits(const Problem& problem, const Plan& plan) {
  const bool swapped = plan.kernel == Kernel::kSwapped;
  const Widths widths = swapped_widths(problem.has_fp8_tiles(), plan.warpgroups(), plan.passes());
  return swapped == problem.swappable && problem.depth > 0 && plan.cluster.split == 1 &&
         !plan.fused && SharedLayout(plan).stages >= 3 &&
         (!swapped || (plan.width >= widths.least && plan.width <= widths.most));
}

bool fits(const Problem& problem, const Plan& plan, const Capacity& capacity) {
  return plan.tile_rows > 0 && plan.tile_channels % (problem.gated ? 16 : 8) == 0 &&
         problem.block_channels % plan.tile_channels == 0 && sms_for(capacity, plan.cluster) > 0 &&
         (plan.prefetching.pause > 0 || plan.prefetching.blocks <= 32) &&
         (plan.kernel == Kernel::kSplit ? split_fits : persistent_fits)(problem, plan);
}

TEST(LinearPlan, EveryCandidateFitsItsKernel) {
  for (const Capacity& capacity : {kH100, Capacity{1, 0, 0, 0}, Capacity{14, 14, 0, 0}}) {
    for (const Problem& problem : many_problems()) {
      SCOPED_TRACE(testing::Message() << problem.rows << " x " << problem.depth << " x "
                                      << problem.channels << " on " << capacity[0]);
      for (const Plan& plan : candidates(problem, capacity)) {
        ASSERT_TRUE(fits(problem, plan, capacity));
      }
      const Plans plans = plans_for(problem, capacity);
      EXPECT_TRUE(fits(problem, plans.plain, capacity) && !plans.plain.fused);
      EXPECT_TRUE(fits(problem, plans.prepared, capacity) && !plans.prepared.fused);
      if (plans.fusing == Fusing::kNever) continue;
      EXPECT_TRUE(fits(problem, plans.fused, capacity) && plans.fused.fused);
      // What equal bits rest on: from FP8 and 16-bit input, and inside and outside a graph.
      EXPECT_TRUE(problem.fp8 ? plans.fused.cluster.split == plans.plain.cluster.split
                              : plans.fusing == Fusing::kAlways);
    }
  }
}

TEST(LinearPlan, FewRowsAreOneLaunchAndManyArePersistent) {
  for (const int rows : {1, 16, 64}) {
    EXPECT_NE(plans_for({rows, 1536, 1536}, kH100).fusing, Fusing::kNever);
  }
  EXPECT_EQ(plans_for({1, 7168, 1024, false}, kH100).fusing, Fusing::kAlways);
  for (const bool fp8 : {false, true}) {
    const Plans large = plans_for({8192, 4096, 4096, fp8}, kH100);
    EXPECT_EQ(large.plain.kernel, Kernel::kSwapped);
    EXPECT_EQ(large.fusing, Fusing::kNever);
  }
}

TEST(LinearPlan, RowsThatFitNoMultipleOf64AreSwapped) {
  const Problem problem{.rows = 520, .channels = 6400, .depth = 8192};
  const Plan plan = plans_for(problem, kH100).plain;
  EXPECT_EQ(plan.kernel, Kernel::kSwapped);
  EXPECT_LT(round_up(problem.rows, plan.tile_rows), round_up(problem.rows, kGroupRows));
}

TEST(LinearPlan, RowsThatBeginInsideASectorAreMulticast) {
  EXPECT_GT(plans_for({100, 12288, 8192 + 16}, kH100).plain.cluster.tiles(), 1);
}

TEST(LinearPlan, ALargeWeightGivesEachSmTwoBlocks) {
  const Problem problem{4, 10240, 8192};
  EXPECT_GT(count_blocks(problem, plans_for(problem, kH100).plain), kH100[0] * 3 / 2);
}

TEST(LinearPlan, AnActivationAfterAShortSumHidesInPingPong) {
  const Problem problem{16384, 4096, 768, false, false, true};
  EXPECT_TRUE(plans_for(problem, kH100).plain.ping_pong);
}

TEST(LinearPlan, AShortProductBetweenOtherKernelsLeavesSomeSmsIdle) {
  Problem problem{.rows = 1370, .channels = 768, .depth = 768, .fp8 = false};
  const int64_t alone = count_blocks(problem, plans_for(problem, kH100).plain);
  problem.chained = true;
  EXPECT_LT(count_blocks(problem, plans_for(problem, kH100).plain), alone);
}

TEST(LinearPlan, ASmallProductHasTheSamePlanBetweenOtherKernels) {
  Problem problem{.rows = 65, .channels = 1536, .depth = 384, .fp8 = false};
  const int64_t alone = count_blocks(problem, plans_for(problem, kH100).plain);
  problem.chained = true;
  EXPECT_EQ(count_blocks(problem, plans_for(problem, kH100).plain), alone);
}

TEST(LinearPlan, AnEarlierLaunchFetchesOnlyWeightsThatStayInL2) {
  EXPECT_EQ(plans_for({64, 3072, 2048}, kH100).quantizer.blocks, 2048 / kBlock);
  EXPECT_EQ(plans_for({64, 8192, 8192}, kH100).quantizer.blocks, 0);
}

TEST(LinearPlan, SplitsShareOutEveryBlockOfK) {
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

TEST(LinearPlan, TileOrderVisitsEachTileOnce) {
  for (const int rows : {1, 7, 8, 9, 25}) {
    const TileOrder order(rows, 5, 8);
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
