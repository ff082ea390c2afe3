// The persistent kernels' parameters and shared memory, their walk over the tiles, and both ends of
// their pipeline.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "ops/linear/sm90/accumulate.cuh"
#include "ops/linear/sm90/cluster.cuh"

namespace hopkern::gemm::persistent {

using namespace sm90;

inline constexpr int kServers = 2 * kWarp;  // threads that serve the epilogue
inline constexpr int kRehearsed = 3;  // the named barrier at which they wait for the rehearsal

struct Params {
  Operands operands;
  TensorMap out;
  TensorMap residual;
  Tiling tiling;
  TileOrder order;  // of the clusters' tiles
  int clusters;
  SharedLayout layout;
  int residual_bytes;  // in a slot, or 0 if the consumers read the residual themselves
  int element_bytes;   // the output's
  bool stages_output;  // or the consumers store it themselves
  bool ping_pong;
  bool settled;  // the weight is loaded without a wait for the previous kernel
  DType dtype;   // the operands'
  Output output;
  Factors factors;
  BlockScaling block_scales;
};

template <class C>
struct Shared {
  HOPKERN_DEVICE unsigned char* slot(const Params& params, int index) {
    return bytes() + SharedLayout::header_bytes(C::kCoarse) + index * params.layout.slot_bytes;
  }

  // The weight's rows, then x's.
  HOPKERN_DEVICE unsigned char* stage(const Params& params, int index) {
    return bytes() + params.layout.first_stage + index * params.layout.stage_bytes;
  }

  HOPKERN_DEVICE unsigned char* bytes() { return reinterpret_cast<unsigned char*>(this); }

