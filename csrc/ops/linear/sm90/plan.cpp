#include "ops/linear/sm90/plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "gpu/runtime.h"
#include "hopkern/invariance.h"
#include "ops/linear/sm90/costs.h"

namespace hopkern::gemm {
namespace {

constexpr int kMaxSplit = 4;
constexpr int kMaxSplitWidth = 128;
constexpr int kMaxSplitGroups = 3;
// Groups and widths.
constexpr std::array<std::pair<int, int>, 5> kPromotingTiles{
    {{2, 128}, {3, 128}, {4, 80}, {4, 96}, {4, 112}}};
// A cluster's blocks along the rows and along the channels.
constexpr std::array<std::pair<int, int>, 7> kSharings{
    {{1, 1}, {1, 2}, {2, 1}, {1, 4}, {2, 2}, {4, 1}, {1, 8}}};
constexpr int kShortRows = kGroupRows / 2;
constexpr double kMegabyte = 1 << 20;

constexpr double kTwoLaunchesFromPython = 11'000;  // nanoseconds of the host's

double weight_bytes(const Problem& problem) {
  return static_cast<double>(problem.channels) * static_cast<double>(problem.row_bytes());
}

// One that L2 holds beside the previous launch's.
bool has_small_weight(const Problem& problem) { return weight_bytes(problem) < 8 * kMegabyte; }

// One so much larger than L2's room for the next launch's that fetching far ahead only thrashes.
bool has_large_weight(const Problem& problem) { return weight_bytes(problem) > 40 * kMegabyte; }

bool fits_block_scales(const Problem& problem, int tile_channels) {
  return problem.block_channels % tile_channels == 0;
}

// A block that has its SM to itself starts too late to gain.
Prefetching prefetching_for(const Problem& problem, const Plan& plan) {
  if (resident_blocks(plan.groups, plan.width) == 1) return {};
  const int blocks = ceil_div(problem.blocks(), plan.cluster.split);
  if (weight_bytes(problem) <= 5 * kMegabyte && problem.rows <= 2 * kGroupRows) {
    return {std::min(blocks, 32)};
  }
  const double room = (has_large_weight(problem) ? 8 : 24) * kMegabyte / kBlockBytes /
                      problem.channels / plan.cluster.split;
  const int pause = weight_bytes(problem) <= 10 * kMegabyte ? 400 : 600;
  return {static_cast<int>(std::min<double>(blocks, room)), pause};
}

// Loads ahead hold up the running launch's, and this one's x queues behind them. So there are few
// where a block starts late, or has many rows of x and a neighbour of that launch on every SM. They
// fill every stage where those hold most of the weight, and where DRAM is all that counts.
int early_stages_for(const Problem& problem, const Plan& plan, const Capacity& capacity) {
  const int64_t blocks = count_blocks(problem, plan);
  const bool starts_late =
      resident_blocks(plan.groups, plan.width) == 1 || (plan.prepared && plan.exclusive);
  const bool has_neighbours = blocks > capacity[0] / 2 && blocks <= capacity[0];
  if (starts_late || (has_neighbours && problem.rows > kShortRows)) return 2;
  const bool is_between = weight_bytes(problem) > 5 * kMegabyte && !has_large_weight(problem);
  return is_between ? 5 : SplitLayout::kMaxStages;
}

// The quantizer starts a whole product earlier than the product that it serves.
Prefetching quantizer_prefetching(const Problem& problem) {
  if (weight_bytes(problem) >= 16 * kMegabyte) return {};
  return {problem.blocks(), 350};
}

bool has_sms_enough(const Problem& problem, const Plan& plan, const Capacity& capacity) {
  return count_blocks(problem, plan) <= sms_for(capacity, plan.cluster);
}

// Beside the preparing launch's blocks, some SMs would take two of the product's and others none.
Plan after_preparing(const Problem& problem, Plan plan, const Capacity& capacity) {
  plan.prepared = true;
  plan.exclusive = has_sms_enough(problem, plan, capacity);
  plan.early_stages = early_stages_for(problem, plan, capacity);
  return plan;
}

class Candidates {
 public:
  Candidates(const Problem& problem, const Capacity& capacity)
      : problem_(problem), capacity_(capacity) {
    for (int split = 1; split <= std::clamp(problem.blocks(), 1, kMaxSplit); split *= 2) {
      for (int groups = 1; groups <= kMaxSplitGroups; ++groups) {
        add_split(groups, groups * kGroupRows, split);
      }
      if (problem.rows > kShortRows && problem.rows <= 4 * kShortRows) {
        add_split(1, kShortRows, split);
      }
    }
    if (problem.depth == 0 || problem.rows <= kShortRows) return;
    problem.swappable ? add_swapped() : add_promoting();
  }

  std::vector<Plan> plans;

