#include "ops/fp8_linear/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "ops/fp8_linear/scales.h"

namespace hopkern::fp8 {
namespace {

constexpr int kMaxSplit = 4;
constexpr int kMaxWidth = 128;
constexpr double kQuantizeLaunch = 1400;  // ns

struct Choice {
  Plan plan;
  double time = std::numeric_limits<double>::infinity();
};

// In nanoseconds, less what every plan costs.
double estimate(const Extents& extents, const Plan& plan, int input_bytes, int multiprocessors) {
  const int64_t row_tiles = ceil_div(extents.rows, plan.tile_rows);
  const int64_t blocks = row_tiles * ceil_div(extents.channels, plan.tile_channels) * plan.split;
  const auto waves = static_cast<double>(ceil_div(blocks, multiprocessors));
  const int steps = ceil_div(ceil_div(extents.depth, kBlock), plan.split);
  const double load = (plan.tile_rows * input_bytes + plan.tile_channels) * kBlock / 75.0;
  const double multiply = plan.groups * plan.width * 1.3;
  if (plan.persistent) return 1000 + waves * (steps * multiply + plan.groups * 300);
  const double sent = 4.0 * plan.tile_rows * plan.tile_channels * (plan.split - 1) / plan.split;
  return waves * (steps * std::max(load, multiply + 80) + sent / 25 + 500);
}

Choice best_tiles(const Extents& extents, int split, int input_bytes, int multiprocessors) {
  Choice best;
  const auto consider = [&](const Plan& plan) {
    const double time = estimate(extents, plan, input_bytes, multiprocessors);
    if (time < best.time) best = {plan, time};
  };
  for (const int groups : {1, 2}) {
    const int tile_rows = ceil_div(extents.rows, ceil_div(extents.rows, groups * kGroupRows));
    for (int channels = 8; channels <= kMaxWidth; channels += 8) {
      if (extents.block_scales && kBlock % channels != 0) continue;
      const int width = std::max(round_up(channels, 32), groups * 32);
      consider({false, groups, width, tile_rows, channels, split});
    }
  }
  if (split == 1 && input_bytes == 1 && extents.depth > 0) {
    for (const int groups : {2, 4}) {
      consider({true, groups, kMaxWidth, groups * kGroupRows, kMaxWidth, 1});
    }
  }
  return best;
}

}  // namespace

Plans plans_for(const Extents& extents, int multiprocessors) {
  Plans plans;
  if (extents.rows == 0 || extents.channels == 0) return plans;
  double least = std::numeric_limits<double>::infinity();
  const int most_splits = std::clamp(ceil_div(extents.depth, kBlock), 1, kMaxSplit);
  for (int split = 1; split <= most_splits; split *= 2) {
    const Choice plain = best_tiles(extents, split, 1, multiprocessors);
    const Choice fused = best_tiles(extents, split, 2, multiprocessors);
    const double separate = plain.time + kQuantizeLaunch;
    const double time = plain.time + std::min(fused.time, separate);
    if (time >= least) continue;
    least = time;
    plans = {plain.plan, fused.time < separate ? std::optional(fused.plan) : std::nullopt};
  }
  return plans;
}

}  // namespace hopkern::fp8
