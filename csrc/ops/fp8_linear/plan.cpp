#include "ops/fp8_linear/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "ops/fp8_linear/scales.h"

namespace hopkern::fp8 {
namespace {

constexpr int kMaxSplit = 4;
constexpr int kMaxWidth = 128;
constexpr int kMaxSplitGroups = 3;
// Groups and widths.
constexpr std::array<std::pair<int, int>, 6> kPersistentTiles{
    {{2, 128}, {3, 128}, {4, 80}, {4, 96}, {4, 112}, {4, 128}}};
constexpr double kMegabyte = 1 << 20;

// The costs are in nanoseconds. They are fitted to rank the plans of 2,500 random shapes, so they
// are not the hardware's own rates.
constexpr double kTwoLaunchesFromPython = 9500;

struct Choice {
  Plan plan;
  double time = std::numeric_limits<double>::infinity();
};

// How many times `count` things fill `places`.
double rounds(int64_t count, int64_t places) {
  return static_cast<double>(ceil_div(count, std::max<int64_t>(places, 1)));
}

double weight_bytes(const Extents& extents) { return 1.0 * extents.channels * extents.depth; }

// One that L2 holds beside the previous launch's.
bool has_small_weight(const Extents& extents) { return weight_bytes(extents) < 8 * kMegabyte; }

// Limits that overlap only in part.
double together(double a, double b, double c = 0) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

double dram_time(const Extents& extents) { return weight_bytes(extents) / 4620; }

// Clusters of four leave some SMs of a GPC out.
int usable(int multiprocessors, int cluster) {
  return cluster == 4 ? multiprocessors * 10 / 11 : multiprocessors;
}

// The blocks that an SM runs, together or not.
double count_turns(const Extents& extents, const Plan& plan, int multiprocessors) {
  return rounds(count_blocks(extents, plan), usable(multiprocessors, plan.split));
}

// The products of one block of K. Tiles with two in flight keep the tensor cores the busiest.
double persistent_step(const Plan& plan) {
  const std::array rates{0.417, plan.width > kMaxWidth ? 0.82 : 0.683, 0.765, 0.949};
  return 105 + rates.at(plan.groups - 1) * plan.groups * plan.width;
}

double persistent_time(const Extents& extents, const Plan& plan, int multiprocessors) {
  const int cluster = plan.sharers;
  const int64_t jobs = int64_t{ceil_div(extents.rows, plan.tile_rows)} *
                       ceil_div(extents.channels, int64_t{cluster} * plan.tile_channels);
  const double waves = rounds(jobs, usable(multiprocessors, cluster) / cluster);
  // The grid would count on more clusters than fit at once.
  if (cluster > 1 && (waves > 1 || multiprocessors < cluster))
    return std::numeric_limits<double>::infinity();
  // A busy chip runs slower.
  const double load = cluster * static_cast<double>(jobs) / (waves * multiprocessors);
  const double into_sm = (cluster > 1 ? 0.782 : 0.997) * (plan.tile_rows + plan.tile_channels);
  const double step = together(persistent_step(plan) * (1 + 0.212 * load), into_sm);
  const double tile = ceil_div(extents.depth, kBlock) * step + 3.03 * plan.groups * plan.width;
  return 2250 + (cluster > 1 ? 692 : 0) + together(waves * tile, dram_time(extents));
}

double split_step(const Plan& plan) {
  if (plan.groups == 1) return 77.4 + 1.14 * plan.width + (plan.width == kMaxWidth ? 63.7 : 0);
  return plan.groups == 2 ? 198 + 0.554 * plan.width : 70.2 + 2.45 * plan.width;
}

double split_time(const Extents& extents, const Plan& plan, bool fused, int multiprocessors) {
  const auto blocks = static_cast<double>(count_blocks(extents, plan));
  const int resident = resident_blocks(plan.groups, plan.width);
  const double turns = count_turns(extents, plan, multiprocessors);
  const double waves = std::ceil(turns / resident);
  const double steps = ceil_div(ceil_div(extents.depth, kBlock), plan.split);
  const bool is_short = fused && plan.tile_rows <= kShortRows;

  const double quantize = !fused ? 0 : is_short ? 141 : 204;
  const double work = 0.362 * plan.groups * plan.width + quantize;
  const double on_sm = std::max(waves * (split_step(plan) + quantize), turns * work) *
                       (1 + 0.137 * blocks / turns / multiprocessors);
  const double bytes = (plan.tile_rows * (fused ? 2 : 1) + plan.tile_channels) * kBlock;
  // L2 serves neighbouring blocks faster when they read the same weights.
  const bool in_pairs = plan.split == 1 && ceil_div(extents.rows, plan.tile_rows) % 2 == 0;
  const double step = together(on_sm, turns * bytes / 154,  // into one SM
                               blocks * bytes / (in_pairs ? 14400 : 12800));

  const double sums = 16.0 * ceil_div(plan.tile_rows, is_short ? 8 : 16) * plan.width / plan.split;
  const double ends = (plan.split > 1 ? 1290 : 1110) + (fused ? 315 : 0) + (waves - 1) * 1040 +
                      turns * sums * (0.106 + 0.303 * (plan.split - 1));
  return together(steps * step, dram_time(extents)) + ends + (turns >= resident ? 101 : 0);
}

double quantize_time(const Extents& extents) { return 850 + 0.0008 * extents.rows * extents.depth; }

// A few MB, so that L2 holds them beside the running kernel's weight. A block that has its SM to
// itself starts too late to gain.
int blocks_to_prefetch(const Extents& extents, const Plan& plan) {
  if (resident_blocks(plan.groups, plan.width) == 1) return 0;
  const double bytes = (has_small_weight(extents) ? 16 : 4) * kMegabyte;
  return static_cast<int>(std::min(bytes / kBlock / extents.channels / plan.split, 32.0));
}

// The narrowest kernel for a tile. Four blocks can share only a multiple of 32 columns.
int width_for(int groups, int channels, int split) {
  const int step = groups == kMaxSplitGroups && split < kMaxSplit ? 16 : 32;
  return std::max(round_up(channels, step), groups == 1 ? 32 : 64);
}

Choice best_tiles(const Extents& extents, int split, bool fused, int multiprocessors) {
  Choice best;
  const auto consider = [&](int groups, int most_rows) {
    const int rows = ceil_div(extents.rows, ceil_div(extents.rows, most_rows));
    if (rows <= (groups - 1) * kGroupRows) return;
    std::pair<int, double> last;
    for (int channels = 16; channels <= kMaxWidth; channels += 8) {
      if (extents.block_scales && kBlock % channels != 0) continue;
      const int width = width_for(groups, channels, split);
      const Plan plan{Kernel::kSplit, groups, width, rows, channels, split};
      // With the same kernel and as many turns, a wider tile would only leave SMs idle.
      const std::pair kind(width, count_turns(extents, plan, multiprocessors));
      if (std::exchange(last, kind) == kind) continue;
      const double time = split_time(extents, plan, fused, multiprocessors);
      if (time < best.time) best = {plan, time};
    }
  };
  if (extents.rows > kShortRows && extents.rows <= 4 * kShortRows) consider(1, kShortRows);
  for (int groups = 1; groups <= (fused ? 1 : kMaxSplitGroups); ++groups) {
    consider(groups, groups * kGroupRows);
  }
  best.plan.prefetch = blocks_to_prefetch(extents, best.plan);
  // A small weight that several tiles read should stay until the last has it.
  best.plan.streams = best.plan.tile_rows >= extents.rows || !has_small_weight(extents);

  if (split > 1 || fused || extents.depth == 0) return best;
  const auto consider_persistent = [&](const Plan& plan) {
    const double time = persistent_time(extents, plan, multiprocessors);
    if (time < best.time) best = {plan, time};
  };
  if (!extents.swappable) {
    for (const auto& [groups, width] : kPersistentTiles) {
      if (extents.block_scales && width != kBlock) continue;
      consider_persistent({Kernel::kPersistent, groups, width, groups * kGroupRows, width});
    }
    return best;
  }
  for (const int groups : {1, 2, 3, 4}) {
    for (int width = kLeastSwappedWidth; width <= most_swapped_width(groups); width += 8) {
      Plan plan{Kernel::kSwapped, groups, width, width, groups * kGroupRows};
      consider_persistent(plan);
      // Only where x is most of a tile's operands does sharing it repay waiting for the cluster.
      plan.sharers = 4;
      if (groups == 1) consider_persistent(plan);
    }
  }
  return best;
}

Fusing fusing_for(double fused_time, double separate_time) {
  if (fused_time < separate_time) return Fusing::kAlways;
  return fused_time < kTwoLaunchesFromPython ? Fusing::kOutsideGraphs : Fusing::kNever;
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
    const double separate = plain.time + quantize_time(extents);
    // The plain plan counts most: it also serves all 16-bit input that cannot be fused.
    const double time = 6 * plain.time + std::min(fused.time, separate);
    if (time >= least) continue;
    least = time;
    plans = {.plain = plain.plan, .quantized = plain.plan};
    if (!can_fuse) continue;
    plans.fused = fused.plan;
    plans.fusing = fusing_for(fused.time, separate);
  }
  // Beside the quantizer's blocks, some SMs would take two of the product's and others none.
  plans.quantized.exclusive = count_turns(extents, plans.plain, multiprocessors) == 1;
  return plans;
}

}  // namespace hopkern::fp8