 private:
  // Persistent blocks that start early crowd onto the SMs that the previous launch left idle, and
  // neighbours lose their places side by side. A long launch loses more by that than it gains.
  [[nodiscard]] bool gains_by_overlap(const Plan& plan) const {
    constexpr int kLongLaunch = 12'000;  // rows that a block loads, at about a nanosecond each
    const int64_t crowded = plan.cluster.tiles() > 1 ? capacity_[0] * 4 / 5 : capacity_[0];
    return count_blocks(problem_, plan) > crowded ||
           int64_t{problem_.blocks()} * (plan.tile_rows + plan.tile_channels) < kLongLaunch;
  }

  // Once for each cluster that the tiles can fill. Few rows of x are not worth sharing.
  void add(Plan plan) {
    for (const auto& [rows, channels] : kSharings) {
      plan.cluster.rows = rows;
      plan.cluster.channels = channels;
      if (sms_for(capacity_, plan.cluster) == 0) continue;
      if (rows > ceil_div(problem_.rows, plan.tile_rows)) continue;
      if (channels > ceil_div(problem_.channels, plan.tile_channels)) continue;
      if (plan.cluster.tiles() > 1 && (problem_.rows <= 8 || problem_.depth == 0)) continue;
      if (plan.fused ? rows > 1 || (channels > 1 && !problem_.fp8) : channels == 8) continue;
      // Clusters of 8 that share their SMs land unevenly.
      if (plan.cluster.size() == 8 && count_blocks(problem_, plan) > capacity_[3]) continue;
      plan.overlaps = plan.kernel == Kernel::kSplit || gains_by_overlap(plan);
      plan.early_stages = early_stages_for(problem_, plan, capacity_);
      plans.push_back(plan);
      if (problem_.fp8 && !plan.fused) plans.push_back(after_preparing(problem_, plan, capacity_));
    }
  }

  void add_split(int groups, int most_rows, int split) {
    const int rows = ceil_div(problem_.rows, ceil_div(problem_.rows, most_rows));
    if (rows <= (groups - 1) * kGroupRows) return;
    // A block's share of the sums must hold whole pairs of SwiGLU's parts.
    const int step = problem_.gated ? 16 : 8;
    const int width_step = std::max(32, step * split);
    // In 16 bits the largest tile seldom beats a persistent one, so it is not built.
    const int most_width = groups == kMaxSplitGroups && !problem_.fp8 ? 96 : kMaxSplitWidth;
    for (int channels = 16; channels <= most_width; channels += step) {
      if (!fits_block_scales(problem_, channels)) continue;
      const int width = std::max(round_up(channels, width_step), groups == 1 ? 32 : 64);
      if (width > most_width) break;
      Plan plan{Kernel::kSplit, groups, width, rows, channels, {.split = split}};
      // After several waves, the widest tile of a kernel is the only one that can win.
      const bool is_widest = channels == width || problem_.block_channels > 0;
      if (!is_widest && count_blocks(problem_, plan) > 4 * int64_t{capacity_[0]}) continue;
      plan.prefetching = prefetching_for(problem_, plan);
      // A small weight that several tiles read should stay until the last has it.
      plan.streams = rows >= problem_.rows || !has_small_weight(problem_);
      add(plan);
      if (groups == 1) add_fused(plan);
    }
  }

  // A block holds all of its x, on a whole SM if half has no room.
  void add_fused(Plan plan) {
    if (problem_.depth == 0 || problem_.depth % 16 != 0) return;
    const bool fits_registers =
        problem_.rows <= kMostNormedRows &&
        problem_.depth <= kMostNormed / static_cast<int>(std::bit_ceil<unsigned>(problem_.rows));
    if (!problem_.fp8 && !fits_registers) return;
    const int64_t x_bytes = plan.tile_rows * problem_.row_bytes() / plan.cluster.split;
    if (x_bytes > gpu::kMaxSharedBytes) return;
    plan.fused = true;
    for (const bool exclusive : {false, true}) {
      plan.exclusive = exclusive;
      const SplitLayout layout(problem_, plan);
      const int inbox = kGroupRows * plan.width / plan.cluster.split * (plan.cluster.split - 1) * 4;
      if (layout.stages >= 4 && (layout.stages - 1) * layout.stage_bytes >= inbox) return add(plan);
    }
  }

  void add_swapped(int groups, bool ping_pong) {
    Plan plan{.kernel = Kernel::kSwapped,
              .groups = groups,
              .tile_channels = groups * kGroupRows,
              .ping_pong = ping_pong,
              .coarse = problem_.coarse};
    const Widths widths =
        swapped_widths(problem_.has_fp8_tiles(), plan.warpgroups(), plan.passes());
    int tiles = 0;
    for (int width = widths.least; width <= widths.most; width = widths.after(width)) {
      // A wider tile that needs as many of itself only adds work.
      const int count = ceil_div(problem_.rows, width);
      if (std::exchange(tiles, count) == count) continue;
      plan.width = plan.tile_rows = width;
      add(plan);
    }
  }

  void add_swapped() {
    for (const int groups : {1, 2, 3})
      add_swapped(groups, groups == 1 && !problem_.has_fp8_tiles());
    if (problem_.has_fp8_tiles()) return;
    add_swapped(2, true);
    add_swapped(4, false);
  }

