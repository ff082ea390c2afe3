// The kernel for few rows: one tile for each cluster, whose blocks split K between them.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "gpu/launch.cuh"
#include "ops/linear/sm90/accumulate.cuh"
#include "ops/linear/sm90/destination.cuh"
#include "ops/linear/sm90/epilogue.cuh"
#include "ops/linear/sm90/packet.cuh"
#include "ops/linear/sm90/prefetch.cuh"
#include "ops/linear/sm90/reduce_scatter.cuh"

namespace hopkern::gemm::split {

using namespace sm90;

struct Params {
  TensorMap x;
  TensorMap weight;
  Extents extents;
  int tile_rows;
  int tile_channels;
  int blocks;  // along K
  Divisor row_tiles;
  Divisor split;
  Eviction eviction;  // the weight's
  uint16_t* out;
  int64_t out_stride;
  bool half_out;
  ScalePair block_scales;
  Epilogue epilogue;
  Quantization side_output;
  Prefetch prefetch;
};

// A short tile has 16-bit x, of which each warp quantizes 8 rows and not 16.
template <class T, int kTileGroups, int kTileWidth, bool kIsShort = false>
struct Config {
  using Input = T;
  static constexpr bool kQuantizes = sizeof(T) == 2;
  static constexpr bool kShort = kIsShort;
  static constexpr int kWarpRows = kShort ? 8 : 16;
  static constexpr int kRows = kTileGroups * kGroupRows;
  static constexpr int kWidth = kTileWidth;
  static constexpr int kConsumers = kTileGroups * kWarpgroup;
  // Wide consumers take the registers of a whole warpgroup of producers.
  static constexpr bool kMovesRegisters = kTileGroups > 1 && kWidth > (kTileGroups == 2 ? 64 : 96);
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? 4 : 2) * kWarp;
  static constexpr int kResident = resident_blocks(kTileGroups, kWidth);
  static constexpr int kSharedBytes = (228 / kResident - 1) * 1024;

  struct Stage {
    BlockTile<T, kShort ? kShortRows : kRows> x;
    BlockTile<Float8, kWidth> weight;
  };
  using Tables = EpilogueTables<kRows, kWidth>;
  static constexpr int kStages = (kSharedBytes - sizeof(Tables) - 256) / sizeof(Stage);

  struct Shared {
    Stage stages[kStages];
    Tables tables;
    Pipeline<kStages> pipeline;
    Barrier gathered;  // the other blocks' partial sums, which overwrite all stages but the last
  };
  static_assert(kRows * kWidth * sizeof(float) <= (kStages - 1) * sizeof(Stage));
};

// What one block does.
struct Work {
  HOPKERN_DEVICE explicit Work(const Params& params) {
    const int tile = params.split.quotient(static_cast<int>(blockIdx.x));
    rank = params.split.remainder(static_cast<int>(blockIdx.x));
    row_tile = params.row_tiles.remainder(tile);
    row = row_tile * params.tile_rows;
    channel = first_channel(params.extents, params.row_tiles.quotient(tile), params.tile_channels);
    rows = lesser(params.tile_rows, params.extents.rows - row);
    channels = lesser(params.tile_channels, params.extents.channels - channel);
    block = first_block(params.blocks, rank, params.split);
    blocks = first_block(params.blocks, rank + 1, params.split) - block;
  }

  int rank, row_tile;
  int row, rows;
  int channel, channels;
  int block, blocks;
};

// A place in the pipeline. The buffers are rotated so that the last block of K lands in the last
// one.
template <int kStages>
struct Place : Cursor<kStages> {
  HOPKERN_DEVICE explicit Place(int blocks)
      : buffer(kStages - 1 - (blocks + kStages - 1) % kStages) {}

  HOPKERN_DEVICE void advance() {
    Cursor<kStages>::advance();
    buffer = buffer == kStages - 1 ? 0 : buffer + 1;
  }

  int buffer;
};

