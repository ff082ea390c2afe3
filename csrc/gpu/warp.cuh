// A thread's place in its block, and reductions across lanes.
#pragma once

#include "gpu/instructions.cuh"

namespace hopkern::gpu {

HOPKERN_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

// Lane 0's value. The compiler then knows it to be uniform, and keeps it in a uniform register.
HOPKERN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// This lane's value, of which the compiler then knows nothing.
HOPKERN_DEVICE uint32_t opaque(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

HOPKERN_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarp)); }
HOPKERN_DEVICE int warpgroup_index() { return uniform(static_cast<int>(threadIdx.x / kWarpgroup)); }

// The whole warp calls visit(lane) for each lane that is `chosen`, in rising order.
template <class Visit>
HOPKERN_DEVICE void for_each_lane(bool chosen, Visit visit) {
  for (unsigned lanes = __ballot_sync(kAllLanes, chosen); lanes != 0; lanes &= lanes - 1) {
    visit(__ffs(lanes) - 1);
  }
}

// Over each run of kLanes lanes. All of them get the result.
template <int kLanes = kWarp, class T>
HOPKERN_DEVICE T lane_sum(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes = kWarp>
HOPKERN_DEVICE float lane_max(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The sum over this lane and those below it.
template <class T>
HOPKERN_DEVICE T lane_prefix_sum(T value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

}  // namespace hopkern::gpu
