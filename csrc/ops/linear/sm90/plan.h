// Shapes to tiles, splits and clusters.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/arithmetic.h"
#include "ops/linear/scales.h"

namespace hopkern::gemm {

inline constexpr int kGroupRows = 64;  // of wgmma's first operand
// A pipeline stage holds this much of each row, and a "block" of K is that: 128 FP8 values, or 64.
inline constexpr int kBlockBytes = 128;

// A block that norms x itself holds it in registers: this many values, with rows padded to 2^n.
inline constexpr int kMostNormed = 4096;
inline constexpr int kMostNormedRows = 8;

// All that a plan depends on. SwiGLU's gate and value count as one weight of twice the channels, in
// which they alternate every 8.
struct Problem {
  int rows = 0;      // M
  int channels = 0;  // N
  int depth = 0;     // K
  bool fp8 = true;
  bool gated = false;
  bool activated = false;
  bool swappable = true;   // no operand has block scales, and FP8 sums are promoted once a block
  int block_channels = 0;  // with the weight's block scales, a tile's channels must divide this
  bool coarse = false;     // swapped FP8 tiles do not promote, so they are those of 16 bits
  bool chained = false;    // between launches of other kernels

  [[nodiscard]] bool has_fp8_tiles() const { return fp8 && !coarse; }
  [[nodiscard]] int64_t row_bytes() const { return int64_t{depth} * (fp8 ? 1 : 2); }
  [[nodiscard]] int blocks() const { return static_cast<int>(ceil_div(row_bytes(), kBlockBytes)); }

  friend bool operator==(const Problem&, const Problem&) = default;
};

// The SMs that clusters of 1, 2, 4 and 8 blocks can fill. A part of a GPU may have room for none.
using Capacity = std::array<int, 4>;

// A cluster's blocks along each dimension, a power of two. Those that differ in K add up their
// sums. Those that differ in rows share their loads of the weight, and those in channels their work
// on x.
struct Cluster {
  int split = 1;
  int rows = 1;
  int channels = 1;

  [[nodiscard]] HOPKERN_HOST_DEVICE int tiles() const { return rows * channels; }
  [[nodiscard]] HOPKERN_HOST_DEVICE int size() const { return split * tiles(); }
};

enum class Kernel : uint8_t { kSplit, kSwapped, kPromoting };

// What a launch fetches of the weight into L2, while the previous one runs.
struct Prefetching {
  int blocks = 0;  // of K, in each part of a split
  int pause = 0;   // cycles between an SM's fetches of 32 lines. With none, at most 32 blocks
};

struct Plan {
  Kernel kernel = Kernel::kSplit;
  int groups = 1;         // a tile has room for this many times 64 rows
  int width = 0;          // and for this many channels. Swapped, it is the other way round
  int tile_rows = 0;      // of which it uses these
  int tile_channels = 0;  // a multiple of 8
  Cluster cluster{};
  bool ping_pong = false;  // two warpgroups take whole tiles in turn, instead of sharing each
  bool fused = false;      // the kernel quantizes x for an FP8 weight, or norms it for another
  bool prepared = false;   // a launch of its own has just done that
  Prefetching prefetching{};
  int early_stages = 0;    // that a split block fills ahead of its wait, if the weight is settled
  bool streams = true;     // the weight is the first to leave L2
  bool exclusive = false;  // a block takes a whole SM, though half would do
  bool overlaps = true;    // persistent blocks may start before the previous launch has ended
  bool coarse = false;     // the swapped kernel of a coarse problem

  // A persistent tile's warpgroups, each of which takes its groups one pass after another.
  [[nodiscard]] int warpgroups() const { return ping_pong ? 1 : groups == 4 ? 2 : groups; }
  [[nodiscard]] int passes() const { return groups / warpgroups(); }
};

// Clusters along the rows, and along the channels.
inline int row_clusters(const Problem& problem, const Plan& plan) {
  return ceil_div(problem.rows, plan.tile_rows * plan.cluster.rows);
}

inline int channel_clusters(const Problem& problem, const Plan& plan) {
  return ceil_div(problem.channels, plan.tile_channels * plan.cluster.channels);
}

// Tiles times their parts of K.
inline int64_t count_blocks(const Problem& problem, const Plan& plan) {
  return int64_t{row_clusters(problem, plan)} * channel_clusters(problem, plan) *
         plan.cluster.size();
}

// The split kernel's blocks on an SM. With two, the next launch starts while this one works.
constexpr int resident_blocks(int groups, int width) {
  return groups == 1 || (groups == 2 && width <= 64) ? 2 : 1;
}

// The widths that a swapped kernel has, from `least` to `most`, which its registers limit.
struct Widths {
  int least;
  int most;
  int fine;  // up to here they are the multiples of 8, and then of 16