  typename C::Tables tables;
  Pipeline<SharedLayout::kMaxStages> operands;
  // For each pass, and in ping-pong each warpgroup. Full: the tables and the slots are ready for
  // the consumers. Empty: they have written the pass's slots.
  Pipeline<C::kPingPongs ? 2 * C::kPasses : C::kPasses> epilogue;
};

// A place in the pipeline, whose length depends on the tile.
struct Place : Cursor<SharedLayout::kMaxStages> {
  HOPKERN_DEVICE void advance(const Params& params) {
    if (++stage == params.layout.stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  HOPKERN_DEVICE void skip_tile(const Params& params) {
    stage += params.tiling.blocks;
    parity ^= stage / params.layout.stages % 2;
    stage %= params.layout.stages;
  }
};

struct Tile {
  int row;
  int channel;
  int turn;  // how many of this block's tiles came before
  bool is_last;

  // Between other kernels, the epilogue's code is not in the instruction caches, and runs at a
  // third of its pace. So an idle warpgroup first runs it on zeros: in ping-pong the one that has
  // the second tile, and otherwise a spare one.
  HOPKERN_DEVICE bool is_rehearsal() const { return turn < 0; }
};

// A tile's groups of 64, by warpgroup and pass. In ping-pong, one warpgroup has them all and each
// has a slot. Otherwise each warpgroup has a slot, which its passes use in turn.
template <class C>
struct Roles {
  HOPKERN_DEVICE explicit Roles(const Params& params)
      : ping_pong(C::kPingPongs && params.ping_pong),
        sharers(C::kHasSpare ? params.tiling.tile_channels / kGroupRows : C::kWarpgroups) {}

  HOPKERN_DEVICE int warpgroups() const { return ping_pong ? 1 : sharers; }
  HOPKERN_DEVICE int group(int warpgroup, int pass) const {
    return (ping_pong ? 0 : warpgroup * C::kPasses) + pass;
  }
  HOPKERN_DEVICE int slot(int warpgroup, int pass) const { return ping_pong ? pass : warpgroup; }
  HOPKERN_DEVICE int barrier(const Tile& tile, int pass) const {
    return (ping_pong ? (tile.turn & 1) * C::kPasses : 0) + pass;
  }
  HOPKERN_DEVICE int parity(const Tile& tile) const { return tile.turn >> ping_pong & 1; }

  bool ping_pong;
  int sharers;
};

HOPKERN_DEVICE int tile_index(const Params& params, int turn) {
  return Member(params.tiling.cluster).cluster_index + turn * params.clusters;
}

HOPKERN_DEVICE Tile tile_at(const Params& params, int turn) {
  const Tiling& tiling = params.tiling;
  const Member member(tiling.cluster);
  const int index = tile_index(params, greater(turn, 0));
  const TileOrder::Tile tile = params.order[index];
  return {tiling.first_row(tile.row * tiling.cluster.rows + member.row),
          tiling.first_channel(tile.column * tiling.cluster.channels + member.channel), turn,
          index + params.clusters >= params.order.count()};
}

// Calls visit(tile) for every step-th of this block's tiles, from the first-th on.
template <class Visitor>
HOPKERN_DEVICE void for_each_tile(const Params& params, Visitor visit, int first = 0,
                                  int step = 1) {
#pragma unroll 1
  for (int turn = first; tile_index(params, turn) < params.order.count(); turn += step) {
    visit(tile_at(params, turn));
  }
}

// One lane calls load(stage, its barrier, tile, block) for each block of K in each of the tiles.
template <class C, class Load>
HOPKERN_DEVICE void produce(const Params& params, Shared<C>& own, int bytes, bool waits,
                            Load load) {
  Shared<C>& shared = held(own);
  if (!elect_one()) return;
  Place place;
  for_each_tile(params, [&](const Tile& tile) {
    if (waits) wait_for_previous_grid();
#pragma unroll 1
    for (int block = 0; block < params.tiling.blocks; ++block, place.advance(params)) {
      Barrier& full = shared.operands.acquire(place);
      full.arrive_expecting(bytes);
      load(shared.stage(params, place.stage), full, tile, block);
    }
  });
  if (params.tiling.cluster.tiles() == 1) return;
  // The other blocks' last releases must find this one alive.
#pragma unroll 1
  for (int i = 0; i < params.layout.stages; ++i, place.advance(params)) {
    shared.operands.acquire(place);
  }
}

template <class C>
HOPKERN_DEVICE void produce_weight(const Params& params, Shared<C>& shared) {
  const Cluster& cluster = params.tiling.cluster;
  const Operands& operands = params.operands;
  const int bytes = params.tiling.tile_channels * kBlockBytes;
  if (cluster.rows == 1 && !operands.gated) {  // a loop with no choices keeps up with small tiles
    return produce(params, shared, bytes, !params.settled,
                   [&](unsigned char* stage, Barrier& full, const Tile& tile, int block) {
                     tma_load(operands.eviction, stage, full, operands.weight,
                              block * operands.block_columns, tile.channel);
                   });
  }
  const Multicast multicast = Member(cluster).sharing_weight(cluster);
  produce(params, shared, bytes, !params.settled,
          [&](unsigned char* stage, Barrier& full, const Tile& tile, int block) {
            load_weight(operands, multicast, stage, full, tile.channel, block);
          });
}

template <class C>
HOPKERN_DEVICE void produce_x(const Params& params, Shared<C>& shared) {
  const Cluster& cluster = params.tiling.cluster;
  const Multicast multicast = Member(cluster).sharing_x(cluster);
  produce(params, shared, params.operands.x_bytes, true,
          [&](unsigned char* stage, Barrier& full, const Tile& tile, int block) {
            multicast.load(block, Eviction::kNormal,
                           stage + params.tiling.tile_channels * kBlockBytes, full,
                           params.operands.x, block * params.operands.block_columns, tile.row);
          });
}

// A consumer's end of the pipeline, as accumulate.cuh describes it.
template <class C>
class Reader {
 public:
  HOPKERN_DEVICE Reader(const Params& params, Shared<C>& shared, int group)
      : params_(params),
        shared_(held(shared)),
        group_(group),
        peer_(Member(params.tiling.cluster).peer_of_lane(params.tiling.cluster)) {}

  HOPKERN_DEVICE void begin_tile(const Tile& tile) {
    left_ = tile.is_rehearsal() ? 0 : params_.tiling.blocks;
  }

  HOPKERN_DEVICE void skip_tile() {
    fetched_.skip_tile(params_);
    released_ = fetched_.stage;
  }

  HOPKERN_DEVICE int left() const { return left_; }
  HOPKERN_DEVICE void near_end() {}

  HOPKERN_DEVICE Block<> fetch() {
    --left_;
    const unsigned char* stage = shared_.stage(params_, fetched_.stage);
    const StagedRows weight = staged_rows(stage);
    const StagedRows x = staged_rows(stage + params_.tiling.tile_channels * kBlockBytes);
    shared_.operands.wait(fetched_);
    fetched_.advance(params_);
    return {in_pass(C::kSwapped ? weight : x, group_), C::kSwapped ? x : weight};
  }

  HOPKERN_DEVICE void release() {
    Barrier& empty = shared_.operands.empty[released_];
    empty.arrive();
    if (peer_ >= 0) empty.arrive_in_block(peer_);
    if (++released_ == params_.layout.stages) released_ = 0;
  }

 private:
  const Params& params_;
  Shared<C>& shared_;
  int group_;  // the warpgroup's first in the tile
  int peer_;
  int left_ = 0;
  Place fetched_;
  int released_ = 0;
};

}  // namespace hopkern::gemm::persistent
