// What a block does while the previous kernel runs. That may be writing any operand, so fetching
// into L2 is all that is safe.
#pragma once

#include "ops/fp8_linear/epilogue.cuh"
#include "ops/fp8_linear/scales.h"

namespace hopkern::fp8 {

struct Prefetch {
  const uint8_t* weight;
  int64_t stride;
  int blocks;  // at most a warp's lanes
};

inline Prefetch prefetch_of(const Product& product, const Plan& plan) {
  return {static_cast<const uint8_t*>(product.weight.data), product.weight.stride(0),
          plan.prefetch};
}

// This is warp `warp` of those that share the channels. TMA's own prefetch would queue ahead of the
// loads of the kernel that is still running on this SM.
HOPKERN_DEVICE void prefetch_weights(const Prefetch& prefetch, int channel, int channels, int block,
                                     int blocks, int warp, int warps) {
  if (sm90::lane_index() >= lesser(blocks, prefetch.blocks)) return;
  const uint8_t* first = prefetch.weight + (block + sm90::lane_index()) * kBlock;
#pragma unroll 4
  for (int i = warp; i < channels; i += warps) {
    sm90::prefetch_line(first + (channel + i) * prefetch.stride);
  }
}

HOPKERN_DEVICE void prefetch_scales(const Epilogue& epilogue, const ScalePair& block_scales,
                                    int channel, int channels, int block, int blocks) {
  const int index = static_cast<int>(threadIdx.x);
  const auto& [input, weight] = epilogue.scales;
  if (index == 0 && input.data != nullptr) sm90::prefetch_line(input.data);
  if (index < channels) {
    if (epilogue.bias != nullptr) sm90::prefetch_line(bias_address(epilogue, channel + index));
    if (weight.data != nullptr) sm90::prefetch_line(weight.at(channel + index));
  }
  if (index < blocks && block_scales.weight.data != nullptr) {
    sm90::prefetch_line(block_scales.weight.at(channel / kBlock, block + index));
  }
}

}  // namespace hopkern::fp8
