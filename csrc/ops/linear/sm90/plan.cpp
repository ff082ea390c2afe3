#include "ops/linear/sm90/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "ops/linear/scales.h"

namespace hopkern::gemm {
namespace {

constexpr int kMaxSplit = 4;
constexpr int kMaxWidth = 128;
constexpr int kMaxSplitGroups = 3;
// Groups and widths.
constexpr std::array<std::pair<int, int>, 5> kPersistentTiles{
    {{2, 128}, {3, 128}, {4, 80}, {4, 96}, {4, 112}}};
constexpr double kMegabyte = 1 << 20;

// The costs are in nanoseconds. They are fitted to rank the plans of 3,400 random shapes, so they
// are not the hardware's own rates.
constexpr double kTwoLaunchesFromPython = 9500;
constexpr double kShortLaunch = 8000;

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

// Clusters of four leave some SMs of a GPC out.
int usable(int multiprocessors, int cluster) {
  return cluster == 4 ? multiprocessors * 10 / 11 : multiprocessors;
}

// The blocks that an SM runs, together or not.
double blocks_per_sm(const Extents& extents, const Plan& plan, int multiprocessors) {
  return rounds(count_blocks(extents, plan), usable(multiprocessors, plan.split));
}

// The products of one block of K. Tiles with two in flight keep the tensor cores the busiest.
double persistent_step(const Plan& plan) {
  const std::array rates{0.689, plan.width > kMaxWidth ? 1.15 : 1.05, 1.13, 1.42};
  return rates.at(plan.groups - 1) * plan.groups * plan.width;
}

double persistent_time(const Extents& extents, const Plan& plan, int multiprocessors) {
  const int64_t tiles = count_blocks(extents, plan);
  const double waves = rounds(tiles, multiprocessors);
  const double load = static_cast<double>(tiles) / (waves * multiprocessors);
  const double into_sm = 1.01 * plan.tile_rows + 0.941 * plan.tile_channels;
  // After the first wave, blocks that share an operand no longer ask for it at the same time.
  const double from_l2 = waves > 1 ? 0.885 * load * (plan.tile_rows + plan.tile_channels) : 0;
  const double step = together(persistent_step(plan), into_sm, from_l2);
  const double tile = ceil_div(extents.depth, kBlock) * step + 2.74 * plan.groups * plan.width;
  return 2490 + together(waves * tile, weight_bytes(extents) / 3340);
}

double split_step(const Plan& plan) {
  if (plan.groups == 1) return 61.1 + 2.09 * plan.width + (plan.width == kMaxWidth ? 60.9 : 0);
  return plan.groups == 2 ? 267 : 45.3 + 2.61 * plan.width;
}

double split_time(const Extents& extents, const Plan& plan, bool fused, int multiprocessors) {
  const auto blocks = static_cast<double>(count_blocks(extents, plan));
  const int resident = resident_blocks(plan.groups, plan.width);
  const double per_sm = blocks_per_sm(extents, plan, multiprocessors);
  const double waves = std::ceil(per_sm / resident);
  const double steps = ceil_div(ceil_div(extents.depth, kBlock), plan.split);
  const bool is_short = fused && plan.tile_rows <= kShortRows;

  const double quantize = !fused ? 0 : is_short ? 58.8 : 148;
  const double work = 0.72 * plan.groups * plan.width + quantize;
  const double on_sm = std::max(waves * (split_step(plan) + quantize), per_sm * work) *
                       (1 + 0.277 * blocks / per_sm / multiprocessors);
  const double bytes = (plan.tile_rows * (fused ? 2 : 1) + plan.tile_channels) * kBlock;
  // L2 serves neighbouring blocks faster when they read the same weights.
  const bool in_pairs = plan.split == 1 && ceil_div(extents.rows, plan.tile_rows) % 2 == 0;
  const double step = together(on_sm, per_sm * bytes / 122,  // into one SM
                               blocks * bytes / (in_pairs ? 16600 : 16200));

  const double sums = 16.0 * ceil_div(plan.tile_rows, is_short ? 8 : 16) * plan.width / plan.split;
  const double fixed = plan.split > 1 ? (fused ? 1240 : 768) : (fused ? 1030 : 344);
  const double ends =
      fixed + (waves - 1) * 1460 + per_sm * sums * (0.0965 + 0.312 * (plan.split - 1));
  const double dram = weight_bytes(extents) / (resident > 1 ? 4540 : 3640);
  return together(steps * step, dram) + ends + (per_sm >= resident ? 732 : 0);
}

double quantize_time(const Extents& extents) { return 800 + 0.0004 * extents.rows * extents.depth; }

// A block that has its SM to itself starts too late to gain.
Prefetching prefetching_for(const Extents& extents, const Plan& plan) {
  if (resident_blocks(plan.groups, plan.width) == 1) return {};
  const int blocks = ceil_div(ceil_div(extents.depth, kBlock), plan.split);
  if (weight_bytes(extents) <= 5 * kMegabyte && extents.rows <= 2 * kGroupRows) {
    return {std::min(blocks, 32)};
  }
  const double room = 24 * kMegabyte / kBlock / extents.channels / plan.split;
  const int pause = weight_bytes(extents) <= 10 * kMegabyte ? 400 : 600;
  return {static_cast<int>(std::min<double>(blocks, room)), pause};
}

// The quantizer starts a whole product earlier than the product that it serves.
Prefetching quantizer_prefetching(const Extents& extents, const Plan& plan) {
  const bool fetched_in_time =
      plan.prefetching.blocks > 0 && weight_bytes(extents) <= 3 * kMegabyte;
  if (fetched_in_time || !has_small_weight(extents)) return {};
  return {ceil_div(extents.depth, kBlock), 450};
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
      // With the same kernel and as many blocks per SM, a wider tile would only leave SMs idle.
      const std::pair kind(width, blocks_per_sm(extents, plan, multiprocessors));
      if (std::exchange(last, kind) == kind) continue;
      const double time = split_time(extents, plan, fused, multiprocessors);
      if (time < best.time) best = {plan, time};
    }
  };
  if (extents.rows > kShortRows && extents.rows <= 4 * kShortRows) consider(1, kShortRows);
  for (int groups = 1; groups <= (fused ? 1 : kMaxSplitGroups); ++groups) {
    consider(groups, groups * kGroupRows);
  }
  best.plan.prefetching = prefetching_for(extents, best.plan);
  // A small weight that several tiles read should stay until the last has it.
  best.plan.streams = best.plan.tile_rows >= extents.rows || !has_small_weight(extents);

