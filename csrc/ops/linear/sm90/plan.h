// Shapes to tiles and splits.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace hopkern::gemm {

inline constexpr int kGroupRows = 64;  // rows of x in one wgmma

// Quantizing costs the same for each row that a thread holds, used or not. So a tile of 16-bit
// input with at most this many rows gives each thread one row instead of two.
inline constexpr int kShortRows = kGroupRows / 2;
// The segments of 256 values that each warp takes at a time, for the quantized copy of x.
inline constexpr int kSideOutputBatch = 2;

struct Extents {
  int rows = 0;               // M
  int channels = 0;           // N
  int depth = 0;              // K
  bool block_scales = false;  // the weight's: a tile must then lie inside one block of channels
  bool swappable = false;     // the output is bf16, and neither operand has block scales

  friend bool operator==(const Extents&, const Extents&) = default;
};

enum class Kernel : uint8_t { kSplit, kPersistent, kSwapped };

// The swapped kernel has every multiple of 8 between these widths.
inline constexpr int kLeastSwappedWidth = 72;
constexpr int most_swapped_width(int groups) { return groups == 1 ? 144 : groups == 2 ? 208 : 128; }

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
  int split = 1;          // blocks of a cluster that share a tile's K
  Prefetching prefetching{};
  bool streams = true;     // the weight is the first to leave L2
  bool exclusive = false;  // a block takes a whole SM, though half would do
  bool overlaps = true;    // persistent blocks may start before the previous launch has ended
};

inline int64_t count_blocks(const Extents& extents, const Plan& plan) {
  return int64_t{ceil_div(extents.rows, plan.tile_rows)} *
         ceil_div(extents.channels, plan.tile_channels) * plan.split;
}

// The split kernel's blocks on an SM. With two, the next launch starts while this one works.
constexpr int resident_blocks(int groups, int width) {
  return groups == 1 || (groups == 2 && width <= 64) ? 2 : 1;
}

// When the product quantizes x itself. In a graph, a second launch costs the host nothing.
enum class Fusing : uint8_t { kNever, kOutsideGraphs, kAlways };

// All have the same split, so all give the same bits.
struct Plans {
  Plan plain;             // for FP8 input
  Plan quantized;         // after a launch that quantizes x
  Prefetching quantizer;  // by that launch, in the product's stead, if it is given the scale
  Plan fused;
  Fusing fusing = Fusing::kNever;
};

Plans plans_for(const Extents& extents, int multiprocessors);

// TMA takes longer over a row past the tensor's end than over one inside. So a tile that would
// cross the end moves back, and finds some of its neighbour's results again, bit for bit.
HOPKERN_HOST_DEVICE int first_row(const Extents& extents, int tile, int tile_rows) {
  return lesser(tile * tile_rows, greater(extents.rows - tile_rows, 0));
}

// Stores begin at a multiple of 8 channels, and block scales at one of 128.
HOPKERN_HOST_DEVICE int first_channel(const Extents& extents, int tile, int tile_channels) {
  if (extents.block_scales) return tile * tile_channels;
  return lesser(tile * tile_channels, round_up(greater(extents.channels - tile_channels, 0), 8));
}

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

  [[nodiscard]] HOPKERN_HOST_DEVICE int count() const { return rows * columns; }

  HOPKERN_HOST_DEVICE Tile operator[](int index) const {
    const int top = index / (band * columns) * band;
    const int height = lesser(band, rows - top);
    const int in_band = index - top * columns;
    return {top + in_band % height, in_band / height};
  }

  int rows;
  int columns;
  int band;
};

}  // namespace hopkern::gemm
