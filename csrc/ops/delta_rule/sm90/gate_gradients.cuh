// Takes a chunk's gradients through the gates' activations, and stores them.
#pragma once

#include "ops/delta_rule/sm90/gates.cuh"

namespace hopkern::delta {

// By the log of the decay and by beta. A warp holds them, like ChunkGates.
struct GateGradients {
  template <class Params>
  HOPKERN_DEVICE void store(const Params& params, const ChunkGates& raw, const Chunk& chunk,
                            int index, int head) const {
    const int lane = lane_index();
    float grad_a_log = 0;
    float grad_dt_bias = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * kWarp + lane;
      const bool live = row < chunk.live_rows();
      const Activated gate = raw.log_decay(half, params.problem);
      const float grad_g = live ? decay[half] * gate.slope : 0;
      grad_a_log += live && gate.slope != 0 ? decay[half] * gate.value : 0;
      grad_dt_bias += grad_g;
      if (row < chunk.rows) {
        const float slope = live ? raw.strength(half, params.problem).slope : 0;
        const int token = chunk.token + row;
        store_scalar(params.grad_gates.g, chunk.batch, token, head, grad_g);
        store_scalar(params.grad_gates.beta, chunk.batch, token, head, beta[half] * slope);
      }
    }
    if (params.gate_sums != nullptr) {
      const float2 sums{lane_sum(grad_a_log), lane_sum(grad_dt_bias)};
      if (lane == 0) {
        reinterpret_cast<float2*>(params.gate_sums)[head * params.timeline.capacity + index] = sums;
      }
    }
  }

  float decay[2];
  float beta[2];
};

}  // namespace hopkern::delta