template <class C>
HOPKERN_DEVICE void produce(const Params& params, const Work& work, typename C::Shared& shared) {
  using X = decltype(C::Stage::x);
  const int bytes = (params.tile_rows * sizeof(typename C::Input) + params.tile_channels) * kBlock;
  prefetch_map(params.x);
  prefetch_map(params.weight);
  Place<C::kStages> place(work.blocks);
#pragma unroll 1
  for (int i = 0; i < work.blocks; ++i, place.advance()) {
    const int column = (work.block + i) * kBlock;
    auto& stage = shared.stages[place.buffer];
    Barrier& full = shared.pipeline.acquire(place);
    full.arrive_expecting(bytes);
    if (i == 0) wait_for_previous_grid();
    // A weight that is read once must not push the next launch's out of L2.
    tma_load(params.eviction, stage.weight.panel(0), full, params.weight, column, work.channel);
#pragma unroll
    for (int panel = 0; panel < X::kPanels; ++panel) {
      tma_load(stage.x.panel(panel), full, params.x, column + panel * X::kPanelColumns, work.row);
    }
  }
}

// A consumer's end of the pipeline. It may fetch the next stage before it releases the last.
template <class C, bool kBlockScales>
class Reader {
 public:
  // `row` is the thread's upper one in the tile.
  HOPKERN_DEVICE Reader(const Params& params, const Work& work, typename C::Shared& shared, int row)
      : params_(params), shared_(shared), row_(row), left_(work.blocks), fetched_(work.blocks) {
    held_ = params.split.value > 1 ? work.blocks : 0;
    if (held_ == 1) cluster_arrive_relaxed();
    if constexpr (C::kQuantizes) {
      const float* scales = &shared.tables.row_scales[row];
      multiplier_ = {multiplier_for(scales[0]), multiplier_for(scales[8])};
    }
    if constexpr (kBlockScales) {
      scales_ = {params.block_scales, params.extents, work.row + row, work.channel, work.block};
    }
    if constexpr (C::kRows > kGroupRows) group_row_ = warpgroup_index() * kGroupRows;
  }

  HOPKERN_DEVICE int left() const { return left_; }

  HOPKERN_DEVICE auto fetch() {
    --left_;
    const float2 scale =
        kBlockScales ? scales_.next(params_.block_scales, left_ > 0) : float2{1.0F, 1.0F};
    auto& [x, weight] = shared_.stages[fetched_.buffer];
    shared_.pipeline.wait(fetched_);
    fetched_.advance();
    if constexpr (C::kQuantizes) {
      QuantizedRows rows;
      quantize_row<0>(rows, x, row_, multiplier_.x);
      if constexpr (!C::kShort) {
        quantize_row<1>(rows, x, row_, multiplier_.y);
      } else {
        // The lower row is not stored. A constant or a copy here makes ptxas serialise wgmma.
#pragma unroll
        for (int i = 0; i < rows.kSize; i += 2) rows.values[i + 1] = ~rows.values[i];
      }
      return Block{rows, weight.operand(), scale};
    } else {
      return Block{x.operand(group_row_), weight.operand(), scale};
    }
  }

  HOPKERN_DEVICE void release() {
    shared_.pipeline.release(released_);
    released_.advance();
    if (--held_ == 1) cluster_arrive_relaxed();
  }

 private:
  const Params& params_;
  typename C::Shared& shared_;
  int row_;
  int group_row_ = 0;
  int left_;
  // Stages yet to be released. At the last, the warp tells the cluster that the others may take
  // partial sums.
  int held_;
  Place<C::kStages> fetched_;
  Cursor<C::kStages> released_;
  float2 multiplier_;
  BlockScales scales_;
};

// Sums this block's part of K.
template <class C, class Out, bool kBlockScales>
HOPKERN_DEVICE void sum_blocks(const Params& params, const Work& work, typename C::Shared& shared,
                               int row, Accumulator<C::kWidth>& sum) {
  Reader<C, kBlockScales> reader(params, work, shared, row);
  // One or two warpgroups each keep two products in flight, if they have the registers.
  constexpr bool kOverlaps =
      C::kRows == kGroupRows ? C::kWidth <= (C::kQuantizes || kBlockScales ? 64 : 96)
                             : C::kRows == 2 * kGroupRows && C::kMovesRegisters && !kBlockScales;
  if constexpr (kOverlaps && kStepsPerPromotion<Out> == kSteps) {
    accumulate_overlapped(sum, reader);
  } else {
    Accumulator<C::kWidth> part;
    part.fill(0.0F);
#pragma unroll 1
    while (reader.left() > 0) {
      const auto block = reader.fetch();
      accumulate_block<Out>(sum, part, block.rows, block.weights, block.scale,
                            [&] { reader.release(); });
    }
  }
}