  [[nodiscard]] HOPKERN_HOST_DEVICE constexpr int after(int width) const {
    return width + (width < fine ? 8 : 16);
  }

  // The last of the lower half of those from `low` to `high`.
  [[nodiscard]] HOPKERN_HOST_DEVICE constexpr int middle(int low, int high) const {
    int width = low;
    while (after(width) < (low + high) / 2) width = after(width);
    return width;
  }
};

HOPKERN_HOST_DEVICE constexpr Widths swapped_widths(bool fp8, int warpgroups, int passes) {
  if (fp8) return {72, warpgroups == 1 ? 144 : warpgroups == 2 ? 208 : 128, 208};
  return warpgroups == 3 || passes == 2 ? Widths{80, 192, 144} : Widths{64, 256, 144};
}

// A persistent block's shared memory: a header, slots in which output waits for TMA, then stages.
struct SharedLayout {
  static constexpr int kMaxStages = 12;

  HOPKERN_HOST_DEVICE static constexpr int header_bytes(bool coarse) {
    return (coarse ? 5 : 3) * 1024;
  }

  explicit SharedLayout(const Plan& plan);

  int slot_bytes;  // for one group
  int first_stage;
  int stage_bytes;
  int stages;
};

// A split block's shared memory, without its tables and barriers. x has a place in each stage.
// Fused, it has one for each block of K instead, ahead of the stages.
struct SplitLayout {
  static constexpr int kMaxStages = 16;

  SplitLayout(const Problem& problem, const Plan& plan);

  static constexpr int pool_bytes(int groups, int width, bool exclusive) {
    // An exclusive block leaves room for the quantizer's, each of which takes a kilobyte or two.
    const int kilobytes = resident_blocks(groups, width) == 1 ? 227 : exclusive ? 211 : 113;
    return kilobytes * 1024 - header_bytes(groups, width);
  }

  static constexpr int header_bytes(int groups, int width) {
    return round_up(12 * width + 4 * groups * kGroupRows + 16 * kMaxStages + 64, 1024);
  }

  int x_pitch;  // from one block of K to the next
  int first_stage;
  int first_weight;
  int stage_bytes;
  int stages;
};

// When the product does x's quantizing or its norm itself. In a graph, a second launch costs the
// host nothing.
enum class Fusing : uint8_t { kNever, kOutsideGraphs, kAlways };

// In FP8 all have the same split, so all give the same bits. A fused norm sums in another order
// than a separate one, so it does not depend on the graph.
struct Plans {
  Plan plain;             // for x in the weight's dtype
  Plan prepared;          // after a launch that quantizes or norms x
  Prefetching quantizer;  // by that launch, in the product's stead, if it is given the scale
  Plan fused;
  Fusing fusing = Fusing::kNever;
};

// Every plan worth estimating.
std::vector<Plan> candidates(const Problem& problem, const Capacity& capacity);

Plans plans_for(const Problem& problem, const Capacity& capacity);

// The first of the blocks of K that part `rank` of a split sums.
HOPKERN_HOST_DEVICE int first_block(int blocks, int rank, const Divisor& split) {
  return split.quotient(blocks * rank);
}

// Tiles column by column within bands of rows, so that those in flight share their operands in L2.
struct TileOrder {
  struct Tile {
    int row;
    int column;
  };

  TileOrder(int rows, int columns, int band_rows)
      : rows(rows),
        columns(columns),
        band(lesser(band_rows, rows)),
        last_band(greater(rows % band.value, 1)),
        band_tiles(band.value * columns) {}

  [[nodiscard]] HOPKERN_HOST_DEVICE int count() const { return rows * columns; }

  HOPKERN_HOST_DEVICE Tile operator[](int index) const {
    const int top = band_tiles.quotient(index) * band.value;
    const Divisor& height = top + band.value <= rows ? band : last_band;
    const int in_band = index - top * columns;
    return {top + height.remainder(in_band), height.quotient(in_band)};
  }

  int rows;
  int columns;
  Divisor band;
  Divisor last_band;
  Divisor band_tiles;
};

}  // namespace hopkern::gemm
