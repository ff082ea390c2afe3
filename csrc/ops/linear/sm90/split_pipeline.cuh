// The split kernel's parameters and shared memory, and both ends of its pipeline.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "ops/linear/sm90/accumulate.cuh"
#include "ops/linear/sm90/cluster.cuh"
#include "ops/linear/sm90/epilogue.cuh"

namespace hopkern::gemm::split {

using namespace sm90;

struct Params {
  Operands operands;
  Tiling tiling;
  int row_tiles;
  Divisor row_clusters;
  Divisor split;
  Divisor stages;
  SplitLayout layout;
  int early_stages;  // whose weight is loaded before the wait for the previous kernel
  int stage_bytes;   // that TMA brings
  int x_wrap;        // how far x's place falls back after the last stage, in 16s of bytes
  bool fused;
  bool multicasts;
  bool meets;   // whether the cluster's blocks wait for each other near their end
  DType dtype;  // x's
  Output output;
  Factors factors;
  BlockScaling block_scales;
  Prefetch prefetch;
  Quantization quantization;
  Divisor tile_rows[2];  // of all tiles but the last along the rows, and of that
  FusedNorm norm;
};

template <bool kIsFp8, int kGroups, int kTileWidth>
struct Config {
  static constexpr bool kFp8 = kIsFp8;
  static constexpr bool kFuses = kGroups == 1;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWidth = kTileWidth;
  static constexpr int kConsumers = kGroups * kWarpgroup;
  // Wide FP8 consumers take the registers of a whole warpgroup of producers.
  static constexpr bool kMovesRegisters = kFp8 && kGroups > 1 && kWidth > (kGroups == 2 ? 64 : 96);
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? 4 : 2) * kWarp;
  static constexpr int kResident = resident_blocks(kGroups, kWidth);
  static constexpr int kHeaderBytes = SplitLayout::header_bytes(kGroups, kWidth);

  struct Shared {
    HOPKERN_DEVICE unsigned char* pool(int offset = 0) {
      return reinterpret_cast<unsigned char*>(this) + kHeaderBytes + offset;
    }

    EpilogueTables<kRows, kWidth, kFp8> tables;
    Pipeline<SplitLayout::kMaxStages> pipeline;
    Barrier gathered;   // the other blocks' partial sums, which overwrite all stages but the last
    Barrier quantized;  // the other blocks' shares of x
    float partials[2][kWarpgroup / kWarp];  // of the norm's two sums
  };
  static_assert(sizeof(Shared) <= kHeaderBytes);
};

// What one block does. A tile that only fills its cluster may have no rows or no channels.
struct Work {
  HOPKERN_DEVICE explicit Work(const Params& params) : member(params.tiling.cluster) {
    const Tiling& tiling = params.tiling;
    column = params.row_clusters.quotient(member.cluster_index);
    row_tile =
        params.row_clusters.remainder(member.cluster_index) * tiling.cluster.rows + member.row;
    row = row_tile * tiling.tile_rows;
    channel = tiling.first_channel(column * tiling.cluster.channels + member.channel);
    rows = lesser(tiling.tile_rows, tiling.rows - row);
    channels = lesser(tiling.tile_channels, tiling.channels - channel);
    block = first_block(tiling.blocks, member.part, params.split);
    blocks = first_block(tiling.blocks, member.part + 1, params.split) - block;
    // So that the last block of K lands in the last stage.
    stage = uniform(params.stages.value - 1 -
                    params.stages.remainder(blocks + params.stages.value - 1));
  }

  Member member;
  int row_tile;
  int column;  // the cluster's, among those along the channels
  int row, rows;
  int channel, channels;
  int block, blocks;
  int stage;  // the first block's
};

// Every stage expects its first bytes from the start, so that the loop which fills the pipeline
// does nothing but load.
template <class Shared, class LoadWeight, class LoadX>
HOPKERN_DEVICE void fill_stages(const Params& params, const Work& work, Shared& shared,
                                LoadWeight load_weight, LoadX load_x) {
  const SplitLayout& layout = params.layout;
  int block = work.block;
  int stage = work.stage;
  const auto load = [&](auto... loads) {
    (loads(shared.pool(stage * layout.stage_bytes), shared.pipeline.full[stage], block), ...);
    if (++stage == layout.stages) stage = 0;
    ++block;
  };
  const auto fill = [&](int stages, auto... loads) {
    const int end = work.block + lesser(work.blocks, stages);
#pragma unroll 1
    while (block < end) load(loads...);
  };
  fill(params.early_stages, load_weight);
  block = work.block;
  stage = work.stage;
  wait_for_previous_grid();
  fill(params.early_stages, load_x);
  fill(layout.stages, load_weight, load_x);
#pragma unroll 1
  for (int parity = 0; block < work.block + work.blocks; parity ^= stage == work.stage) {
    shared.pipeline.empty[stage].wait(parity);
    shared.pipeline.full[stage].arrive_expecting(params.stage_bytes);
    load(load_weight, load_x);
  }
}

