#include "ops/dyt/gpu/plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

namespace hopkern::dynamic_tanh {
namespace {

// Partial sums are kept per column, so a long run is cut into rows of this many elements.
constexpr int kSegment = 32;

// Vectors that a thread of the backward pass should take. Fewer spend too long on the block's sums.
// More leave the last wave uneven, and let blocks drift apart in memory.
constexpr int kBestSteps = 8;
// Longer float32 sums lose accuracy.
constexpr int kMostSteps = 256;

// All dimensions but the channels', innermost first, merged where every operand allows it.
int merge_axes(const Operands& operands, int channel_dim, std::span<Axis> axes) {
  int count = 0;
  for (int dim = operands[kX].rank - 1; dim >= 0; --dim) {
    if (dim == channel_dim) continue;
    Axis axis{.size = operands[kX].shape[dim]};
    bool merges = count > 0;
    for (int i = 0; i < kOperands; ++i) {
      axis.strides[i] = operands[i].strides[dim];
      merges = merges && axis.strides[i] == axes[count - 1].size * axes[count - 1].strides[i];
    }
    if (merges) {
      axes[count - 1].size *= axis.size;
    } else {
      axes[count++] = axis;
    }
  }
  return count;
}

bool fits_vectors(const Layout& layout, const Operands& operands, int width) {
  // A vector lies within one run, or else runs follow each other without a gap.
  const bool within_runs = layout.run % width == 0;
  if (!within_runs && (layout.run != layout.span || layout.columns() % width != 0)) return false;
  for (int i = 0; i < kOperands; ++i) {
    const auto aligned = [&](const Axis& axis) { return axis.strides[i] % width == 0; };
    if (within_runs ? !aligned(layout.channels) : layout.channels.strides[i] != layout.run) {
      return false;
    }
    if (reinterpret_cast<uintptr_t>(operands[i].data) % kVectorBytes != 0) return false;
    if (!aligned(layout.rows) || !std::ranges::all_of(layout.slab_axes, aligned)) return false;
  }
  return true;
}

bool is_plain_matrix(const Layout& layout) {
  const auto fits = [](int64_t value) { return value >= 0 && value < int64_t{1} << 30; };
  return layout.run == 1 && layout.slabs == 1 && fits(layout.channels.size) &&
         fits(layout.rows.size) && std::ranges::all_of(layout.rows.strides, fits);
}

int ceil_log2(int64_t value) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(std::max<int64_t>(value, 1) - 1)));
}

// Tiles of 256 bytes suit DRAM best. Those of 128 waste fewer lanes on a ragged edge, and halve the
// partial sums, which counts when the input is one short wave, or would be a single tile wide.
Tiling tile_columns(const Layout& layout, int multiprocessors, int steps) {
  const int64_t vectors = layout.columns() / layout.width;
  const int64_t all = vectors * layout.rows.size * layout.slabs;
  const int64_t wave_threads = int64_t{multiprocessors} * kBackwardBlocksPerSm * kThreads;
  const bool suits_wide = round_up(vectors, 16) == round_up(vectors, 8) && vectors != 16;
  int bits = suits_wide && all > wave_threads * kBestSteps ? 4 : 3;
  if (layout.access == Access::kScalar) bits = 6;
  // Few rows make a block flat and wide, so that its threads still have their steps to take.
  const int64_t height = ceil_div(layout.rows.size, clamp<int64_t>(all / wave_threads, 1, steps));
  bits = std::min(std::max(bits, kThreadBits - ceil_log2(height)), ceil_log2(vectors));
  return {.lane_bits = bits, .tiles = ceil_div(vectors, 1 << bits)};
}

}  // namespace

