// The kernel for many rows: each pair of blocks walks over pairs of tiles, and shares their x.
#include <algorithm>

#include "ops/fp8_linear/accumulate.cuh"
#include "ops/fp8_linear/epilogue.cuh"
#include "sm90/launch.cuh"
#include "sm90/pipeline.cuh"

namespace hopkern::fp8 {
namespace {

using namespace sm90;

constexpr int kPair = 2;
constexpr int kPasses = 2;  // each of the two consumers multiplies its rows 64 at a time
constexpr int kRows = 2 * kPasses * kGroupRows;
constexpr int kWidth = 128;
constexpr int kStages = 4;
constexpr int kConsumerWarps = 2 * kWarpgroup / kWarp;
constexpr int kThreads = 3 * kWarpgroup;

struct Params {
  TensorMap x;
  TensorMap weight;
  TensorMap out;
  Extents extents;
  TileOrder order;
  int blocks;  // along K
  ScalePair block_scales;
  Epilogue epilogue;
};

template <class T, bool kWithBlockScales>
struct Config {
  using Out = T;
  static constexpr bool kBlockScales = kWithBlockScales;

  struct Stage {
    BlockTile<Float8, kRows> x;
    BlockTile<Float8, kWidth> weight;
  };

  struct Shared {
    Stage stages[kStages];
    SharedTile<Out, kGroupRows, kWidth> out[2];
    EpilogueTables<kRows, kWidth> tables;
    Pipeline<kStages> operands;
    Pipeline<1> table_pipeline;
  };
};

// Calls visit(row, channel) for each of this block's tiles.
template <class Visitor>
HOPKERN_DEVICE void for_each_tile(const Params& params, Visitor visit) {
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x / kPair); index < params.order.count();
       index += static_cast<int>(gridDim.x / kPair)) {
    const TileOrder::Tile tile = params.order[index];
    visit(tile.row * kRows, (tile.column * kPair + cluster_rank()) * kWidth);
  }
}

template <class C>
HOPKERN_DEVICE void load_operands(const Params& params, typename C::Shared& shared) {
  const int half = cluster_rank() * kRows / kPair;
  Cursor<kStages> place;
  for_each_tile(params, [&](int row, int channel) {
#pragma unroll 1
    for (int block = 0; block < params.blocks; ++block, place.advance()) {
      auto& stage = shared.stages[place.stage];
      Barrier& full = shared.operands.acquire(place);
      full.arrive_expecting(sizeof(stage));
      tma_load(stage.weight.panel(0), full, params.weight, block * kBlock, channel);
      tma_multicast(0b11, stage.x.panel(0, half), full, params.x, block * kBlock, row + half);
    }
  });
}

template <class C>
HOPKERN_DEVICE void load_tables(const Params& params, typename C::Shared& shared) {
  Cursor<1> place;
  for_each_tile(params, [&](int row, int channel) {
    Barrier& full = shared.table_pipeline.acquire(place);
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x % (2 * kWarp)); index < kRows;
         index += 2 * kWarp) {
      shared.tables.fill(params.epilogue, params.extents, row, channel, index);
    }
    full.arrive();
    place.advance();
  });
}

// Each warp stages and stores its own 16 rows. `group_row` is the warpgroup's first in the tile.
template <class C>
HOPKERN_DEVICE void store_rows(const Params& params, typename C::Shared& shared,
                               Accumulator<kWidth>& sum, int group_row, int row, int channel) {
  apply_epilogue(sum, shared.tables, group_row + sum.row(0), 0, params.epilogue.activation);
  auto& staging = shared.out[warpgroup_index()];
  if (lane_index() == 0) wait_stores();
  __syncwarp();
  store(staging, narrow<typename C::Out>(sum));
  fence_async_shared();
  __syncwarp();
  const int warp_row = warp_index() % 4 * 16;
  if (lane_index() == 0) {
#pragma unroll
    for (int panel = 0; panel < staging.kPanels; ++panel) {
      tma_store(staging.panel(panel, warp_row), params.out, channel + panel * staging.kPanelColumns,
                row + group_row + warp_row);
    }
    commit_stores();
  }
  __syncwarp();
}