// By one thread, whose pace bounds a narrow tile's. So the usual case has a loop with no choices.
template <class Shared>
HOPKERN_DEVICE void produce(const Params& params, const Work& work, Shared& shared) {
  const Operands& operands = params.operands;
  const int first_weight = params.layout.first_weight;
  prefetch_map(operands.weight);
  if (!params.fused) prefetch_map(operands.x);
  if (!params.multicasts && !params.fused && !operands.gated) {
    return fill_stages(
        params, work, shared,
        [&](unsigned char* stage, Barrier& full, int block) {
          tma_load(operands.eviction, stage + first_weight, full, operands.weight,
                   block * operands.block_columns, work.channel);
        },
        [&](unsigned char* stage, Barrier& full, int block) {
          tma_load(stage, full, operands.x, block * operands.block_columns, work.row);
        });
  }
  const Multicast weight = work.member.sharing_weight(params.tiling.cluster);
  const Multicast x = work.member.sharing_x(params.tiling.cluster);
  fill_stages(
      params, work, shared,
      [&](unsigned char* stage, Barrier& full, int block) {
        load_weight(operands, weight, stage + first_weight, full, work.channel, block);
      },
      [&](unsigned char* stage, Barrier& full, int block) {
        if (params.fused) return;
        x.load(block, Eviction::kNormal, stage, full, operands.x, block * operands.block_columns,
               work.row);
      });
}

// A consumer's end of the pipeline, as accumulate.cuh describes it.
template <class C>
class Reader {
 public:
  HOPKERN_DEVICE Reader(const Params& params, const Work& work, typename C::Shared& shared)
      : params_(params),
        shared_(shared),
        left_(work.blocks),
        peer_(params.multicasts ? work.member.peer_of_lane(params.tiling.cluster) : -1),
        shared_releases_(peer_ >= 0 ? work.blocks - params.layout.stages : 0),
        fetched_(work.stage),
        released_(work.stage),
        x_(staged_rows(shared.pool(params.fused ? 0 : work.stage * params.layout.stage_bytes))) {
    if constexpr (C::kRows > kGroupRows) x_ = in_pass(x_, warpgroup_index());
  }

  // The warp tells the cluster that all stages but the last may take partial sums.
  HOPKERN_DEVICE void near_end() {
    if (params_.meets) cluster_arrive_relaxed();
  }

  HOPKERN_DEVICE int left() const { return left_; }

  HOPKERN_DEVICE Block<> fetch() {
    const SplitLayout& layout = params_.layout;
    const Block<> block{
        x_, staged_rows(shared_.pool(layout.first_weight + fetched_ * layout.stage_bytes))};
    shared_.pipeline.full[fetched_].wait(parity_);
    --left_;
    x_.address += layout.x_pitch >> 4;
    if (++fetched_ == layout.stages) {
      fetched_ = 0;
      parity_ ^= 1;
      x_.address -= params_.x_wrap;
    }
    return block;
  }

  HOPKERN_DEVICE void release() {
    Barrier& empty = shared_.pipeline.empty[released_];
    empty.arrive();
    if (shared_releases_-- > 0) empty.arrive_in_block(peer_);
    if (++released_ == params_.layout.stages) released_ = 0;
  }

 private:
  const Params& params_;
  typename C::Shared& shared_;
  int left_;
  int peer_;
  int shared_releases_;  // yet to come. A block that will not fill a stage again may have exited
  int fetched_;
  int released_;
  int parity_ = 0;
  StagedRows x_;
};

// The same with block scales.
template <class C>
struct ScaledReader {
  HOPKERN_DEVICE int left() const { return reader.left(); }
  HOPKERN_DEVICE void release() { reader.release(); }
  HOPKERN_DEVICE void near_end() { reader.near_end(); }

  HOPKERN_DEVICE Block<BlockScale> fetch() {
    const BlockScale scale = scales.next(left() > 1);
    const Block<> block = reader.fetch();
    return {block.first, block.second, scale};
  }

  Reader<C>& reader;
  BlockScales scales;
};

}  // namespace hopkern::gemm::split
