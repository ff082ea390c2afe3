// From an accumulator straight to global memory.
#pragma once

#include <concepts>

#include "arch/sm90/tile.cuh"

namespace hopkern::attn {

using namespace sm90;

// What streams is the first to leave the L2 cache.
template <bool kStreams, class Value>
HOPKERN_DEVICE void store_global(void* to, Value value) {
  if constexpr (kStreams) {
    __stcs(static_cast<Value*>(to), value);
  } else {
    *static_cast<Value*>(to) = value;
  }
}

// The first `columns` of one of each thread's two rows, times `factor`.
template <std::same_as<float> T, bool kStreams = false, int kColumns>
HOPKERN_DEVICE void store_row(const Accumulator<kColumns>& tile, int half, float factor, char* row,
                              int columns) {
  float* to = reinterpret_cast<float*>(row) + tile.column(0);
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    const int i = 4 * block + 2 * half;
    if (8 * block < columns)
      store_global<kStreams>(to + 8 * block, float2{tile[i] * factor, tile[i + 1] * factor});
  }
}

// The same in 16 bits. Neighbouring lanes swap halves, so that four lanes write a whole sector of
// 32 bytes.
template <class T, bool kStreams = false, int kColumns>
  requires(sizeof(T) == 2)
HOPKERN_DEVICE void store_row(const Accumulator<kColumns>& tile, int half, float factor, char* row,
                              int columns) {
  const auto pair = [&](int block) {  // this thread's two of the block's eight columns
    return pack<T>(tile[4 * block + 2 * half] * factor, tile[4 * block + 2 * half + 1] * factor);
  };
  const bool odd = lane_index() % 2;
  const int column = odd * 8 + lane_index() % 4 / 2 * 4;
  char* to = row + column * sizeof(T);
#pragma unroll
  for (int block = 0; block < kColumns / 8; block += 2) {
    const uint32_t left = pair(block);
    const uint32_t right = pair(block + 1);
    const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
    if (8 * block + column < columns) {
      store_global<kStreams>(to + 16 * block, uint2{odd ? other : left, odd ? right : other});
    }
  }
}

}  // namespace hopkern::attn
