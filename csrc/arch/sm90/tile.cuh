// Typed tiles in shared memory and in a warpgroup's registers, and the products between them.
#pragma once

#include "arch/sm90/mma.cuh"
#include "core/arithmetic.h"
#include "gpu/warp.cuh"

namespace hopkern::sm90 {

// A wgmma operand in shared memory: [M or N, K] if not transposed, else [K, M or N].
template <class T, bool kTransposed, int kSwizzleBytes, int kPanelBytes>
struct Operand {
  uint32_t address;  // in units of 16 bytes

  // The descriptor of the step-th 32 bytes along K. Its bit fields are PTX's matrix descriptor's.
  HOPKERN_DEVICE uint64_t descriptor(int step) const {
    constexpr uint32_t kMode = kSwizzleBytes == 128 ? 1 : kSwizzleBytes == 64 ? 2 : 3;
    constexpr uint32_t kLeading = kTransposed ? kPanelBytes / 16 : 1;
    constexpr uint32_t kEightRows = 8 * kSwizzleBytes / 16;
    const int offset = kTransposed
                           ? step * 16 * kSwizzleBytes
                           : step * 32 / kSwizzleBytes * kPanelBytes + step * 32 % kSwizzleBytes;
    return uint64_t{kMode << 30 | kEightRows} << 32 | (address + (kLeading << 16) + offset / 16);
  }

  // In a cluster, the block's rank reaches the descriptor's next field, which a transposed operand
  // needs. Removing it everywhere would cost the other kernels registers.
  HOPKERN_DEVICE Operand in_cluster() const { return {address & 0x3fff}; }
};

// A [kRows, kColumns] tile in the layout that TMA writes and wgmma reads: panels kSwizzleBytes
// wide, one after another, with the 16-byte chunks of each row permuted against bank conflicts.
template <class T, int kTileRows, int kTileColumns,
          int kSwizzle = lesser<int>(128, kTileColumns * sizeof(T))>
struct alignas(8 * kSwizzle) SharedTile {
  using Element = T;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kSwizzleBytes = kSwizzle;
  static constexpr int kPanelColumns = kSwizzle / sizeof(T);
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kSwizzle;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kSwizzle == 32 || kSwizzle == 64 || kSwizzle == 128);
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);

  // Where a TMA box [rows, kPanelColumns] goes. `row` is a multiple of 8.
  HOPKERN_DEVICE void* panel(int index, int row = 0) {
    return bytes + index * kPanelBytes + row * kSwizzle;
  }

  HOPKERN_DEVICE T* at(int row, int column) {
    const uint32_t plain = plain_offset(row, column);
    const uint32_t twist = static_cast<uint32_t>(row) * kSwizzle / 128 % (kSwizzle / 16) * 16;
    return reinterpret_cast<T*>(bytes + (plain ^ twist));
  }

  // From (row, column) on, summed over columns. `row` is a multiple of 8, and `column` begins a
  // panel unless the product stays inside one.
  HOPKERN_DEVICE Operand<T, false, kSwizzle, kPanelBytes> operand(int row = 0, int column = 0) {
    return {(shared_address(bytes) + plain_offset(row, column)) / 16};
  }

  // The same, summed over rows. Only for 16-bit elements.
  HOPKERN_DEVICE Operand<T, true, kSwizzle, kPanelBytes> transposed(int row = 0, int column = 0) {
    return {(shared_address(bytes) + plain_offset(row, column)) / 16};
  }

  HOPKERN_DEVICE static uint32_t plain_offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kSwizzle +
           column % kPanelColumns * static_cast<uint32_t>(sizeof(T));
  }

  unsigned char bytes[kBytes];
};

// A warpgroup's [64, kColumns] tile of fp32. A thread holds two rows, 8 apart, and of each a pair
// of columns in every 8.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;

  // Which of the thread's two rows holds values[i].
  HOPKERN_DEVICE static constexpr int half(int i) { return i / 2 % 2; }

  HOPKERN_DEVICE static int row(int i) {
    return static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4) +
           8 * half(i);
  }

  // column(i) is column(0) + column_step(i).
  HOPKERN_DEVICE static constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
  HOPKERN_DEVICE static int column(int i) {
    return static_cast<int>(threadIdx.x % 4 * 2) + column_step(i);
  }

  HOPKERN_DEVICE float& operator[](int i) { return values[i]; }
  HOPKERN_DEVICE float operator[](int i) const { return values[i]; }

  HOPKERN_DEVICE void fill(float value) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = value;
  }

  float values[kSize];
};

// A warpgroup's [64, kColumns] tile as wgmma's first operand. With 16-bit elements, values[i] holds
// what an Accumulator has in values[2 i] and values[2 i + 1].
template <class T, int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns * sizeof(T) / 8;

  uint32_t values[kSize];
};

