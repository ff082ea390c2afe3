// What a block does while the previous kernel runs. That may be writing any operand but a settled
// weight, so prefetching into L2 is all that is safe for the rest.
#pragma once

#include "arch/sm90/instructions.cuh"
#include "gpu/warp.cuh"
#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {

// This is warp `warp` of those that share the channels. TMA's own prefetch would queue ahead of the
// loads of the kernel that is still running on this SM.
HOPKERN_DEVICE void prefetch_at_once(const Prefetch& prefetch, int channel, int channels, int block,
                                     int blocks, int warp, int warps) {
  if (prefetch.weight == nullptr || prefetch.pause > 0) return;
  if (gpu::lane_index() >= lesser(blocks, prefetch.blocks.value)) return;
  const int64_t byte = (block + gpu::lane_index()) * int64_t{kBlockBytes};
#pragma unroll 4
  for (int i = warp; i < channels; i += warps) {
    gpu::prefetch_line(prefetch.row(channel + i) + byte);
  }
}

// More than a few MB at once would hold up the running kernel's loads and stores. So a warp with no
// other work fetches them slowly, and gives up once the first phase of `started` ends.
HOPKERN_DEVICE void prefetch_slowly(const Prefetch& prefetch, int channel, int channels, int block,
                                    int warp, int warps, sm90::Barrier& started) {
  const int64_t lines = channels * int64_t{prefetch.blocks.value};
  uint32_t due = gpu::cycles();
#pragma unroll 1
  for (int64_t line = int64_t{warp} * gpu::kWarp + gpu::lane_index(); line < lines;
       line += int64_t{warps} * gpu::kWarp) {
    const int row = channel + prefetch.blocks.quotient(static_cast<int>(line));
    const int step =
        lesser(block + prefetch.blocks.remainder(static_cast<int>(line)), prefetch.last_block);
    do {
      if (started.has_ended(0)) return;
    } while (static_cast<int>(gpu::cycles() - due) < 0);
    gpu::prefetch_line(prefetch.row(row) + step * int64_t{kBlockBytes});
    due += prefetch.pause;
  }
}

HOPKERN_DEVICE void prefetch_block_scales(const BlockScaling& block_scales, bool gated, int channel,
                                          int channels, int block, int blocks) {
  const int index = static_cast<int>(threadIdx.x);
  const Scales& scales = block_scales.weights[index % 2];
  if (index < blocks && channels > 0 && scales.data != nullptr) {
    const int own = output_channel(channel, gated) + block_scales.offsets[index % 2];
    gpu::prefetch_line(scales.at(own / kBlock, block + index));
  }
}

}  // namespace hopkern::gemm
