// A block's place in its cluster, and the loads that it shares with the others.
//
// L2 merges the requests of neighbouring SMs for the same line, but only if they are for all of it.
// Rows that begin inside a line get no such help, and cost up to four times as much. A multicast is
// one request whatever the alignment.
#pragma once

#include "arch/sm90/instructions.cuh"
#include "gpu/warp.cuh"
#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {

// The blocks that need the same rows of an operand. They load a block of K each in turn, for all.
class Multicast {
 public:
  // This block, of rank `rank`, is the turn-th of `count` whose ranks are `spacing` apart.
  HOPKERN_DEVICE Multicast(int rank, int turn, int count, int spacing)
      : turn_(turn), last_(count - 1) {
    const int pair = 1 | 1 << spacing;
    ranks_ = (count == 4 ? pair | pair << 2 * spacing : pair) << (rank - turn * spacing);
  }

  template <class... Int>
  HOPKERN_DEVICE void load(int block, sm90::Eviction eviction, void* to, sm90::Barrier& landed,
                           const sm90::TensorMap& map, Int... at) const {
    if (last_ == 0) {
      sm90::tma_load(eviction, to, landed, map, at...);
    } else if ((block & last_) == turn_) {
      sm90::tma_multicast(static_cast<uint16_t>(ranks_), eviction, to, landed, map, at...);
    }
  }

 private:
  int turn_;
  int last_;
  int ranks_;
};

struct Member {
  // Of 1, 2, 4 or 8.
  HOPKERN_DEVICE static int log2(int count) { return (count >> 1) - (count >> 3); }

  HOPKERN_DEVICE explicit Member(const Cluster& cluster) {
    const int block = static_cast<int>(blockIdx.x);
    const int tile = block >> log2(cluster.split);
    rank = block & (cluster.size() - 1);
    part = block & (cluster.split - 1);
    row = tile & (cluster.rows - 1);
    channel = tile >> log2(cluster.rows) & (cluster.channels - 1);
    cluster_index = tile >> log2(cluster.rows) >> log2(cluster.channels);
  }

  HOPKERN_DEVICE Multicast sharing_x(const Cluster& cluster) const {
    return {rank, channel, cluster.channels, cluster.split * cluster.rows};
  }

  HOPKERN_DEVICE Multicast sharing_weight(const Cluster& cluster) const {
    return {rank, row, cluster.rows, cluster.split};
  }

  // A stage is free once every block with this part of K has read it. So one lane of each consumer
  // warp tells each of the others. Returns the rank that this lane tells, or -1.
  HOPKERN_DEVICE int peer_of_lane(const Cluster& cluster) const {
    const int peer = gpu::lane_index() * cluster.split + part;
    // Opaque, or the compiler works it out again at each release.
    return static_cast<int>(
        gpu::opaque(gpu::lane_index() < cluster.tiles() && peer != rank ? peer : -1));
  }

  // The arrivals that free a stage, when `threads` of each block read it.
  HOPKERN_DEVICE static int releases(const Cluster& cluster, int threads) {
    return threads + (cluster.tiles() - 1) * (threads / gpu::kWarp);
  }

  int rank;
  int part;  // of K
  int row;   // in tiles, as is the channel
  int channel;
  int cluster_index;  // in the grid
};

HOPKERN_DEVICE void load_weight(const Operands& operands, const Multicast& multicast, void* to,
                                sm90::Barrier& landed, int channel, int block) {
  const int column = block * operands.block_columns;
  if (operands.gated) {
    multicast.load(block, operands.eviction, to, landed, operands.weight, column, 0, 0,
                   channel >> 4);
  } else {
    multicast.load(block, operands.eviction, to, landed, operands.weight, column, channel);
  }
}

}  // namespace hopkern::gemm
