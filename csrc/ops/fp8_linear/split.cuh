// The kernel for few rows: one tile for each cluster, whose blocks split K between them.
#pragma once

#include "ops/fp8_linear/accumulate.cuh"
#include "ops/fp8_linear/epilogue.cuh"
#include "ops/fp8_linear/split_output.cuh"
#include "sm90/launch.cuh"
#include "sm90/pipeline.cuh"

namespace hopkern::fp8::split {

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
  uint16_t* out;
  int64_t out_stride;
  bool half_out;
  ScalePair block_scales;
  Epilogue epilogue;
  Quantization side_output;
};

template <class T, int kTileGroups, int kTileWidth>
struct Config {
  using Input = T;
  static constexpr bool kQuantizes = sizeof(T) == 2;
  static constexpr int kRows = kTileGroups * kGroupRows;
  static constexpr int kWidth = kTileWidth;
  static constexpr int kConsumers = kTileGroups * kWarpgroup;
  static constexpr int kThreads = kConsumers + (kQuantizes ? 2 : 1) * kWarp;
  // Two blocks on an SM let the next launch prefetch its weights while this one works.
  static constexpr int kResident = kTileGroups == 1 || (kWidth <= 64 && !kQuantizes) ? 2 : 1;
  static constexpr int kSharedBytes = (228 / kResident - 1) * 1024;

