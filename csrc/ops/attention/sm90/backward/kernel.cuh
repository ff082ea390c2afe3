// The backward kernel: a scheduler, a loader and two writers of dQ, then two consumer warpgroups.
#pragma once

#include "gpu/launch.cuh"
#include "ops/attention/sm90/backward/fused_consumer.cuh"
#include "ops/attention/sm90/backward/kernels.h"
#include "ops/attention/sm90/backward/key_consumer.cuh"
#include "ops/attention/sm90/backward/query_consumer.cuh"
#include "ops/attention/sm90/backward/scheduler.cuh"
#include "ops/attention/sm90/backward/writer.cuh"

namespace hopkern::attn::backward {

inline constexpr int kBlockThreads = kWarpgroup + kConsumerThreads;

template <class T, class Tuning>
__global__ void __launch_bounds__(kBlockThreads, 1)
    attention_backward_kernel(const __grid_constant__ Params p) {
  using Storage = Shared<T, Tuning>;
  constexpr Pass kPass = Storage::kC.pass;
  auto& shared = dynamic_shared<Storage>();
  const int warp = warp_index();
  if (elect_one()) {
    shared.init(warp);
    fence_barrier_init();
    if (warp == 8) prefetch_map(p.q_map);
    if (warp == 9) prefetch_map(p.k_map);
    if (warp == 10) prefetch_map(p.v_map);
    if (warp == 11) prefetch_map(p.out_grad_map);
  }
  __syncthreads();
  // A second launch reads nothing that the first writes, and starts only after that one's wait.
  // So it takes over each SM as it comes free, and waits at its end, for the kernels that follow.
  if (p.launch == 0) wait_for_previous_grid();
  release_next_grid();

  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0) {
      Scheduler<Storage>(p, shared).run();
      if (p.launch > 0) wait_for_previous_grid();
    } else if (elect_one()) {
      if (warp == 1) {
        load_tiles(p, shared);
      } else if constexpr (kPass == Pass::kAll) {
        write_pieces(p.problem, shared, warp - 2);
      }
    }
    return;
  }
  grow_registers<240>();
  const int warpgroup = warp / 4 - 1;
  if constexpr (kPass == Pass::kAll) {
    FusedConsumer<Storage>(p, shared, warpgroup).run();
  } else if constexpr (kPass == Pass::kQueries) {
    QueryConsumer<Storage>(p, shared, warpgroup).run();
  } else if (warpgroup == 0) {
    KeyConsumer<Storage, true>(p, shared).run();
  } else {
    KeyConsumer<Storage, false>(p, shared).run();
  }
}

template <class Tuning>
void launch_backward(const Call& call, DType dtype, const Params& params, int blocks) {
  const LaunchShape shape{.grid = {blocks}, .threads = kBlockThreads, .dependent_launch = true};
  with_half(dtype, [&]<class T>(T) {
    launch<attention_backward_kernel<T, Tuning>, sizeof(Shared<T, Tuning>)>(call, shape, params);
  });
}

template <class Tuning>
constexpr Kernel kernel() {
  return {Tuning::kConfig.shape(), launch_backward<Tuning>};
}

}  // namespace hopkern::attn::backward