template <class C, int kSplit>
HOPKERN_DEVICE void finish(const Params& params, const Work& work, typename C::Shared& shared,
                           int row, const Destination& to, const Accumulator<C::kWidth>& partial) {
  auto* inbox = reinterpret_cast<float4*>(shared.stages) + threadIdx.x;
  auto sum = reduce_scatter<kSplit, C::kConsumers>(partial, work.rank, inbox, shared.gathered);
  apply_epilogue(sum, shared.tables, row, work.rank * C::kWidth / kSplit,
                 params.epilogue.activation);
  to.store(sum, params.out, params.out_stride, params.half_out);
}

// Waits for the previous kernel. While the first stage is on its way, fills the tables and writes
// this warp's share of the quantized copy of x.
template <class C>
HOPKERN_DEVICE void start(const Params& params, const Work& work, typename C::Shared& shared) {
  const auto wait = [] {
    wait_for_previous_grid();
    // Any sooner, and the launch after next would put two of its blocks on some SMs.
    release_next_grid();
  };
  const auto fill_tables = [&] {
    shared.tables.fill(params.epilogue, params.extents, work.row, work.channel,
                       static_cast<int>(threadIdx.x));
  };
  const Quantization& job = params.side_output;
  const int64_t warps = int64_t{gridDim.x} * (C::kConsumers / kWarp);
  int64_t segment = int64_t{gridDim.x} * warp_index() + blockIdx.x;
  if constexpr (C::kQuantizes) {
    if (segment < count_segments(job)) {
      Batch<typename C::Input, kSideOutputBatch> batch(job, segment, warps);
      wait();
      batch.load();
      fill_tables();
      batch.store();
#pragma unroll 1
      while ((segment += kSideOutputBatch * warps) < count_segments(job)) {
        batch = {job, segment, warps};
        batch.load();
        batch.store();
      }
      return;
    }
  }
  wait();
  fill_tables();
}

template <class C>
HOPKERN_DEVICE void consume(const Params& params, const Work& work, typename C::Shared& shared) {
  constexpr int kWarps = C::kConsumers / kWarp;
  const int split = params.split.value;
  const int plain_row = static_cast<int>(threadIdx.x / kWarp) * C::kWarpRows + lane_index() / 4;
  const int row = C::kQuantizes ? interleaved_row(plain_row) : plain_row;
  const int channel = work.rank * params.split.quotient(C::kWidth);
  const Destination to((work.row + row) * params.out_stride + work.channel + channel,
                       lesser(work.rows - row, C::kWarpRows), work.channels - channel);
  prefetch_at_once(params.prefetch, work.channel, work.channels, work.block, work.blocks,
                   work.row_tile * kWarps + warp_index(), params.row_tiles.value * kWarps);
  prefetch_scales(params.epilogue, params.block_scales, work.channel, work.channels, work.block,
                  work.blocks);
  start<C>(params, work, shared);
  named_sync(1, C::kConsumers);

  Accumulator<C::kWidth> sum;
  sum.fill(0.0F);
  if (params.half_out) {
    sum_blocks<C, Half, !C::kQuantizes>(params, work, shared, row, sum);
  } else if (C::kQuantizes || !params.block_scales.any()) {
    sum_blocks<C, BFloat16, false>(params, work, shared, row, sum);
  } else {
    sum_blocks<C, BFloat16, !C::kQuantizes>(params, work, shared, row, sum);
  }

  if (split > 1) cluster_wait();
  if (!__any_sync(kAllLanes, to.has_rows())) return;
  if (split == 1) {
    finish<C, 1>(params, work, shared, row, to, sum);
  } else if (split == 2) {
    finish<C, 2>(params, work, shared, row, to, sum);
  } else if constexpr (C::kWidth % 32 == 0) {
    finish<C, 4>(params, work, shared, row, to, sum);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    fp8_linear_split(const __grid_constant__ Params params) {
  static_assert(sizeof(typename C::Shared) <= C::kSharedBytes);
  auto& shared = dynamic_shared<typename C::Shared>();
  const Work work(params);
  constexpr int kConsumerWarps = C::kConsumers / kWarp;
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, C::kConsumers);
    // A warp sends all its sums if any of them is part of the output.
    const int values = ceil_div(work.rows, C::kWarpRows) * 16 * params.split.quotient(C::kWidth);
    shared.gathered.init(1);
    shared.gathered.arrive_expecting((params.split.value - 1) * values * sizeof(float));
    fence_barrier_init();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    if constexpr (C::kMovesRegisters) grow_registers<C::kRows == 128 ? 232 : 160>();
    consume<C>(params, work, shared);
    return;
  }
  if constexpr (C::kMovesRegisters) shrink_registers<32>();
  if (warp == kConsumerWarps && work.blocks > 0 && elect_one()) produce<C>(params, work, shared);
  if (warp == kConsumerWarps + 1 && params.prefetch.pause > 0) {
    prefetch_slowly(params.prefetch, work.channel, work.channels, work.block, work.row_tile,
                    params.row_tiles.value, shared.pipeline.full[0]);
  }
  __syncwarp();
  if (params.split.value > 1) cluster_arrive_relaxed();
  if (params.split.value > 1) cluster_wait();
}