template <class C>
HOPKERN_DEVICE void consume(const Params& params, typename C::Shared& shared) {
  const int group_row = warpgroup_index() * kPasses * kGroupRows;
  Cursor<kStages> place;
  Cursor<1> table_place;
  for_each_tile(params, [&](int row, int channel) {
    Accumulator<kWidth> sums[kPasses];
    Accumulator<kWidth> part;
    BlockScales scales[kPasses];
    part.fill(0.0F);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sums[pass].fill(0.0F);
      if constexpr (C::kBlockScales)
        scales[pass] = {params.block_scales, params.extents,
                        row + group_row + pass * kGroupRows + part.row(0), channel, 0};
    }
#pragma unroll 1
    for (int block = 0; block < params.blocks; ++block, place.advance()) {
      auto& stage = shared.stages[place.stage];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const float2 scale = C::kBlockScales
                                 ? scales[pass].next(params.block_scales, block + 1 < params.blocks)
                                 : float2{1.0F, 1.0F};
        if (pass == 0) shared.operands.wait(place);
        const auto release = [&] {
          if (pass == kPasses - 1 && lane_index() < kPair) {
            shared.operands.empty[place.stage].arrive_at_block(lane_index());
          }
        };
        accumulate_block<typename C::Out>(sums[pass], part,
                                          stage.x.operand(group_row + pass * kGroupRows),
                                          stage.weight.operand(), scale, release);
      }
    }
    shared.table_pipeline.wait(table_place);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      store_rows<C>(params, shared, sums[pass], group_row + pass * kGroupRows, row, channel);
    }
    if (lane_index() == 0) shared.table_pipeline.release(table_place);
    table_place.advance();
  });
  if (lane_index() == 0) wait_stores();
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    fp8_linear_persistent(const __grid_constant__ Params params) {
  auto& shared = dynamic_shared<typename C::Shared>();
  release_next_grid();
  if (threadIdx.x == 0) {
    prefetch_map(params.x);
    prefetch_map(params.weight);
    prefetch_map(params.out);
    shared.operands.init(1, kPair * kConsumerWarps);
    shared.table_pipeline.init(2 * kWarp, kConsumerWarps);
    fence_barrier_init();
  }
  __syncthreads();
  cluster_arrive_relaxed();
  cluster_wait();
  wait_for_previous_grid();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    consume<C>(params, shared);
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps && elect_one()) load_operands<C>(params, shared);
    if (warp >= kConsumerWarps + 2) load_tables<C>(params, shared);
  }
  // The other block may still be arriving at this one's barriers.
  __syncwarp();
  cluster_arrive_relaxed();
  cluster_wait();
}

template <class C>
void launch_tiles(const Call& call, const Product& product) {
  const Extents extents = extents_of(product);
  const Params params{.x = tensor_map(product.x, {kRows / kPair, kBlock}),
                      .weight = tensor_map(product.weight, {kWidth, kBlock}),
                      .out = tensor_map(product.out, {16, 64}),
                      .extents = extents,
                      .order = {ceil_div(extents.rows, kRows),
                                ceil_div(extents.channels, kPair * kWidth), 2048 / kRows},
                      .blocks = ceil_div(extents.depth, kBlock),
                      .block_scales = product.block_scales,
                      .epilogue = product.epilogue};
  const int pairs = std::clamp(call.multiprocessors() / kPair, 1, params.order.count());
  const LaunchShape shape{
      .grid = {pairs * kPair}, .threads = kThreads, .cluster = kPair, .overlap = true};
  launch<fp8_linear_persistent<C>, sizeof(typename C::Shared)>(call, shape, params);
}

}  // namespace

void launch_persistent(const Call& call, const Product& product) {
  if (product.out.dtype == DType::kFloat16) {
    launch_tiles<Config<Half, true>>(call, product);
  } else if (product.block_scales.any()) {
    launch_tiles<Config<BFloat16, true>>(call, product);
  } else {
    launch_tiles<Config<BFloat16, false>>(call, product);
  }
}

}  // namespace hopkern::fp8
