// A 16-bit product x Wᵀ whose epilogue is too heavy to run between two tiles.
//
// Two consumer warpgroups multiply a tile of 128 x 256, and leave it in shared memory, rounded.
// Three helper warps take it from there during the next tile's products, so that costs the tensor
// cores nothing. A cluster's two blocks share the weight's tiles.
//
// An Epilogue has
//   bool is_needed() const;
//   void finish(StagedTile<T>& tile, int first row, int the column tile, wait) const;
// The helpers call `finish` for each consumer's rows. They may read the tile after wait().
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tile.cuh"
#include "gpu/launch.cuh"

namespace hopkern::sm90::staged {

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroup;  // more would cost registers
inline constexpr int kHelpers = kWarpgroup - kWarp;             // beside the producer
inline constexpr int kCluster = 2;
inline constexpr int kOwnRows = 64;  // of a consumer
inline constexpr int kRows = kConsumers * kOwnRows;
inline constexpr int kHalf = 128;  // of a tile's columns
inline constexpr int kDepth = 64;
inline constexpr int kStages = 3;  // as many as fit beside the results
inline constexpr int kBand = 8;  // clusters down a band of rows: a wave's tiles then form a square

template <class T>
using StagedTile = SharedTile<T, kOwnRows, 2 * kHalf>;

// Tile i takes kHalf of the weight's rows from i * step on, and kHalf from `gap` rows further on.
struct Columns {
  int tiles, step, gap;
};

struct Product {
  TensorMap x, weight;
  Columns columns;
  int row_tiles;  // of clusters
  int depth, clusters;
};

template <class Epilogue>
struct Params {
  Product product;
  Epilogue epilogue;
};

template <class T>
struct Shared {
  struct {
    SharedTile<T, kRows, kDepth> x;
    SharedTile<T, 2 * kHalf, kDepth> weight;
  } stages[kStages];
  StagedTile<T> results[kConsumers];
  Pipeline<kStages> operands;
  Pipeline<1> handover[kConsumers];
};

// Calls visit(first row, the column tile) for each of this block's tiles.
template <class Visit>
HOPKERN_DEVICE void for_tiles(const Product& p, Visit visit) {
  const int block = static_cast<int>(blockIdx.x), per_band = kBand * p.columns.tiles;
#pragma unroll 1
  for (int tile = block / kCluster; tile < p.row_tiles * p.columns.tiles; tile += p.clusters) {
    const int top = tile / per_band * kBand, within = tile % per_band;
    const int height = lesser(kBand, p.row_tiles - top);
    visit(((top + within % height) * kCluster + block % kCluster) * kRows, within / height);
  }
}

template <class T>
HOPKERN_DEVICE void produce(const Product& p, Shared<T>& shared) {
  const int rank = cluster_rank();
  Cursor<kStages> cursor;
  for_tiles(p, [&](int row, int tile) {
#pragma unroll 1
    for (int column = 0; column < p.depth; column += kDepth, cursor.advance()) {
      auto& stage = shared.stages[cursor.stage];
      Barrier& landed = shared.operands.acquire(cursor);
      landed.arrive_expecting(sizeof(stage));
      tma_multicast((1 << kCluster) - 1, Eviction::kNormal, stage.weight.panel(0, rank * kHalf),
                    landed, p.weight, column, tile * p.columns.step + rank * p.columns.gap);
      tma_load(stage.x.panel(0), landed, p.x, column, row);
    }
  });
  // The other block's last releases must find this one alive.
#pragma unroll 1
  for (int i = 0; i < kStages; ++i, cursor.advance()) shared.operands.acquire(cursor);
}

template <class T>
HOPKERN_DEVICE void consume(const Product& p, Shared<T>& shared, int consumer) {
  Cursor<kStages> cursor;
  Cursor<1> turn;
  const int other = cluster_rank() ^ 1;
  const auto release = [&](int stage) {
    shared.operands.empty[stage].arrive();
    if (lane_index() == 0) shared.operands.empty[stage].arrive_in_block(other);
  };
  for_tiles(p, [&](int, int) __attribute__((always_inline)) {
    Accumulator<2 * kHalf> y;
    int previous = -1;
    const auto take_stage = [&](auto depth) __attribute__((always_inline)) {
      auto& stage = shared.stages[cursor.stage];
      shared.operands.wait(cursor);
      begin_products();
      // y += x Wᵀ    [64 rows, depth] x [depth, 256]
      multiply<decltype(depth)::value>(y, stage.x.operand(consumer * kOwnRows),
                                       stage.weight.operand(), previous >= 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = cursor.stage;
      cursor.advance();
    };
    int left = p.depth;
#pragma unroll 1
    for (; left > kDepth / 2; left -= kDepth) take_stage(std::integral_constant<int, kDepth>{});
    if (left > 0) take_stage(std::integral_constant<int, kDepth / 2>{});
    finish_products(y);
    release(previous);
    Barrier& filled = shared.handover[consumer].acquire(turn);
    store(shared.results[consumer], narrow<T>(y));
    filled.arrive();
    turn.advance();
  });
}

template <class T, class Epilogue>
HOPKERN_DEVICE void help(const Params<Epilogue>& p, Shared<T>& shared) {
  Cursor<1> turn;
  for_tiles(p.product, [&](int top, int tile) {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      p.epilogue.finish(shared.results[consumer], top + consumer * kOwnRows, tile,
                        [&] { shared.handover[consumer].wait(turn); });
      shared.handover[consumer].release(turn);
    }
    turn.advance();
  });
}

HOPKERN_DEVICE int helper_index() { return static_cast<int>(threadIdx.x % kWarpgroup); }

template <class T, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    staged_product(const __grid_constant__ Params<Epilogue> p) {
  auto& shared = dynamic_shared<Shared<T>>();
  if (threadIdx.x == 0) {
    // This block's consumers, and a lane of each of their warps in the other.
    shared.operands.init(1, kConsumers * (kWarpgroup + kWarpgroup / kWarp));
    for (Pipeline<1>& each : shared.handover) each.init(kWarpgroup, kHelpers);
    fence_barrier_init();
  }
  __syncthreads();
  cluster_arrive_relaxed();
  cluster_wait();
  wait_for_previous_grid();
  release_next_grid();
  if (!p.epilogue.is_needed()) return;

  if (const int role = warpgroup_index(); role < kConsumers) {
    consume(p.product, shared, role);
  } else if (warp_index() < kThreads / kWarp - 1) {
    help(p, shared);
  } else if (elect_one()) {
    produce(p.product, shared);
  }
}

// Both matrices have aligned rows, and are not empty.
template <class T, class Epilogue>
void launch_product(const Call& call, const Tensor& x, const Tensor& weight, Columns columns,
                    const Epilogue& epilogue) {
  constexpr int kBytes = sizeof(Shared<T>);
  LaunchShape shape{.threads = kThreads, .cluster = kCluster, .dependent_launch = true};
  const auto row_tiles = static_cast<int>(ceil_div(x.size(0), kCluster * kRows));
  const int clusters = lesser(max_active_clusters<staged_product<T, Epilogue>, kBytes>(call, shape),
                              row_tiles * columns.tiles);
  shape.grid = {clusters * kCluster};
  const Product product{tensor_map(x, {kRows, kDepth}),
                        tensor_map(weight, {kHalf, kDepth}),
                        columns,
                        row_tiles,
                        static_cast<int>(x.size(1)),
                        clusters};
  launch<staged_product<T, Epilogue>, kBytes>(call, shape, Params<Epilogue>{product, epilogue});
}

}  // namespace hopkern::sm90::staged
