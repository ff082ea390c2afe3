// The frame of the kernels for many rows, whose blocks walk over the tiles.
//
// Beside the consumers there is one warp for each operand, since one could not issue both as fast
// as small tiles use them. Two more serve the epilogue: they fill its tables, load the residual
// into the output's slots, and store the slots once the consumers have written them.
//
// A Config gives the tile's shape, `consume_tile`, and `for_each_box`, which maps a slot to TMA.
#pragma once

#include <algorithm>

#include "gpu/launch.cuh"
#include "ops/linear/sm90/epilogue.cuh"
#include "ops/linear/sm90/persistent_pipeline.cuh"

namespace hopkern::gemm::persistent {

// For the part of the residual that is read only when the epilogue needs it.
HOPKERN_DEVICE void prefetch_residual(const Params& params, const Tile& tile, int thread) {
  const Output& output = params.output;
  const Tiling& tiling = params.tiling;
  const int channels = lesser(tiling.tile_channels, tiling.channels - tile.channel);
  const int bytes = (channels >> output.gated()) * params.element_bytes;
  const int end = lesser(tile.row + tiling.tile_rows, tiling.rows);
#pragma unroll 1
  for (int row = tile.row + thread; row < end; row += kServers) {
    const int64_t first = row * output.residual_stride + (tile.channel >> output.gated());
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 128) {
      prefetch_line(static_cast<const char*>(output.residual) + first * params.element_bytes +
                    byte);
    }
  }
}

template <class C>
HOPKERN_DEVICE void serve_epilogue(const Params& params, Shared<C>& shared) {
  wait_for_previous_grid();
  const Roles<C> roles(params);
  const int thread = static_cast<int>(threadIdx.x % kServers);
  for_each_tile(params, [&](const Tile& tile) {
    // Calls visit(place, column, row) for each TMA box of a pass.
    const auto for_each_box = [&](int pass, auto visit) {
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < roles.warpgroups(); ++warpgroup) {
        C::for_each_box(params, shared.slot(params, roles.slot(warpgroup, pass)), tile,
                        roles.group(warpgroup, pass), visit);
      }
    };
#pragma unroll 1
    for (int pass = 0; pass < C::kPasses; ++pass) {
      Barrier& ready = shared.epilogue.full[roles.barrier(tile, pass)];
      if (roles.waits_for_slot(pass) && thread == 0) {
        wait_stores();
        const int end = params.residual_bytes == 0 ? 0 : roles.ping_pong ? C::kPasses : pass + 1;
#pragma unroll 1
        for (int each = pass; each < end; ++each) {
          for_each_box(each, [&](void* place, int column, int row) {
            ready.expect(params.residual_bytes);
            tma_load(Eviction::kFirst, place, ready, params.residual, column, row);
          });
        }
      }
      if (pass == 0) {
#pragma unroll 1
        for (int i = thread; i < C::table_size(params.tiling); i += kServers) {
          typename C::Tables::Entry(params.factors, params.output, params.tiling, tile.row,
                                    tile.channel, i)
              .fill(shared.tables, params.factors, params.output);
        }
        const bool is_late = params.residual_bytes == 0 || (C::kPasses > 1 && !roles.ping_pong);
        if (params.output.residual != nullptr && is_late) prefetch_residual(params, tile, thread);
      }
      ready.arrive();
      shared.epilogue.empty[roles.barrier(tile, pass)].wait(roles.parity(tile));
      if (params.stages_output && thread == 0) {
        for_each_box(pass, [&](void* place, int column, int row) {
          tma_store(place, params.out, column, row);
        });
        commit_stores();
      }
    }
  });
  if (thread == 0) wait_stores();
}

