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

// The warps that serve the epilogue. One of their threads speaks to TMA.
template <class C>
class Server {
 public:
  HOPKERN_DEVICE Server(const Params& params, Shared<C>& shared)
      : params_(params), shared_(shared), roles_(params) {}

  HOPKERN_DEVICE void run() {
    wait_for_previous_grid();
    release_next_grid();  // any sooner, and the next launch's weight might not be settled
    if (roles_.ping_pong) {
      for_each_tile(params_, [&](const Tile& tile) { serve_in_ping_pong(tile); }, -1);
    } else {
      for_each_tile(params_, [&](const Tile& tile) { serve(tile); });
    }
    if (thread() == 0) wait_stores();
  }

 private:
  HOPKERN_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kServers); }

  HOPKERN_DEVICE void serve(const Tile& tile) {
#pragma unroll 1
    for (int pass = 0; pass < C::kPasses; ++pass) {
      prepare_slots(tile, pass);
      if (pass == 0) fill_tables(tile);
      shared_.epilogue.full[roles_.barrier(tile, pass)].arrive();
      store_slots(tile, pass);
    }
  }

  // The next tile gets its tables a turn ahead, and each slot as soon as this one has left it. So
  // where epilogues take longer than products, the two warpgroups' overlap.
  HOPKERN_DEVICE void serve_in_ping_pong(const Tile& tile) {
    const bool has_next = tile.is_rehearsal() || !tile.is_last;
    const Tile next = tile_at(params_, tile.turn + has_next);
    if (tile.turn == 0) named_sync(kRehearsed, kWarpgroup + kServers);
    if (has_next) fill_tables(next);
#pragma unroll 1
    for (int pass = 0; pass < C::kPasses; ++pass) {
      if (!tile.is_rehearsal()) store_slots(tile, pass);
      if (!has_next) continue;
      prepare_slots(next, pass);
      shared_.epilogue.full[roles_.barrier(next, pass)].arrive();
    }
  }

  // Calls visit(place, column, row) for each TMA box of a pass.
  template <class Visit>
  HOPKERN_DEVICE void for_each_box(const Tile& tile, int pass, Visit visit) {
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < roles_.warpgroups(); ++warpgroup) {
      C::for_each_box(params_, shared_.slot(params_, roles_.slot(warpgroup, pass)), tile,
                      roles_.group(warpgroup, pass), visit);
    }
  }

  HOPKERN_DEVICE void prepare_slots(const Tile& tile, int pass) {
    if (thread() != 0) return;
    wait_stores();
    if (params_.residual_bytes == 0) return;
    Barrier& ready = shared_.epilogue.full[roles_.barrier(tile, pass)];
    for_each_box(tile, pass, [&](void* place, int column, int row) {
      ready.expect(params_.residual_bytes);
      tma_load(Eviction::kFirst, place, ready, params_.residual, column, row);
    });
  }

  HOPKERN_DEVICE void fill_tables(const Tile& tile) {
    const Tiling& tiling = params_.tiling;
#pragma unroll 1
    for (int i = thread(); i < C::table_size(tiling); i += kServers) {
      typename C::Tables::Entry(params_.factors, params_.output, tiling, tile.row, tile.channel, i)
          .fill(shared_.tables, params_.factors, params_.output, tiling.tile_channels,
                roles_.ping_pong && tile.turn % 2 == 1);
    }
    const bool is_late = params_.residual_bytes == 0 || C::kPasses > 1 || roles_.ping_pong;
    if (params_.output.residual != nullptr && is_late) prefetch_residual(params_, tile, thread());
  }

  HOPKERN_DEVICE void store_slots(const Tile& tile, int pass) {
    shared_.epilogue.empty[roles_.barrier(tile, pass)].wait(roles_.parity(tile));
    if (!params_.stages_output || thread() != 0) return;
    for_each_box(tile, pass, [&](void* place, int column, int row) {
      tma_store(place, params_.out, column, row);
    });
    commit_stores();
  }

  const Params& params_;
  Shared<C>& shared_;
  Roles<C> roles_;
};

template <class C>
HOPKERN_DEVICE void consume(const Params& params, Shared<C>& shared) {
  const Roles<C> roles(params);
  const int warpgroup = warpgroup_index();
  Reader<C> reader(params, shared, roles.group(warpgroup, 0));
  // As a call, this would serialise wgmma.
  const auto visit = [&](const Tile& tile) __attribute__((always_inline)) {
    if (roles.ping_pong && tile.turn > 0) reader.skip_tile();
    reader.begin_tile(tile);
    C::consume_tile(params, shared, reader, tile, warpgroup);
  };
  if (!C::kSwapped) wait_for_previous_grid();
  // A spare warpgroup steps from its rehearsal past all the tiles.
  const bool is_spare = C::kHasSpare && warpgroup >= roles.warpgroups();
  for_each_tile(params, visit,
                is_spare          ? -1
                : roles.ping_pong ? -warpgroup
                                  : 0,
                is_spare          ? params.order.count() / params.clusters + 2
                : roles.ping_pong ? 2
                                  : 1);
}

template <class C>
__global__ void __launch_bounds__((C::kWarpgroups + 1) * kWarpgroup, 1)
    linear_persistent(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= SharedLayout::header_bytes(C::kCoarse));
  auto& shared = dynamic_shared<Shared<C>>();
  const Cluster& cluster = params.tiling.cluster;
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
    consume(params, shared);
  } else {
    if constexpr (C::kWarpgroups > 1) shrink_registers<C::kWarpgroups == 2 ? 40 : 32>();
    if (helper == 0) produce_weight(params, shared);
    if (helper == 1) produce_x(params, shared);
    if (helper >= 2) Server<C>(params, shared).run();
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
      .settled = product.settled,
      .dtype = product.weight.dtype,
      .output = product.output,
      .factors = product.factors,
      .block_scales = product.block_scales};
  if (C::kHasSpare && plan.warpgroups() < C::kWarpgroups) {  // which has a slot to rehearse in
    SharedLayout& layout = params.layout;
    layout.first_stage += layout.slot_bytes;
    layout.stages =
        std::min(layout.stages, (kMaxSharedBytes - layout.first_stage) / layout.stage_bytes);
  }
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
