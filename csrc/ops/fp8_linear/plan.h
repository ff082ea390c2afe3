// Shapes to tiles and splits.
#pragma once

#include <cstdint>
#include <optional>

#include "core/arithmetic.h"

namespace hopkern::fp8 {

inline constexpr int kGroupRows = 64;  // rows of x in one wgmma

struct Extents {
  int rows = 0;               // M
  int channels = 0;           // N
  int depth = 0;              // K
  bool block_scales = false;  // the weight's: a tile must then lie inside one block of channels

  friend bool operator==(const Extents&, const Extents&) = default;
};

struct Plan {
  bool persistent = false;  // which kernel: persistent.cu, or split.cuh
  int groups = 1;           // a tile has room for this many times 64 rows
  int width = 0;            // and for this many channels
  int tile_rows = 0;        // of which it uses these
  int tile_channels = 0;    // a multiple of 8
  int split = 1;            // blocks of a cluster that share a tile's K
};

// Both have the same split, so both give the same bits.
struct Plans {
  Plan plain;                 // for FP8 input
  std::optional<Plan> fused;  // for 16-bit input, unless a separate launch quantizes it sooner
};

Plans plans_for(const Extents& extents, int multiprocessors);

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
    const int first_row = index / (band * columns) * band;
    const int height = lesser(band, rows - first_row);
    const int in_band = index - first_row * columns;
    return {first_row + in_band % height, in_band / height};
  }

  int rows;
  int columns;
  int band;
};

}  // namespace hopkern::fp8