  if (split > 1 || fused || extents.depth == 0) return best;
  const auto consider_persistent = [&](const Plan& plan) {
    const double time = persistent_time(extents, plan, multiprocessors);
    if (time >= best.time) return;
    best = {plan, time};
    // Blocks that start early go to whichever SM is free. Neighbours in the grid share an operand,
    // and get it faster on neighbouring SMs.
    best.plan.overlaps = time < kShortLaunch;
  };
  if (!extents.swappable) {
    for (const auto& [groups, width] : kPersistentTiles) {
      if (extents.block_scales && width != kBlock) continue;
      consider_persistent({Kernel::kPersistent, groups, width, groups * kGroupRows, width});
    }
    return best;
  }
  for (const int groups : {1, 2, 3}) {
    for (int width = kLeastSwappedWidth; width <= most_swapped_width(groups); width += 8) {
      consider_persistent({Kernel::kSwapped, groups, width, width, groups * kGroupRows});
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
  plans.quantized.exclusive = blocks_per_sm(extents, plans.plain, multiprocessors) == 1;
  plans.quantizer = quantizer_prefetching(extents, plans.quantized);
  if (plans.fusing == Fusing::kOutsideGraphs) {
    // An eager launch may come while only some SMs are free, and put two blocks on those.
    plans.fused.exclusive = count_blocks(extents, plans.fused) <= multiprocessors;
    plans.fused.prefetching = {};
  }
  return plans;
}

}  // namespace hopkern::gemm
