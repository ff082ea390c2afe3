// The kernel for many rows: blocks walk over the tiles.
//
// wgmma's first operand comes in 64s, and its second in 8s. Swapped, the weight is the first, so a
// tile can fit any number of x's rows. The sums are then transposed.
#pragma once

#include <algorithm>
#include <numeric>

#include "arch/sm90/pipeline.cuh"
#include "gpu/launch.cuh"
#include "ops/linear/sm90/accumulate.cuh"
#include "ops/linear/sm90/epilogue.cuh"

namespace hopkern::gemm::persistent {

using namespace sm90;

inline constexpr int kTableThreads = 2 * kWarp;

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

// Swapped tiles take no block scales.
template <class T, int kGroups, int kTileWidth, bool kIsSwapped>
struct Config {
  using Out = T;
  static constexpr bool kSwapped = kIsSwapped;
  static constexpr int kHeight = kGroups * kGroupRows;  // of the sums
  static constexpr int kWidth = kTileWidth;
  static constexpr int kRows = kSwapped ? kWidth : kHeight;
  static constexpr int kChannels = kSwapped ? kHeight : kWidth;
  static constexpr int kConsumers = kGroups == 4 ? 2 : kGroups;  // warpgroups
  static constexpr int kPasses = kGroups / kConsumers;           // each takes its rows 64 at a time
  static constexpr int kConsumerWarps = kConsumers * kWarpgroup / kWarp;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;

  struct Stage {
    BlockTile<Float8, kRows> x;
    BlockTile<Float8, kChannels> weight;

    // `row` is the first of 64 rows of the sums.
    HOPKERN_DEVICE auto first(int row) {
      if constexpr (kSwapped) {
        return weight.operand(row);
      } else {
        return x.operand(row);
      }
    }

    HOPKERN_DEVICE auto second() {
      if constexpr (kSwapped) {
        return x.operand();
      } else {
        return weight.operand();
      }
    }
  };

  // Its panels are as wide as divides the tile. stmatrix writes 16 columns of the sums at a time.
  using OutTile = std::conditional_t<
      kSwapped, SharedTile<Out, round_up(kWidth, 16), kGroupRows>,
      SharedTile<Out, kGroupRows, round_up(kWidth, 16), 2 * std::gcd(round_up(kWidth, 16), 64)>>;
  static constexpr int kStages =
      (kMaxSharedBytes - kConsumers * sizeof(OutTile) - 3072) / sizeof(Stage);

  struct Shared {
    Stage stages[kStages];
    OutTile out[kConsumers];
    EpilogueTables<kRows, kChannels> tables;
    Pipeline<kStages> operands;
    Pipeline<1> table_pipeline;
  };
};

// Calls visit(row, channel) for each of this block's tiles.
template <class C, class Visitor>
HOPKERN_DEVICE void for_each_tile(const Params& params, Visitor visit) {
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x); index < params.order.count();
       index += static_cast<int>(gridDim.x)) {
    const TileOrder::Tile tile = params.order[index];
    visit(first_row(params.extents, tile.row, C::kRows),
          first_channel(params.extents, tile.column, C::kChannels));
  }
}

// Calls visit(place, row, channel, block) for each block of K in each of this block's tiles.
template <class C, class Visitor>
HOPKERN_DEVICE void for_each_block(const Params& params, Visitor visit) {
  Cursor<C::kStages> place;
  for_each_tile<C>(params, [&](int row, int channel) {
#pragma unroll 1
    for (int block = 0; block < params.blocks; ++block, place.advance()) {
      visit(place, row, channel, block);
    }
  });
}

// Each operand has a thread of its own. One could not issue both as fast as small tiles use them.
template <class C>
HOPKERN_DEVICE void load_weight(const Params& params, typename C::Shared& shared) {
  constexpr Eviction kEviction = C::kSwapped ? Eviction::kFirst : Eviction::kNormal;
  for_each_block<C>(params, [&](Cursor<C::kStages> place, int, int channel, int block) {
    Barrier& full = shared.operands.acquire(place);
    full.arrive_expecting(C::kChannels * kBlock);
    tma_load(kEviction, shared.stages[place.stage].weight.panel(0), full, params.weight,
             block * kBlock, channel);
  });
}