template <class C>
HOPKERN_DEVICE void consume(const Params& params, Shared<C>& shared) {
  const Roles<C> roles(params);
  const int warpgroup = warpgroup_index();
  Reader<C> reader(params, shared, roles.group(warpgroup, 0));
  // As a call, this would serialise wgmma.
  const auto visit = [&](const Tile& tile) __attribute__((always_inline)) {
    if (roles.ping_pong && tile.turn > 0) reader.skip_tile();
    reader.begin_tile();
    C::consume_tile(params, shared, reader, tile, warpgroup);
  };
  for_each_tile(params, visit, roles.ping_pong ? warpgroup : 0, roles.ping_pong ? 2 : 1);
}

template <class C>
__global__ void __launch_bounds__((C::kWarpgroups + 1) * kWarpgroup, 1)
    linear_persistent(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= SharedLayout::header_bytes(C::kCoarse));
  auto& shared = dynamic_shared<Shared<C>>();
  const Cluster& cluster = params.tiling.cluster;
  release_next_grid();
  const int readers = Roles<C>(params).warpgroups() * kWarpgroup;
  if (threadIdx.x == 0) {
#pragma unroll
    for (Barrier& full : shared.operands.full) full.init(2);
    fence_barrier_init();
  } else if (threadIdx.x == 3 * kWarp) {
#pragma unroll
    for (Barrier& empty : shared.operands.empty) empty.init(Member::releases(cluster, readers));
    fence_barrier_init();
  } else if (threadIdx.x == kWarp) {
    shared.epilogue.init(kServers, readers);
    fence_barrier_init();
  } else if (threadIdx.x == 2 * kWarp) {
    prefetch_map(params.operands.weight);
    prefetch_map(params.operands.x);
    if (params.stages_output) prefetch_map(params.out);
  }
  __syncthreads();
  if (cluster.tiles() > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  const int helper = warp_index() - C::kWarpgroups * kWarpgroup / kWarp;
  if (helper < 0) {
    if constexpr (C::kWarpgroups > 1) grow_registers<C::kWarpgroups == 2 ? 232 : 160>();
    wait_for_previous_grid();
    consume(params, shared);
  } else {
    if constexpr (C::kWarpgroups > 1) shrink_registers<C::kWarpgroups == 2 ? 40 : 32>();
    if (helper == 0) produce_weight(params, shared);
    if (helper == 1) produce_x(params, shared);
    if (helper >= 2) serve_epilogue(params, shared);
  }
}

// `box` is that of a slot's stores, or empty if the consumers store the output themselves.
template <class C>
void launch_tiles(const Call& call, const Product& product, const Plan& plan,
                  std::initializer_list<int> box) {
  constexpr int kBandRows = 2048;
  const Cluster& cluster = plan.cluster;
  Params params{
      .operands = {product, plan},
      .tiling = {product, plan},
      .order = {row_clusters(product.problem, plan), channel_clusters(product.problem, plan),
                kBandRows / (plan.tile_rows * cluster.rows)},
      .layout = SharedLayout(plan),
      .element_bytes = size_of(product.out.dtype),
      .stages_output = box.size() > 0,
      .ping_pong = plan.ping_pong,
      .dtype = product.weight.dtype,
      .output = product.output,
      .factors = product.factors,
      .block_scales = product.block_scales};
  if (params.stages_output) {
    const int row_bytes = box.begin()[1] * params.element_bytes;
    params.out = tensor_map(product.out, box, row_bytes);
    if (C::kSwapped && product.output.residual != nullptr) {
      params.residual = tensor_map(product.residual, box, row_bytes);
      params.residual_bytes = box.begin()[0] * row_bytes;
    }
  }
  LaunchShape shape{.threads = (C::kWarpgroups + 1) * kWarpgroup,
                    .shared_bytes = kMaxSharedBytes,
                    .cluster = cluster.size(),
                    .dependent_launch = plan.overlaps};
  const int room = shape.cluster == 1
                       ? call.multiprocessors()
                       : max_active_clusters<linear_persistent<C>, kMaxSharedBytes>(call, shape);
  params.clusters = std::min(room, params.order.count());
  shape.grid = {params.clusters * shape.cluster};
  launch<linear_persistent<C>, kMaxSharedBytes>(call, shape, params);
}

}  // namespace hopkern::gemm::persistent
