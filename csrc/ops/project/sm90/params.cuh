// The kernel's parameters, its warps' roles, and a block's place in the launch.
#pragma once

#include "arch/sm90/instructions.cuh"
#include "gpu/parameter.cuh"
#include "gpu/warp.cuh"
#include "ops/project/sm90/plan.h"

namespace hopkern::projection {

using namespace sm90;

// The consumers come first, then the producer, and then any warps for the adapters.
inline constexpr int kConsumerThreads = kConsumers * kWarpgroup;
inline constexpr int kConsumerWarps = kConsumerThreads / kWarp;
inline constexpr int kAdapterThreads = kLines;

enum NamedBarrier : uint8_t {
  kAmongConsumers = 1,
  kAmongAdapters,
  kInputMade,
  kSumsWritten,
  kSumsRead
};

struct Part {
  const float* scale;  // null unless the weight is FP8
  int64_t scale_strides[2];
  Parameter bias, lora_a, lora_b;
  float lora_scale;
  int channels, rank, tiles;
  int first_block, first_channel, first_rank;  // among those of all parts
  bool has_block_scales;
};

// The adapters' jobs. Each is one rank, over one run of K, for some rows.
struct Jobs {
  uint32_t* zeros;  // the count of those taken, and then low as [rows, runs, ranks]
  Divisor ranks, runs;
  int rows, count;
};

struct Params {
  TensorMap maps[ProjectArgs::kMostParts];
  Part parts[ProjectArgs::kMostParts];
  Plan plan;
  Jobs jobs;
  const uint4* x;  // contiguous, like the next two
  const uint16_t* residual;
  void* out;
  Rows gate;
  Parameter norm_weight;
  float norm_offset, eps, inverse_depth;
  Divisor gate_chunks, segments;
  int steps[2];  // in a 16-bit tile, and in an FP8 one
  int part_count, rows, chunks, width;
  int output_shift;  // log2 of a tile's outputs
  bool is_swiglu, is_fp32_out, is_settled;
  bool prefetches;  // into the L2 cache, the stages that it has no room for
};

template <class Element>
HOPKERN_DEVICE Element* shared_at(int offset) {
  return reinterpret_cast<Element*>(&dynamic_shared<char>() + offset);
}

// A block has some rows of x, and some tiles of one part. With SwiGLU, the first half of a tile's
// channels are the first part's, and the others the second's.
struct Block {
  int part = 0;
  int first_tile, tiles;
  int first_row, rows;

  HOPKERN_DEVICE explicit Block(const Params& p) {
    const int index = static_cast<int>(blockIdx.x);
#pragma unroll
    for (int i = 1; i < ProjectArgs::kMostParts; ++i) {
      if (!p.is_swiglu && i < p.part_count && index >= p.parts[i].first_block) part = i;
    }
    first_tile = (index - p.parts[part].first_block) * p.plan.block_tiles;
    tiles = lesser(p.plan.block_tiles, p.parts[part].tiles - first_tile);
    first_row = static_cast<int>(blockIdx.y) * p.plan.block_rows;
    rows = lesser(p.plan.block_rows, p.rows - first_row);
  }
};

// Which weight's which row a tile's channel is.
struct Channel {
  int part, index;
  bool exists;  // or else it repeats the last one

  HOPKERN_DEVICE Channel(const Params& p, const Block& block, int tile, int channel) {
    const int wanted =
        ((block.first_tile + tile) << p.output_shift) + (channel & ((1 << p.output_shift) - 1));
    part = block.part + (channel >> p.output_shift);
    index = lesser(wanted, p.parts[part].channels - 1);
    exists = index == wanted;
  }
};

HOPKERN_DEVICE Barrier& full_barrier(const Params& p, int stage) {
  return shared_at<Barrier>(p.plan.offsets.barriers)[stage];
}

HOPKERN_DEVICE Barrier& empty_barrier(const Params& p, int stage) {
  return full_barrier(p, kMostStages + stage);
}

HOPKERN_DEVICE int all_but_producer() { return static_cast<int>(blockDim.x) - kWarp; }

template <class T>
HOPKERN_DEVICE void apply_gate(Channels& h, const Params& p, int row, int chunk) {
  chunk = lesser(chunk, p.chunks - 1);
  const Channels gate = load(
      p.gate.at<T>(row, p.gate_chunks.quotient(chunk), p.gate_chunks.remainder(chunk) * kChannels));
#pragma unroll
  for (int i = 0; i < kChannels; ++i) h.at[i] *= sigmoid(gate.at[i]);
}

template <class T>
HOPKERN_DEVICE Channels norm_weight(const Params& p, int chunk) {
  Channels weight = load<T>(p.norm_weight, lesser(chunk, p.chunks - 1) * kChannels, 1);
#pragma unroll
  for (float& value : weight.at) value += p.norm_offset;
  return weight;
}

}  // namespace hopkern::projection