template <class C>
HOPKERN_DEVICE void load_x(const Params& params, typename C::Shared& shared) {
  const int bytes = lesser(C::kRows, params.extents.rows) * kBlock;
  for_each_block<C>(params, [&](Cursor<C::kStages> place, int row, int, int block) {
    Barrier& full = shared.operands.acquire(place);
    full.arrive_expecting(bytes);
    tma_load(shared.stages[place.stage].x.panel(0), full, params.x, block * kBlock, row);
  });
}

template <class C>
HOPKERN_DEVICE void load_tables(const Params& params, typename C::Shared& shared) {
  Cursor<1> place;
  for_each_tile<C>(params, [&](int row, int channel) {
    Barrier& full = shared.table_pipeline.acquire(place);
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x % kTableThreads);
         index < greater(C::kHeight, C::kWidth); index += kTableThreads) {
      shared.tables.fill(params.epilogue, params.extents, row, channel, index);
    }
    full.arrive();
    place.advance();
  });
}

// Each warp stages and stores its own 16 rows. `group_row` is the warpgroup's first in the tile.
template <class C>
HOPKERN_DEVICE void store_rows(const Params& params, typename C::Shared& shared,
                               Accumulator<C::kWidth>& sum, int group_row, int row, int channel) {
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

// A warpgroup stages its 64 channels of every row, and one thread stores them.
template <class C>
HOPKERN_DEVICE void store_swapped(const Params& params, typename C::Shared& shared,
                                  Accumulator<C::kWidth>& sum, int group_channel, int row,
                                  int channel) {
  apply_swapped_epilogue(sum, shared.tables, group_channel + sum.row(0),
                         params.epilogue.activation);
  Fragment<typename C::Out, C::OutTile::kRows> pairs{};
#pragma unroll
  for (int i = 0; i < sum.kSize / 2; ++i)
    pairs.values[i] = pack<typename C::Out>(sum[2 * i], sum[2 * i + 1]);
  const int group = warpgroup_index();
  const bool leads = threadIdx.x % kWarpgroup == 0;
  if (leads) wait_stores();
  __syncwarp();
  named_sync(1 + group, kWarpgroup);
  store<true>(shared.out[group], pairs);
  fence_async_shared();
  named_sync(1 + group, kWarpgroup);
  if (leads) {
    tma_store(shared.out[group].panel(0), params.out, channel + group_channel, row);
    commit_stores();
  }
  __syncwarp();
}

// A consumer's end of the pipeline. It may fetch the next stage before it releases the last.
template <class C>
struct Reader {
  HOPKERN_DEVICE int left() const { return blocks_left; }

  HOPKERN_DEVICE auto fetch() {
    --blocks_left;
    auto& stage = shared.stages[fetched.stage];
    shared.operands.wait(fetched);
    fetched.advance();
    return Block{stage.first(group_row), stage.second(), float2{1.0F, 1.0F}};
  }

  HOPKERN_DEVICE void release() {
    shared.operands.release(released);
    released.advance();
  }

  typename C::Shared& shared;
  int group_row;  // the warpgroup's first in the tile
  int blocks_left = 0;
  Cursor<C::kStages> fetched;
  Cursor<C::kStages> released;
};

template <class C>
HOPKERN_DEVICE void sum_blocks(const Params& params, Reader<C>& reader, int row, int channel,
                               Accumulator<C::kWidth> (&sums)[C::kPasses]) {
  constexpr int kPasses = C::kPasses;
  const int group_row = reader.group_row;
  Accumulator<C::kWidth> part;
  BlockScales scales[kPasses];
  part.fill(0.0F);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if constexpr (!C::kSwapped)
      scales[pass] = {params.block_scales, params.extents,
                      row + group_row + pass * kGroupRows + part.row(0), channel, 0};
  }
#pragma unroll 1
  for (int block = 0; block < params.blocks; ++block) {
    auto& stage = reader.shared.stages[reader.released.stage];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float2 scale = !C::kSwapped
                               ? scales[pass].next(params.block_scales, block + 1 < params.blocks)
                               : float2{1.0F, 1.0F};
      if (pass == 0) reader.shared.operands.wait(reader.released);
      const auto release = [&] { pass == kPasses - 1 ? reader.release() : void(); };
      accumulate_block<typename C::Out>(sums[pass], part,
                                        stage.first(group_row + pass * kGroupRows), stage.second(),
                                        scale, release);
    }
  }
}

