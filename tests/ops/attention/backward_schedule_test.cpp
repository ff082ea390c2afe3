#include <gtest/gtest.h>

#include <map>
#include <random>

#include "ops/attention/sm90/backward/plan.h"

namespace hopkern::attn::backward {
namespace {

// A disagreement would leave a block waiting for an addend that never comes.
TEST(BackwardSchedule, TilesMeetExactlyWhereAQuerySeesAKey) {
  constexpr TileShape kShape{32, 16};
  std::mt19937 random(0);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto bound = [&] { return below(2) == 0 ? kUnbounded : below(40); };
  const auto has = [](Range range, int tile) { return range.begin <= tile && tile < range.end; };
  for (int trial = 0; trial < 300; ++trial) {
    const Geometry geometry{.left = bound(), .right = bound()};
    const Sequence sequence{.queries = 1 + below(200), .new_keys = 1 + below(100)};
    std::map<std::pair<int, int>, bool> meet;
    for (int query = 0; query < sequence.queries; ++query) {
      for (int key = 0; key < sequence.new_keys; ++key) {
        const int ahead = key - sequence.position() - query;
        meet[{(padding(sequence) + query) / kShape.rows, key / kShape.keys}] |=
            -geometry.left <= ahead && ahead <= geometry.right;
      }
    }
    for (const auto& [tiles, expected] : meet) {
      const auto [query_tile, key_tile] = tiles;
      ASSERT_EQ(has(query_tiles(geometry, sequence, key_tile, kShape), query_tile), expected);
      ASSERT_EQ(has(key_tiles(geometry, sequence, query_tile, kShape), key_tile), expected);
    }
  }
}

TEST(BackwardSchedule, EachUnitsJobsComeOnceAndInTheirOrder) {
  std::mt19937 random(0);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 300; ++trial) {
    const int units = 1 + below(40);
    const int tiles = 1 + below(9);
    const Order order{below(60), below(120), below(2) == 0};
    std::map<int, int> taken;
    for (int index = 0; index < units * tiles; ++index) {
      const Job job = job_at(index, units, tiles, order);
      ASSERT_LT(job.unit, units);
      const int earlier = taken[job.unit]++;
      ASSERT_LT(earlier, tiles);
      ASSERT_EQ(job.tile, job.is_reversed ? tiles - 1 - earlier : earlier);
    }
  }
}

TEST(BackwardPlan, SplitsOnlyWhereBlocksWouldIdle) {
  const auto plan = [](int batch, int group, int queries, int keys) {
    return choose_plan(
        {.geometry = {.batch = batch, .kv_heads = Divisor(2), .group = Divisor(group)},
         .typical = {.queries = queries, .new_keys = keys},
         .shape = {64, 128},
         .multiprocessors = 132,
         .lengths_are_known = true});
  };
  EXPECT_EQ(plan(66, 4, 4096, 4096).splits.count(), 1);
  EXPECT_EQ(plan(1, 8, 1024, 1024).splits.heads, 8);
  EXPECT_GE(plan(1, 1, 16384, 77).splits.rows, 16);
  const Plan uneven = plan(12, 1, 4429, 4429);  // 6.4 waves
  EXPECT_EQ(uneven.whole_heads, 22);
  EXPECT_GT(uneven.splits.rows, 1);
}

}  // namespace
}  // namespace hopkern::attn::backward
