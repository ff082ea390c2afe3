#include "ops/fp8_linear/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/fp8_linear/scales.h"

namespace hopkern::fp8 {
namespace {

constexpr int kMaxSplit = 4;
constexpr int kMaxWidth = 128;
constexpr int kPersistentGroups = 4;

// The costs are in nanoseconds. They are fitted to rank the plans of several hundred random shapes,
// so they are not the hardware's own rates.
constexpr double kQuantizeLaunch = 2500;  // half of it stands for the host's time

struct Choice {
  Plan plan;
  double time = std::numeric_limits<double>::infinity();
};

// How many times `count` things fill `places`.
double rounds(int64_t count, int64_t places) {
  return static_cast<double>(ceil_div(count, std::max<int64_t>(places, 1)));
}

double persistent_time(const Extents& extents, int multiprocessors) {
  const int64_t pairs = int64_t{ceil_div(extents.rows, kPersistentGroups * kGroupRows)} *
                        ceil_div(extents.channels, 2 * kMaxWidth);
  const double waves = rounds(pairs, multiprocessors / 2);
  const double load = 2.0 * static_cast<double>(pairs) / (waves * multiprocessors);
  const double step = 576 + 126 * load;  // a busy chip runs slower
  return 1610 + waves * (ceil_div(extents.depth, kBlock) * step + 2020);
}

double split_time(const Extents& extents, const Plan& plan, bool fused, int multiprocessors) {
  const int64_t blocks = count_blocks(extents, plan);
  // Clusters of four leave some SMs of a GPC out.
  const int usable = plan.split == 4 ? multiprocessors * 10 / 11 : multiprocessors;
  const int resident = resident_blocks(plan.groups, plan.width);
  const double turns = rounds(blocks, usable);  // blocks that an SM runs, together or not
  const double waves = std::ceil(turns / resident);
  const double steps = ceil_div(ceil_div(extents.depth, kBlock), plan.split);
  const bool is_short = fused && plan.tile_rows <= kShortRows;

  // One block of K, and then the whole loop, whose limits overlap only in part.
  const double quantize = !fused ? 0 : is_short ? 103 : 206;
  const double latency = 77 + plan.width * (plan.groups == 1 ? 1.02 : 1.93) +
                         (plan.groups == 1 && plan.width == kMaxWidth ? 58 : 0) + quantize;
  const double work = 0.34 * plan.groups * plan.width + quantize;
  const double bytes = (plan.tile_rows * (fused ? 2 : 1) + plan.tile_channels) * kBlock;
  const double on_chip =
      steps * std::hypot(std::max(waves * latency, turns * work),
                         turns * bytes / 196,                           // into one SM
                         static_cast<double>(blocks) * bytes / 20100);  // from L2
  const double from_dram = 1.0 * extents.channels * extents.depth / 5300;
  const double loop = std::hypot(on_chip, from_dram);

  const double sums = 16.0 * ceil_div(plan.tile_rows, is_short ? 8 : 16) * plan.width / plan.split;
  const double ends =
      waves * (plan.split > 1 ? 1660 : 1440) + turns * sums * (0.044 + 0.21 * (plan.split - 1));
  return loop + ends + (turns >= resident ? 140 : 0);
}

// One warp of each block writes the quantized copy of x, four segments of 256 values at a time.
double side_output_time(const Extents& extents, const Plan& plan, int multiprocessors) {
  const int64_t batches = ceil_div(int64_t{extents.rows} * ceil_div(extents.depth, 256), 4);
  const int64_t warps = std::min<int64_t>(count_blocks(extents, plan), 2 * multiprocessors);
  return 1440 + rounds(batches, warps) * 920;
}

// A few MB, so that L2 holds them beside the running kernel's weight. A block that has its SM to
// itself starts too late to gain.
int blocks_to_prefetch(const Extents& extents, const Plan& plan) {
  constexpr int64_t kMegabyte = 1 << 20;
  if (resident_blocks(plan.groups, plan.width) == 1) return 0;
  const bool small = int64_t{extents.channels} * extents.depth < 8 * kMegabyte;
  const int64_t bytes = (small ? 16 : 4) * kMegabyte;
  return static_cast<int>(
      std::min<int64_t>(bytes / (int64_t{kBlock} * extents.channels * plan.split), 32));
}

Choice best_tiles(const Extents& extents, int split, bool fused, int multiprocessors) {
  Choice best;
  const auto consider = [&](int groups, int most_rows) {
    const int rows = ceil_div(extents.rows, ceil_div(extents.rows, most_rows));
    for (int channels = 16; channels <= kMaxWidth; channels += 8) {
      if (extents.block_scales && kBlock % channels != 0) continue;
      const int width = std::max(round_up(channels, 32), groups * 32);
      const Plan plan{Kernel::kSplit, groups, width, rows, channels, split};
      const double time = split_time(extents, plan, fused, multiprocessors);
      if (time < best.time) best = {plan, time};
    }
  };
  consider(1, kGroupRows);
  if (extents.rows > kShortRows) consider(1, kShortRows);
  if (extents.rows > kGroupRows && !fused) consider(2, 2 * kGroupRows);
  best.plan.prefetch = blocks_to_prefetch(extents, best.plan);

  if (split == 1 && !fused && extents.depth > 0) {
    const Plan plan{Kernel::kPersistent, kPersistentGroups, kMaxWidth,
                    kPersistentGroups * kGroupRows, kMaxWidth};
    const double time = persistent_time(extents, multiprocessors);
    if (time < best.time) best = {plan, time};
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
    const Choice plain = best_tiles(extents, split, false, multiprocessors);
    const bool can_fuse = extents.depth > 0 && !extents.block_scales;
    const Choice fused = can_fuse ? best_tiles(extents, split, true, multiprocessors) : Choice{};
    const double separate = plain.time + kQuantizeLaunch;
    // The plain plan counts most: it also serves all 16-bit input that cannot be fused.
    const double time = 6 * plain.time + std::min(fused.time, separate);
    if (time >= least) continue;
    least = time;
    plans = {.plain = plain.plan};
    if (fused.time >= separate) continue;
    plans.fused = fused.plan;
    plans.fuses_side_output = side_output_time(extents, fused.plan, multiprocessors) < separate;
  }
  return plans;
}

}  // namespace hopkern::fp8