int sort_dimensions(Operands& operands, int channel_dim) {
  const Tensor result = operands[kResult];
  const auto distance = [&](int dim) {
    return result.shape[dim] == 1 ? std::numeric_limits<int64_t>::max() : result.strides[dim];
  };
  std::array<int, Tensor::kMaxRank> order{};
  int rank = 0;
  for (int dim = 0; dim < result.rank; ++dim) {
    if (result.shape[dim] == 1 && dim != channel_dim) continue;
    int at = rank++;
    for (; at > 0 && distance(order[at - 1]) < distance(dim); --at) order[at] = order[at - 1];
    order[at] = dim;
  }
  for (Tensor& operand : operands) {
    const Tensor unsorted = operand;
    operand.rank = rank;
    for (int dim = 0; dim < rank; ++dim) {
      operand.shape[dim] = unsorted.shape[order[dim]];
      operand.strides[dim] = unsorted.strides[order[dim]];
    }
  }
  return static_cast<int>(std::ranges::find(order, channel_dim) - order.begin());
}

Layout plan_layout(const Operands& operands, int channel_dim) {
  const Tensor& x = operands[kX];
  Layout layout;
  std::array<Axis, Tensor::kMaxRank> storage;
  std::span<Axis> axes(storage.data(), merge_axes(operands, channel_dim, storage));
  if (channel_dim != x.rank - 1) {
    layout.run = axes.front().size;
    axes = axes.subspan(1);
  }
  layout.channels.size = x.shape[channel_dim];
  for (int i = 0; i < kOperands; ++i) {
    const bool single = layout.channels.size == 1;
    layout.channels.strides[i] = single ? layout.run : operands[i].strides[channel_dim];
  }

  auto longest = std::ranges::max_element(axes, {}, &Axis::size);
  if (longest != axes.end()) layout.rows = *longest;
  if (const int64_t segments = ceil_div(layout.run, kSegment); segments > layout.rows.size) {
    layout.rows = {segments, {kSegment, kSegment, kSegment}};
    layout.span = kSegment;
    longest = axes.end();
  } else {
    layout.span = static_cast<int>(layout.run);
  }
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    if (axis == longest) continue;
    layout.slab_axes[layout.slab_rank++] = *axis;
    layout.slabs *= axis->size;
  }

  const int width = kVectorBytes / size_of(x.dtype);
  if (fits_vectors(layout, operands, width)) {
    layout.access = is_plain_matrix(layout) ? Access::kMatrix : Access::kVector;
    layout.width = width;
  } else {
    layout.access = Access::kScalar;
  }
  return layout;
}

Tiling plan_forward(const Layout& layout, int multiprocessors) {
  const int steps = forward_rows(layout.access);
  Tiling tiling = tile_columns(layout, multiprocessors, steps);
  tiling.group_rows = tiling.height() * steps;
  tiling.groups = ceil_div(layout.rows.size, tiling.group_rows) * layout.slabs;
  tiling.first_wave =
      static_cast<int>(ceil_div(multiprocessors * kForwardBlocksPerSm, tiling.tiles));
  return tiling;
}

// As many whole waves of blocks as come closest to the best number of steps. Each group costs a row
// of partial sums, so there are fewer groups than SMs, unless accuracy or a single wave needs more.
Tiling plan_backward(const Layout& layout, int multiprocessors) {
  const int best_steps = kBestSteps * (layout.access == Access::kScalar ? kScalarRows : 1);
  Tiling tiling = tile_columns(layout, multiprocessors, best_steps);
  const int64_t wave = int64_t{multiprocessors} * kBackwardBlocksPerSm;
  tiling.first_wave = static_cast<int>(ceil_div(wave, tiling.tiles));
  const int64_t strips = tiling.tiles * layout.slabs;
  const int64_t steps = ceil_div(layout.rows.size, tiling.height());  // down one strip

  int64_t waves = (steps * strips + wave * best_steps / 2) / (wave * best_steps);
  waves = std::min(waves, (multiprocessors - 1) * tiling.tiles / wave);
  waves = std::max(waves, ceil_div(steps * strips, wave * kMostSteps));
  const int64_t splits = clamp<int64_t>(waves * wave / strips, 1, steps);
  tiling.group_rows = static_cast<int>(ceil_div(layout.rows.size, splits));
  tiling.groups = ceil_div(layout.rows.size, tiling.group_rows) * layout.slabs;
  return tiling;
}

int plan_sum_lane_bits(int64_t rows) {
  return std::max(0, kSumThreadBits - ceil_log2(ceil_div(rows, kSumRows)));
}

}  // namespace hopkern::dynamic_tanh