template <class Tile>
HOPKERN_DEVICE void pin_tile(Tile& tile) {
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) pin(tile.values[i]);
}

// pin, for a pointer or any other value of 64 bits.
template <class Wide>
HOPKERN_DEVICE void pin_wide(Wide& value) {
  auto halves = bits_as<uint2>(value);
  pin(halves.x);
  pin(halves.y);
  value = bits_as<Wide>(halves);
}

// Begins a batch of products. Name the register tiles that ordinary code has just written.
template <class... Tiles>
HOPKERN_DEVICE void begin_products(Tiles&... tiles) {
  (pin_tile(tiles), ...);
  wgmma_begin();
}

// Waits for all but the last kPending committed batches. Name the accumulators that this finishes.
template <int kPending = 0, class... Tiles>
HOPKERN_DEVICE void finish_products(Tiles&... tiles) {
  wgmma_wait<kPending>();
  (pin_tile(tiles), ...);
}

// d (+)= a * b^T over kDepth, between begin_products() and wgmma_commit().
template <int kDepth, int kN, class T, bool kTransposeA, int kSwizzleA, int kPanelA,
          bool kTransposeB, int kSwizzleB, int kPanelB>
HOPKERN_DEVICE void multiply(Accumulator<kN>& d, Operand<T, kTransposeA, kSwizzleA, kPanelA> a,
                             Operand<T, kTransposeB, kSwizzleB, kPanelB> b, bool accumulate) {
#pragma unroll
  for (int step = 0; step < kDepth * static_cast<int>(sizeof(T)) / 32; ++step) {
    wgmma<T, kN, kTransposeA, kTransposeB>(d.values, a.descriptor(step), b.descriptor(step),
                                           accumulate || step > 0);
  }
}

template <int kN, class T, int kDepth, bool kTransposeB, int kSwizzleB, int kPanelB>
HOPKERN_DEVICE void multiply(Accumulator<kN>& d, const Fragment<T, kDepth>& a,
                             Operand<T, kTransposeB, kSwizzleB, kPanelB> b, bool accumulate) {
#pragma unroll
  for (int step = 0; step < Fragment<T, kDepth>::kSize / 4; ++step) {
    wgmma<T, kN, kTransposeB>(d.values, &a.values[4 * step], b.descriptor(step),
                              accumulate || step > 0);
  }
}

template <class T, int kColumns>
HOPKERN_DEVICE Fragment<T, kColumns> narrow(const Accumulator<kColumns>& wide) {
  Fragment<T, kColumns> fragment;
#pragma unroll
  for (int i = 0; i < fragment.kSize; ++i)
    fragment.values[i] = pack<T>(wide[2 * i], wide[2 * i + 1]);
  return fragment;
}

// What this lane points at for the step-th 32 bytes of a fragment that begins at (row, column) of
// the tile. If transposed, the fragment's rows run along the tile's columns.
template <bool kTransposed, class Tile>
HOPKERN_DEVICE void* matrix_row(Tile& tile, int row, int column, int step) {
  constexpr int kChunk = 16 / sizeof(typename Tile::Element);
  const int lane = lane_index();
  const int down = static_cast<int>(threadIdx.x % kWarpgroup / kWarp) * 16 + lane / 8 % 2 * 8;
  const int across = lane / 16 * kChunk;
  if constexpr (kTransposed) {
    // The swizzle repeats every 8 rows, so one address register serves every step.
    return tile.at(row + across + lane % 8, column + down) + step * 16 * Tile::kPanelColumns;
  } else {
    return tile.at(row + down + lane % 8, column + across + 2 * step * kChunk);
  }
}

// Each warp moves its own 16 rows.
template <bool kTransposed = false, class Tile, class T, int kColumns>
HOPKERN_DEVICE void store(Tile& tile, const Fragment<T, kColumns>& fragment, int row = 0,
                          int column = 0) {
#pragma unroll
  for (int step = 0; step < Fragment<T, kColumns>::kSize / 4; ++step) {
    store_matrices<kTransposed>(matrix_row<kTransposed>(tile, row, column, step),
                                &fragment.values[4 * step]);
  }
}

template <bool kTransposed = false, class Tile, class T, int kColumns>
HOPKERN_DEVICE void load(Fragment<T, kColumns>& fragment, Tile& tile, int row = 0, int column = 0) {
#pragma unroll
  for (int step = 0; step < Fragment<T, kColumns>::kSize / 4; ++step) {
    load_matrices<kTransposed>(&fragment.values[4 * step],
                               matrix_row<kTransposed>(tile, row, column, step));
  }
}

}  // namespace hopkern::sm90
