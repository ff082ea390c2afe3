// The warp that brings in a block's weights.
#pragma once

#include "ops/project/sm90/params.cuh"

namespace hopkern::projection {

// A lane takes one box of each stage: one slice of one panel, and with SwiGLU of one part. Weights
// are first to leave the L2 cache, which then keeps the states, the keys and the code.
HOPKERN_DEVICE void produce(const Params& p, const Block& block) {
  const Plan& plan = p.plan;
  const bool is_fp8 = p.parts[block.part].scale != nullptr;
  const int lane = lane_index(), halves = p.is_swiglu ? 1 : 0, steps = p.steps[is_fp8];
  const bool has_box = lane < kPanels * plan.slices << halves;
  const TensorMap& map = p.maps[block.part + (lane & halves)];
  const int line_channels = is_fp8 ? kLineBytes : kLineBytes / 2;
  const auto first_k = [&](int step) {
    return (step * kPanels * plan.slices + (lane >> halves)) * line_channels;
  };

  // All stages at once would queue ahead of the loads and stores of the kernel that is still
  // running.
  constexpr int kWindow = 3;
  int stage = 0, lap = 0;
#pragma unroll 1
  for (int tile = block.first_tile; tile < block.first_tile + block.tiles; ++tile) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (lap > 0) {
        release_next_grid();
        if (p.prefetches && lap == 1 && stage == 0 && has_box) {
          for (int i = step; i < lesser(step + kConsumers, steps); ++i)
            tma_prefetch(map, first_k(i), tile << p.output_shift);
        }
        empty_barrier(p, stage).wait((lap - 1) % 2);
      } else if (stage >= kWindow) {
        full_barrier(p, stage - kWindow).wait(0);
      }
      if (lane == 0) full_barrier(p, stage).arrive_expecting(kStageBytes);
      __syncwarp();
      if (has_box) {
        tma_load(Eviction::kFirst,
                 shared_at<char>(stage * kStageBytes + (lane * kLineBytes << p.output_shift)),
                 full_barrier(p, stage), map, first_k(step), tile << p.output_shift);
      }
      if (++stage == plan.stages) stage = 0, ++lap;
    }
  }
  release_next_grid();
}

}  // namespace hopkern::projection