  void add_promoting() {
    for (const auto& [groups, width] : kPromotingTiles) {
      if (!fits_block_scales(problem_, width)) continue;
      add({.kernel = Kernel::kPromoting,
           .groups = groups,
           .width = width,
           .tile_rows = groups * kGroupRows,
           .tile_channels = width,
           .streams = false});
    }
  }

  const Problem& problem_;
  const Capacity& capacity_;
};

struct Choice {
  Plan plan;
  double time = std::numeric_limits<double>::infinity();
};

using Choices = std::array<Choice, 3>;  // the best for a split of 1, 2 and 4

Plans plans_in_16_bits(const Problem& problem, const Capacity& capacity, const Choices& plains,
                       const Choices& fused) {
  const Choice plain = std::ranges::min(plains, {}, &Choice::time);
  const Choice normed = std::ranges::min(fused, {}, &Choice::time);
  // Twice, since a second launch costs the host as much again.
  const bool fuses = normed.time < plain.time + 2 * preparing_time(problem);
  return {.plain = plain.plan,
          .prepared = after_preparing(problem, plain.plan, capacity),
          .fused = normed.plan,
          .fusing = fuses ? Fusing::kAlways : Fusing::kNever};
}

// All must have one split, which is the best for FP8 and 16-bit input together.
Plans plans_in_fp8(const Choices& plains, const Choices& prepared, const Choices& fused) {
  const int best = std::ranges::min({0, 1, 2}, {}, [&](int i) {
    return plains.at(i).time + std::min(fused.at(i).time, prepared.at(i).time);
  });
  const double time = fused.at(best).time;
  return {.plain = plains.at(best).plan,
          .prepared = prepared.at(best).plan,
          .fused = fused.at(best).plan,
          .fusing = time < prepared.at(best).time   ? Fusing::kAlways
                    : time < kTwoLaunchesFromPython ? Fusing::kOutsideGraphs
                                                    : Fusing::kNever};
}

}  // namespace

SharedLayout::SharedLayout(const Plan& plan)
    : slot_bytes(round_up(plan.width, 16) * kGroupRows * 2),
      first_stage(header_bytes(plan.coarse) +
                  (plan.ping_pong ? plan.passes() : plan.warpgroups()) * slot_bytes),
      stage_bytes((plan.tile_rows + plan.tile_channels) * kBlockBytes),
      stages(std::min((gpu::kMaxSharedBytes - first_stage) / stage_bytes, kMaxStages)) {}

SplitLayout::SplitLayout(const Problem& problem, const Plan& plan)
    : x_pitch(round_up(plan.tile_rows, 8) * kBlockBytes),
      first_stage(plan.fused ? ceil_div(problem.blocks(), plan.cluster.split) * x_pitch : 0),
      first_weight(plan.fused ? first_stage : x_pitch),
      stage_bytes(plan.tile_channels * kBlockBytes + (plan.fused ? 0 : x_pitch)) {
  if (!plan.fused) x_pitch = stage_bytes;
  // wgmma reads its whole width and whole groups, whatever the tile uses of them.
  const int reach = std::max(first_weight + plan.width * kBlockBytes,
                             plan.fused ? 0 : plan.groups * kGroupRows * kBlockBytes);
  const int room = pool_bytes(plan.groups, plan.width, plan.exclusive) - reach;
  stages = std::min(room / stage_bytes + 1, kMaxStages);
}

std::vector<Plan> candidates(const Problem& problem, const Capacity& capacity) {
  return Candidates(problem, capacity).plans;
}

Plans plans_for(const Problem& problem, const Capacity& capacity) {
  Plans plans;
  if (problem.rows == 0 || problem.channels == 0) return plans;
  const bool is_invariant = is_batch_invariant();
  Choices plains;
  Choices prepared;
  Choices fused;
  for (const Plan& plan : candidates(problem, capacity)) {
    // The rows choose the split, and whether a norm is fused, and both change the order of sums.
    if (is_invariant && (plan.cluster.split > 1 || (plan.fused && !problem.fp8))) continue;
    Choice& choice = (plan.fused      ? fused
                      : plan.prepared ? prepared
                                      : plains)
                         .at(plan.cluster.split / 2);
    const double time = estimate(problem, plan, capacity);
    if (time < choice.time) choice = {plan, time};
  }
  plans = problem.fp8 ? plans_in_fp8(plains, prepared, fused)
                      : plans_in_16_bits(problem, capacity, plains, fused);
  plans.quantizer = quantizer_prefetching(problem);
  if (plans.fusing == Fusing::kOutsideGraphs) {
    // An eager launch may come while only some SMs are free, and put two blocks on those.
    plans.fused.exclusive = plans.fused.exclusive || has_sms_enough(problem, plans.fused, capacity);
    plans.fused.prefetching = {};
  }
  return plans;
}

}  // namespace hopkern::gemm
