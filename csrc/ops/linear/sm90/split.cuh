// The kernel for few rows. Each block has one tile, and the blocks of a cluster may split its K.
#pragma once

#include "gpu/launch.cuh"
#include "ops/linear/sm90/destination.cuh"
#include "ops/linear/sm90/fused.cuh"
#include "ops/linear/sm90/prefetch.cuh"
#include "ops/linear/sm90/reduce_scatter.cuh"
#include "ops/linear/sm90/split_pipeline.cuh"

namespace hopkern::gemm::split {

// Sums this block's part of K. `row` is the thread's upper one in the tile.
template <class C>
HOPKERN_DEVICE void sum_blocks(const Params& params, const Work& work, Reader<C>& reader, int row,
                               Accumulator<C::kWidth> (&sums)[1]) {
  if constexpr (!C::kFp8) {
    with_16_bit_type(params.dtype, [&]<class T>(T) { accumulate_16_bit<T>(sums, reader, [] {}); });
  } else if (params.output.needs_fine_sums() || params.block_scales.any()) {
    ScaledReader<C> scaled{reader,
                           {params.block_scales, params.tiling, params.output.gated(),
                            work.row + row, work.channel, work.block}};
    if (params.output.needs_fine_sums()) {
      accumulate_in_turn<true>(sums[0], scaled);
    } else if constexpr (C::kRows == kGroupRows && C::kWidth <= 64) {
      accumulate_overlapped(sums[0], scaled);
    } else {
      accumulate_in_turn<false>(sums[0], scaled);
    }
  } else if constexpr (C::kRows == kGroupRows ? C::kWidth <= 96
                                              : C::kRows == 2 * kGroupRows && C::kMovesRegisters) {
    accumulate_overlapped(sums[0], reader);  // these have the registers for two products
  } else {
    accumulate_in_turn<false>(sums[0], reader);
  }
}

// Leaves the whole sums of this block's share of the channels, with the bias, in the first columns.
// The usual output is stored at once, which is quicker than the epilogue that serves every split.
template <class C, int kSplit>
HOPKERN_DEVICE void gather(const Destination& to, const Params& params, const Work& work,
                           typename C::Shared& shared, int row, Accumulator<C::kWidth>& sum) {
  auto* inbox = reinterpret_cast<float4*>(shared.pool(params.layout.first_stage)) + threadIdx.x;
  const Member& member = work.member;
  auto share = reduce_scatter<kSplit, C::kConsumers>(sum, member.part, member.rank & -kSplit, inbox,
                                                     shared.gathered);
  scale_and_add_bias(share, shared.tables, row, member.part * C::kWidth / kSplit);
  widen(sum, share);
  if (to.is_plain()) to.store_16_bit<BFloat16>(sum, share.kSize, params.output);
}

// Waits for the previous kernel. While the first stage is on its way, fills the tables, and x if
// the plan is fused.
template <class C>
HOPKERN_DEVICE void start(const Params& params, const Work& work, typename C::Shared& shared) {
  const auto wait = [] {
    wait_for_previous_grid();
    // Any sooner, and the next launch's weight might not be settled.
    release_next_grid();
  };
  const typename decltype(shared.tables)::Entry entry(params.factors, params.output, params.tiling,
                                                      work.row, work.channel,
                                                      static_cast<int>(threadIdx.x));
  entry.prefetch(params.factors);
  const auto fill_tables = [&] { entry.fill(shared.tables, params.factors, params.output); };
  if constexpr (C::kFuses) {
    if (params.fused) {
      if constexpr (C::kFp8) {
        quantize_x(params, work, shared, wait, fill_tables);
      } else {
        norm_x(params, work, shared, wait, fill_tables);
      }
      return fence_async_shared();
    }
  }
  wait();
  fill_tables();
}

template <class C>
HOPKERN_DEVICE void consume(const Params& params, const Work& work, typename C::Shared& shared) {
  const Output& output = params.output;
  const int split = params.split.value;
  const int row = static_cast<int>(threadIdx.x / kWarp) * 16 + lane_index() / 4;
  const int share = C::kWidth >> Member::log2(split);
  const int channel = work.member.part * share;
  const Destination to(output, work.row + row, work.channel + channel, work.rows - row,
                       lesser(work.channels - channel, share));
  if constexpr (C::kFp8) {
    prefetch_block_scales(params.block_scales, output.gated(), work.channel, work.channels,
                          work.block, work.blocks);
  }
  Reader<C> reader(params, work, shared);
  start<C>(params, work, shared);
  named_sync(1, C::kConsumers);

  Accumulator<C::kWidth> sums[1];
  Accumulator<C::kWidth>& sum = sums[0];
  sum.fill(0.0F);
  sum_blocks<C>(params, work, reader, row, sums);

  if (params.meets) cluster_wait();
  if (!__any_sync(kAllLanes, to.has_rows())) return;
  if (split == 1) {
    gather<C, 1>(to, params, work, shared, row, sum);
  } else if (split == 2) {
    gather<C, 2>(to, params, work, shared, row, sum);
  } else if constexpr (C::kWidth % 32 == 0) {
    gather<C, 4>(to, params, work, shared, row, sum);
  }
  if (to.is_plain()) return;
  to.finish(sum, share / 2, output, &shared.tables.output_scales[channel], work.row + row,
            work.channel + channel);
  to.store(sum, share / 2, output);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    linear_split(const __grid_constant__ Params params) {
  auto& shared = dynamic_shared<typename C::Shared>();
  Work work(params);
  constexpr int kConsumerWarps = C::kConsumers / kWarp;
  // First of all, since DRAM needs the whole of the previous launch's time.
  if (threadIdx.x < C::kConsumers) {
    prefetch_at_once(params.prefetch, work.channel, work.channels, work.block, work.blocks,
                     work.row_tile * kConsumerWarps + threadIdx.x / kWarp,
                     params.row_tiles * kConsumerWarps);
  }
  work.member.rank = uniform(work.member.rank);  // or it is found again at the end
  const Cluster& cluster = params.tiling.cluster;
  // Setting up must take less time than the previous launch, so three warps share it. Lanes cannot:
  // each one's init would come with a fence of its own.
  if (threadIdx.x < kWarp) {
    if (threadIdx.x == 0) {
#pragma unroll
      for (Barrier& full : shared.pipeline.full) full.init(1);
    }
    __syncwarp();
    if (lane_index() < SplitLayout::kMaxStages) {
      Barrier& full = shared.pipeline.full[lane_index()];
      // The stages ahead of the first skip a phase, so that the consumers' parity flips at the
      // wrap.
      if (lane_index() < work.stage) {
        full.arrive();
        full.wait(0);  // every phase must be seen to end before the next one's arrival
      }
      full.arrive_expecting(params.stage_bytes);
    }
    fence_barrier_init();
  } else if (threadIdx.x == kWarp) {
    const int releases =
        params.multicasts ? Member::releases(cluster, C::kConsumers) : C::kConsumers;
#pragma unroll
    for (Barrier& empty : shared.pipeline.empty) empty.init(releases);
    fence_barrier_init();
  } else if (threadIdx.x == 2 * kWarp) {
    // A warp sends all its sums if any of them is part of the output.
    const int values = round_up(greater(work.rows, 0), 16) * params.split.quotient(C::kWidth);
    shared.gathered.init(1);
    shared.gathered.arrive_expecting((cluster.split - 1) * values * sizeof(float));
    if (C::kFuses && C::kFp8) shared.quantized.init(1);
    fence_barrier_init();
  }
  __syncthreads();
  if (cluster.tiles() > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    if constexpr (C::kMovesRegisters) grow_registers<C::kRows == 128 ? 232 : 160>();
    consume<C>(params, work, held(shared));
    return;
  }
  if constexpr (C::kMovesRegisters) shrink_registers<32>();
  if (warp == kConsumerWarps && work.blocks > 0 && elect_one()) produce(params, work, shared);
  if (warp == kConsumerWarps + 1 && params.prefetch.pause > 0) {
    prefetch_slowly(params.prefetch, work.channel, work.channels, work.block + params.early_stages,
                    work.row_tile, params.row_tiles, shared.pipeline.full[work.stage]);
  }
  __syncwarp();
  if (params.meets) cluster_arrive_relaxed();
  if (params.meets) cluster_wait();
}

template <class C>
void launch_tiles(const Call& call, const Product& product, const Plan& plan) {
  const int clusters = row_clusters(product.problem, plan);
  const SplitLayout layout(product.problem, plan);
  const Operands operands(product, plan);
  const Params params{
      .operands = operands,
      .tiling = {product, plan},
      .row_tiles = clusters * plan.cluster.rows,
      .row_clusters = Divisor(clusters),
      .split = Divisor(plan.cluster.split),
      .stages = Divisor(layout.stages),
      .layout = layout,
      .early_stages = product.settled ? lesser(plan.early_stages, layout.stages) : 0,
      .stage_bytes = operands.x_bytes + plan.tile_channels * kBlockBytes,
      .x_wrap = plan.fused ? 0 : layout.stages * layout.stage_bytes / 16,
      .fused = plan.fused,
      .multicasts = !plan.fused && plan.cluster.tiles() > 1,
      .meets = (plan.fused ? plan.cluster.size() : plan.cluster.split) > 1,
      .dtype = product.x.dtype,
      .output = product.output,
      .factors = product.factors,
      .block_scales = product.block_scales,
      .prefetch = prefetch_of(product, plan.prefetching),
      .quantization = product.quantization,
      .tile_rows = {Divisor(plan.tile_rows),
                    Divisor((product.problem.rows - 1) % plan.tile_rows + 1)},
      .norm = product.norm};
  const bool needs_last_warp = C::kMovesRegisters || params.prefetch.pause > 0;
  const LaunchShape shape{
      .grid = {count_blocks(product.problem, plan)},
      .threads = C::kThreads - (needs_last_warp ? 0 : kWarp),
      .shared_bytes =
          C::kHeaderBytes + SplitLayout::pool_bytes(plan.groups, plan.width, plan.exclusive),
      .cluster = plan.cluster.size(),
      .dependent_launch = true};
  launch<linear_split<C>, kMaxSharedBytes>(call, shape, params);
}

// Launches the plan's kernel, if it is one of these.
template <bool kFp8, int kGroups, int... kWidths>
void launch_among(const Call& call, const Product& product, const Plan& plan) {
  if (plan.groups != kGroups) return;
  ((plan.width == kWidths ? launch_tiles<Config<kFp8, kGroups, kWidths>>(call, product, plan)
                          : void()),
   ...);
}

template <bool kFp8>
void launch_for(const Call& call, const Product& product, const Plan& plan) {
  launch_among<kFp8, 1, 32, 64, 96, 128>(call, product, plan);
  launch_among<kFp8, 2, 64, 96, 128>(call, product, plan);
  launch_among<kFp8, 3, 64, 96>(call, product, plan);
  if constexpr (kFp8) launch_among<kFp8, 3, 128>(call, product, plan);
}

}  // namespace hopkern::gemm::split