template <class C>
void launch_tiles(const Call& call, const Product& product, const Plan& plan) {
  const Extents extents = extents_of(product);
  const int row_tiles = ceil_div(extents.rows, plan.tile_rows);
  Params params{.extents = extents,
                .tile_rows = plan.tile_rows,
                .tile_channels = plan.tile_channels,
                .blocks = ceil_div(extents.depth, kBlock),
                .row_tiles = Divisor(row_tiles),
                .split = Divisor(plan.split),
                .eviction = plan.streams ? Eviction::kFirst : Eviction::kNormal,
                .out = static_cast<uint16_t*>(product.out.data),
                .out_stride = product.out.stride(0),
                .half_out = product.out.dtype == DType::kFloat16,
                .block_scales = product.block_scales,
                .epilogue = product.epilogue,
                .side_output = product.side_output,
                .prefetch = prefetch_of(product, plan.prefetching)};
  if (extents.depth > 0) {
    params.x = tensor_map(product.x, {plan.tile_rows, decltype(C::Stage::x)::kPanelColumns});
    params.weight = tensor_map(product.weight, {plan.tile_channels, kBlock});
  }
  constexpr int kExclusiveBytes = C::kSharedBytes + (C::kResident > 1 ? 2048 : 0);
  const bool needs_last_warp = C::kMovesRegisters || params.prefetch.pause > 0;
  LaunchShape shape{.grid = {count_blocks(extents, plan)},
                    .threads = C::kThreads - (needs_last_warp ? 0 : kWarp),
                    .shared_bytes = plan.exclusive ? kExclusiveBytes : C::kSharedBytes,
                    .cluster = plan.split,
                    .dependent_launch = true};
  // A part of a GPU may have no room for a cluster. A tile that can be split can be split less.
  while (shape.cluster > 1 &&
         max_active_clusters<fp8_linear_split<C>, kExclusiveBytes>(call, shape) == 0) {
    shape.cluster /= 2;
    shape.grid.x /= 2;
    params.split = Divisor(shape.cluster);
  }
  launch<fp8_linear_split<C>, kExclusiveBytes>(call, shape, params);
}

template <class T, bool kShort>
void launch_one_group(const Call& call, const Product& product, const Plan& plan) {
  if (plan.width == 32) return launch_tiles<Config<T, 1, 32, kShort>>(call, product, plan);
  if (plan.width == 64) return launch_tiles<Config<T, 1, 64, kShort>>(call, product, plan);
  if (plan.width == 96) return launch_tiles<Config<T, 1, 96, kShort>>(call, product, plan);
  return launch_tiles<Config<T, 1, 128, kShort>>(call, product, plan);
}

template <class T>
void launch_for(const Call& call, const Product& product, const Plan& plan) {
  if constexpr (sizeof(T) == 1) {
    if (plan.groups == 3) {
      if (plan.width == 64) return launch_tiles<Config<T, 3, 64>>(call, product, plan);
      if (plan.width == 80) return launch_tiles<Config<T, 3, 80>>(call, product, plan);
      if (plan.width == 96) return launch_tiles<Config<T, 3, 96>>(call, product, plan);
      if (plan.width == 112) return launch_tiles<Config<T, 3, 112>>(call, product, plan);
      return launch_tiles<Config<T, 3, 128>>(call, product, plan);
    }
    if (plan.groups == 2) {
      if (plan.width == 64) return launch_tiles<Config<T, 2, 64>>(call, product, plan);
      if (plan.width == 96) return launch_tiles<Config<T, 2, 96>>(call, product, plan);
      return launch_tiles<Config<T, 2, 128>>(call, product, plan);
    }
  } else if (plan.tile_rows <= kShortRows) {
    return launch_one_group<T, true>(call, product, plan);
  }
  launch_one_group<T, false>(call, product, plan);
}

}  // namespace hopkern::gemm::split
