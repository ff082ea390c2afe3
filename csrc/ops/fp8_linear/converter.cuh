// The warps that turn a stage's 16-bit x into FP8, where it lies.
#pragma once

#include "ops/fp8_linear/accumulate.cuh"
#include "ops/fp8_linear/quantize.cuh"

namespace hopkern::fp8::split {

// A warp converts one strip of a block at a time. Lane l has a quarter of row l % 8, so that the
// eight lanes of one access miss each other's banks.
struct Strip {
  static constexpr int kLaneColumns = kBlock * kStripRows / sm90::kWarp;

  HOPKERN_DEVICE static int row() { return sm90::lane_index() % kStripRows; }
  HOPKERN_DEVICE static int column() { return sm90::lane_index() / kStripRows * kLaneColumns; }

  // The FP8 rows take the place of the first panel's. `first_row` is a multiple of 8.
  template <class T, int kRows>
  HOPKERN_DEVICE void convert(BlockTile<T, kRows>& tile, int first_row, float multiplier) {
    // The swizzle repeats every 8 rows, so a lane's offsets are the same in each strip.
    const int start = first_row * kBlock;
    uint4 eights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      eights[i] = *reinterpret_cast<uint4*>(tile.at(row(), column() + 8 * i) + start / sizeof(T));
    }
    __syncwarp();
    const auto four = [multiplier](uint32_t low, uint32_t high) {
      return quantize(sm90::unpack<T>(low), sm90::unpack<T>(high), multiplier);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 a = eights[2 * i];
      const uint4 b = eights[2 * i + 1];
      values[i] = {four(a.x, a.y), four(a.z, a.w), four(b.x, b.y), four(b.z, b.w)};
      *reinterpret_cast<uint4*>(as_fp8(tile).at(row(), column() + 16 * i) + start) = values[i];
    }
  }

  // To the quantized copy of x, whose depth is a multiple of 16. The strip begins at these places.
  HOPKERN_DEVICE void store(const Quantization& job, int first_row, int first_column) const {
    const int at = first_column + column();
    uint8_t* to = job.values + (first_row + row()) * job.values_stride + at;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (at + 16 * i < job.depth) reinterpret_cast<uint4*>(to)[i] = values[i];
    }
  }

  uint4 values[2];
};

// This is warp `warp` of those that share the rows past x's last.
HOPKERN_DEVICE void clear_padding(const Quantization& job, int64_t warp, int64_t warps) {
#pragma unroll 1
  for (int64_t row = job.rows + warp; row < job.padded_rows; row += warps) {
    auto* to = reinterpret_cast<uint4*>(job.values + row * job.values_stride);
#pragma unroll 1
    for (int i = sm90::lane_index(); i < job.depth / 16; i += sm90::kWarp) to[i] = {};
  }
}

}  // namespace hopkern::fp8::split