template <class C>
HOPKERN_DEVICE void consume(const Params& params, typename C::Shared& shared) {
  Reader<C> reader{shared, warpgroup_index() * C::kPasses * kGroupRows};
  Cursor<1> table_place;
  for_each_tile<C>(params, [&](int row, int channel) {
    Accumulator<C::kWidth> sums[C::kPasses];
#pragma unroll
    for (auto& sum : sums) sum.fill(0.0F);
    // Small tiles leave the registers for two products in flight.
    if constexpr (C::kSwapped && C::kHeight <= 128 && C::kHeight * C::kWidth <= 128 * 128) {
      reader.blocks_left = params.blocks;
      accumulate_overlapped(sums[0], reader);
    } else {
      sum_blocks(params, reader, row, channel, sums);
    }
    shared.table_pipeline.wait(table_place);
#pragma unroll
    for (int pass = 0; pass < C::kPasses; ++pass) {
      const int first = reader.group_row + pass * kGroupRows;
      if constexpr (C::kSwapped) {
        store_swapped<C>(params, shared, sums[pass], first, row, channel);
      } else {
        store_rows<C>(params, shared, sums[pass], first, row, channel);
      }
    }
    shared.table_pipeline.release(table_place);
    table_place.advance();
  });
  if (lane_index() == 0) wait_stores();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    fp8_linear_persistent(const __grid_constant__ Params params) {
  auto& shared = dynamic_shared<typename C::Shared>();
  constexpr int kConsumerWarps = C::kConsumerWarps;
  release_next_grid();
  if (threadIdx.x == 0) {
    prefetch_map(params.x);
    prefetch_map(params.weight);
    prefetch_map(params.out);
    shared.operands.init(2, kConsumerWarps * kWarp);
    shared.table_pipeline.init(kTableThreads, kConsumerWarps * kWarp);
    fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_grid();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    if constexpr (C::kConsumers > 1) grow_registers<C::kConsumers == 2 ? 232 : 160>();
    consume<C>(params, shared);
  } else {
    if constexpr (C::kConsumers > 1) shrink_registers<C::kConsumers == 2 ? 40 : 32>();
    if (warp == kConsumerWarps && elect_one()) load_weight<C>(params, shared);
    if (warp == kConsumerWarps + 1 && elect_one()) load_x<C>(params, shared);
    if (warp >= kConsumerWarps + 2) load_tables<C>(params, shared);
  }
}

template <class C>
void launch_tiles(const Call& call, const Product& product, const Plan& plan) {
  using OutTile = typename C::OutTile;
  constexpr int kRows = C::kRows;
  const Extents extents = extents_of(product);
  const Params params{
      .x = tensor_map(product.x, {std::min(kRows, extents.rows), kBlock}),
      .weight = tensor_map(product.weight, {C::kChannels, kBlock}),
      .out = tensor_map(product.out, {C::kSwapped ? kRows : 16, OutTile::kPanelColumns},
                        OutTile::kSwizzleBytes),
      .extents = extents,
      .order = {ceil_div(extents.rows, kRows), ceil_div(extents.channels, C::kChannels),
                2048 / kRows},
      .blocks = ceil_div(extents.depth, kBlock),
      .block_scales = product.block_scales,
      .epilogue = product.epilogue};
  const LaunchShape shape{.grid = {std::min(call.multiprocessors(), params.order.count())},
                          .threads = C::kThreads,
                          .dependent_launch = plan.overlaps};
  launch<fp8_linear_persistent<C>, sizeof(typename C::Shared)>(call, shape, params);
}

}  // namespace hopkern::gemm::persistent