  struct Stage {
    BlockTile<T, kRows> x;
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
    channel = params.row_tiles.quotient(tile) * params.tile_channels;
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

// A place in the ring. The buffers are rotated so that the last block of K lands in the last one.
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

// All that is safe while the previous kernel runs, since it may be writing any operand.
HOPKERN_DEVICE void prefetch_weights(const Params& params, const Work& work) {
  constexpr int kMostBlocks = 16;  // so that a wave of blocks does not overrun L2
  const int blocks = lesser(work.blocks, kMostBlocks);
  for (int i = work.row_tile; i < blocks; i += params.row_tiles.value) {
    tma_prefetch(params.weight, (work.block + i) * kBlock, work.channel);
  }
}

HOPKERN_DEVICE void prefetch_scales(const Params& params, const Work& work) {
  const int index = lesser(static_cast<int>(threadIdx.x), params.tile_channels - 1);
  const int channel = lesser(work.channel + index, params.extents.channels - 1);
  const ScalePair& scales = params.epilogue.scales;
  const Scales& block_scales = params.block_scales.weight;
  if (params.epilogue.bias != nullptr) prefetch_line(bias_address(params.epilogue, channel));
  if (index == 0 && scales.input.data != nullptr) prefetch_line(scales.input.at(work.row));
  if (scales.weight.data != nullptr) {
    prefetch_line(scales.weight.at(channel));
  } else if (index < work.blocks) {
    prefetch_line(block_scales.at(channel / kBlock, work.block + index));
  }
}

// Returns when every stage but the last is free for good.
template <class C>
HOPKERN_DEVICE void produce(const Params& params, const Work& work, typename C::Shared& shared) {
  using X = decltype(C::Stage::x);
  const int bytes = (params.tile_rows * sizeof(typename C::Input) + params.tile_channels) * kBlock;
  prefetch_map(params.x);
  prefetch_weights(params, work);
  Place<C::kStages> place(work.blocks);
#pragma unroll 1
  for (int i = 0; i < work.blocks; ++i, place.advance()) {
    const int column = (work.block + i) * kBlock;
    auto& stage = shared.stages[place.buffer];
    Barrier& full = shared.pipeline.acquire(place);
    full.arrive_expecting(bytes);
    if (i == 0) wait_for_previous_grid();
    tma_load(stage.weight.panel(0), full, params.weight, column, work.channel);
#pragma unroll
    for (int panel = 0; panel < X::kPanels; ++panel) {
      tma_load(stage.x.panel(panel), full, params.x, column + panel * X::kPanelColumns, work.row);
    }
  }
  if (const int i = work.blocks - 2; i >= 0) {
    shared.pipeline.empty[i % C::kStages].wait(i / C::kStages % 2);
  }
}

// Sums this block's part of K. `row` is the thread's upper one in the tile.
template <class C, class Out, bool kBlockScales>
HOPKERN_DEVICE void sum_blocks(const Params& params, const Work& work, typename C::Shared& shared,
                               int row, Accumulator<C::kWidth>& sum) {
  using X = decltype(C::Stage::x);
  const int group_row = C::kRows > kGroupRows ? warpgroup_index() * kGroupRows : 0;
  const float* row_scales = &shared.tables.row_scales[row];
  const float2 multiplier{multiplier_for(row_scales[0]), multiplier_for(row_scales[8])};
  BlockScales scales;
  if constexpr (kBlockScales) {
    scales = {params.block_scales, params.extents, work.row + row, work.channel, work.block};
  }
  Place<C::kStages> place(work.blocks);
  Accumulator<C::kWidth> part;
  part.fill(0.0F);
#pragma unroll 1
  for (int i = 0; i < work.blocks; ++i, place.advance()) {
    auto& [x, weight] = shared.stages[place.buffer];
    const float2 scale =
        kBlockScales ? scales.next(params.block_scales, i + 1 < work.blocks) : float2{1.0F, 1.0F};
    const auto release = [&] {
      if (lane_index() == 0) shared.pipeline.release(place);
    };
    shared.pipeline.wait(place);
    if constexpr (C::kQuantizes) {
      accumulate_block<Out>(sum, part, QuantizedRows<X>{x, row, multiplier}, weight.operand(),
                            scale, release);
    } else {
      accumulate_block<Out>(sum, part, StoredRows<X>{x, group_row}, weight.operand(), scale,
                            release);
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
  if (params.half_out) {
    to.store(narrow<Half>(sum), params.out, params.out_stride);
  } else {
    to.store(narrow<BFloat16>(sum), params.out, params.out_stride);
  }
}

template <class C>
HOPKERN_DEVICE void consume(const Params& params, const Work& work, typename C::Shared& shared) {
  const int split = params.split.value;
  const int plain_row = static_cast<int>(threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4);
  const int row = C::kQuantizes ? interleaved_row(plain_row) : plain_row;
  const int channel = work.rank * params.split.quotient(C::kWidth);
  const Destination to((work.row + row) * params.out_stride + work.channel + channel,
                       work.rows - row, work.channels - channel);
  if (split > 1) cluster_arrive_relaxed();
  prefetch_scales(params, work);
  wait_for_previous_grid();

  // These loads take no longer than the first stage does.
  shared.tables.fill(params.epilogue, params.extents, work.row, work.channel,
                     static_cast<int>(threadIdx.x));
  named_sync(1, C::kConsumers);

  Accumulator<C::kWidth> sum;
  sum.fill(0.0F);
  const auto& [x_scales, weight_scales] = params.block_scales;
  if (params.half_out) {
    sum_blocks<C, Half, !C::kQuantizes>(params, work, shared, row, sum);
  } else if (C::kQuantizes || (x_scales.data == nullptr && weight_scales.data == nullptr)) {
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
  } else {
    finish<C, 4>(params, work, shared, row, to, sum);
  }
}

// This block's share of the quantized copy of x, from global memory and off the product's path.
template <class T>
HOPKERN_DEVICE void write_side_output(const Quantization& job) {
  constexpr int kBatch = 4;
  wait_for_previous_grid();
#pragma unroll 1
  for (int64_t first = int64_t{kBatch} * blockIdx.x; first < count_segments(job);
       first += int64_t{kBatch} * gridDim.x) {
    quantize_segments<T, kBatch>(job, static_cast<int>(first));
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    fp8_linear_split(const __grid_constant__ Params params) {
  static_assert(sizeof(typename C::Shared) <= C::kSharedBytes);
  auto& shared = dynamic_shared<typename C::Shared>();
  const Work work(params);
  constexpr int kConsumerWarps = C::kConsumers / kWarp;
  release_next_grid();
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, kConsumerWarps);
    // A warp sends its 16 rows if any of them is part of the output.
    const int values = round_up(work.rows, 16) * params.split.quotient(C::kWidth);
    shared.gathered.init(1);
    shared.gathered.arrive_expecting((params.split.value - 1) * values * sizeof(float));
    fence_barrier_init();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    consume<C>(params, work, shared);
    return;
  }
  // The cluster's barrier says that every block has room for partial sums.
  if (warp == kConsumerWarps && work.blocks > 0 && elect_one()) produce<C>(params, work, shared);
  __syncwarp();
  if (params.split.value > 1) cluster_arrive_relaxed();
  if constexpr (C::kQuantizes) {
    if (warp > kConsumerWarps) write_side_output<typename C::Input>(params.side_output);
  }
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
                .out = static_cast<uint16_t*>(product.out.data),
                .out_stride = product.out.stride(0),
                .half_out = product.out.dtype == DType::kFloat16,
                .block_scales = product.block_scales,
                .epilogue = product.epilogue,
                .side_output = product.side_output};
  if (extents.depth > 0) {
    params.x = tensor_map(product.x, {plan.tile_rows, decltype(C::Stage::x)::kPanelColumns});
    params.weight = tensor_map(product.weight, {plan.tile_channels, kBlock});
  }
  const int64_t tiles = int64_t{row_tiles} * ceil_div(extents.channels, plan.tile_channels);
  const LaunchShape shape{
      .grid = {tiles * plan.split}, .threads = C::kThreads, .cluster = plan.split, .overlap = true};
  launch<fp8_linear_split<C>, C::kSharedBytes>(call, shape, params);
}

template <class T>
void launch_for(const Call& call, const Product& product, const Plan& plan) {
  if (plan.groups == 2) {
    if (plan.width == 64) return launch_tiles<Config<T, 2, 64>>(call, product, plan);
    if (plan.width == 96) return launch_tiles<Config<T, 2, 96>>(call, product, plan);
    return launch_tiles<Config<T, 2, 128>>(call, product, plan);
  }
  if (plan.width == 32) return launch_tiles<Config<T, 1, 32>>(call, product, plan);
  if (plan.width == 64) return launch_tiles<Config<T, 1, 64>>(call, product, plan);
  if (plan.width == 96) return launch_tiles<Config<T, 1, 96>>(call, product, plan);
  return launch_tiles<Config<T, 1, 128>>(call, product, plan);
}

}  // namespace hopkern::fp8::split
