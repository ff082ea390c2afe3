// A backward kernel's configuration, and what its warps share.
#pragma once

#include <type_traits>
#include <variant>

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tile.cuh"
#include "ops/attention/sm90/backward/params.h"

namespace hopkern::attn::backward {

using namespace sm90;

// The gradients that a kernel gives. A job keeps its keys, or for kQueries its queries.
enum class Pass : uint8_t { kAll, kKeys, kQueries };

struct Config {
  Pass pass;
  int key_size;
  int value_size;
  int rows;  // in a step
  int keys;
  int q_stages = 2;
  int out_grad_stages = 2;
  int k_stages = 2;
  int v_stages = 2;
  int kept_columns = 0;  // of a job's own tile, in registers

  [[nodiscard]] constexpr TileShape shape() const { return {rows, keys}; }
  [[nodiscard]] constexpr bool keeps_keys() const { return pass != Pass::kQueries; }
};

inline constexpr int kConsumerThreads = 2 * kWarpgroup;

// From the scheduler to all other warps.
struct alignas(16) Step {
  static constexpr int kFirst = 1;  // of its job
  static constexpr int kLast = 2;
  static constexpr int kMasked = 4;  // a mask, a window or absent keys hide some scores
  static constexpr int kCapped = 8;
  static constexpr int kFirstAddend = 16;
  static constexpr int kLastAddend = 32;
  static constexpr int kEnd = 64;  // no step: the block is done

  int flags;
  int job;       // counts this block's
  int diagonal;  // the position of the tile's first query, less its first key's
  int addend;    // how many key tiles add to these queries' dQ before this one

  int batch;  // or the section, if the rows are packed
  int head;
  int first_query;     // in the tensors, of the tile's first row
  int absent_queries;  // rows that begin the tile and are not the sequence's

  int kv_head;
  int split_head;  // in Problem::k_grad
  int first_key;
  int absent_keys;

  int64_t first_pair;   // in Problem::row_pairs
  int64_t first_piece;  // in Problem::sums
};

// Consumers hold three steps at most, and the others let the scheduler find a job in time.
inline constexpr int kStepSlots = 8;

// A warpgroup's [64, 64] of dQ in fp32.
struct Piece {
  float4 vectors[8][kWarpgroup];
};

// Where a piece goes from a consumer to its writer.
struct Handoff {
  Barrier ready;  // the buffer is free, or for the last addend holds the others' sum
  Barrier used;
};

template <bool kExists, class T>
using Optional = std::conditional_t<kExists, T, std::monostate>;

// The stage of a pipeline's nth use.
template <class Stage, int kStages>
HOPKERN_DEVICE Stage& stage(Stage (&stages)[kStages], Nth nth) {
  return stages[nth.count % kStages];
}

// Tuning has `static constexpr Config kConfig`.
template <class T, class Tuning>
struct Shared {
  using Element = T;
  static constexpr Config kC = Tuning::kConfig;
  static constexpr bool kFused = kC.pass == Pass::kAll;

  // In the two-kernel form, one streamed tile is needed early and late, and the other only in
  // between. With two stages of each, they trade places at every use, so that the first loads into
  // the place that is free first.
  static constexpr bool kTradesPlaces = kC.key_size == kC.value_size && !kFused;

  template <int kRows, int kSize>
  using Tile = SharedTile<T, kRows, round_up(kSize, 64)>;

  Tile<kC.rows, kC.key_size> q[kC.q_stages];
  Tile<kC.rows, kC.value_size> out_grad[kC.out_grad_stages];
  Tile<kC.keys, kC.key_size> k[kC.k_stages];
  Tile<kC.keys, kC.value_size> v[kC.v_stages];
  [[no_unique_address]] Optional<kFused, SharedTile<T, kC.keys, kC.rows>[2]>
      score_grads;                             // dSᵀ, by the step's parity
  Optional<kC.keeps_keys(), Piece[2]> pieces;  // each warpgroup's dQ, or two steps' weights
  // These arrive with Q. Where tiles trade places, a stage is released before its pairs have been
  // used, and TMA can overtake a read that has only been issued. So there are twice as many.
  Optional<kC.keeps_keys(), RowPair[kC.q_stages * (kTradesPlaces ? 2 : 1)][kC.rows / 2]> row_pairs;
  Step steps[kStepSlots];

  Pipeline<kStepSlots> step_pipeline;
  Pipeline<kC.q_stages> q_pipeline;
  Pipeline<kC.out_grad_stages> out_grad_pipeline;
  Pipeline<kC.k_stages> k_pipeline;
  Pipeline<kC.v_stages> v_pipeline;
  Pipeline<2> weight_pipeline;
  Handoff handoffs[2];

  // By one lane of each warp.
  HOPKERN_DEVICE void init(int warp) {
    constexpr int kKeyReaders = kC.pass == Pass::kKeys ? kWarpgroup : kConsumerThreads;
    if (warp == 0) step_pipeline.init(1, kConsumerThreads + (kFused ? 3 : 1));
    if (warp == 1) q_pipeline.init(1, kConsumerThreads);
    if (warp == 2) out_grad_pipeline.init(1, kConsumerThreads);
    if (warp == 3) k_pipeline.init(1, kKeyReaders);
    if (warp == 4) v_pipeline.init(1, kKeyReaders);
    if (warp == 5) weight_pipeline.init(kWarpgroup, kWarpgroup);
    if (warp == 6 || warp == 7) {
      handoffs[warp - 6].ready.init(1);
      handoffs[warp - 6].used.init(kWarpgroup);
    }
  }

  // A step's streamed tiles: Q or K for the scores, and dO or V for dP.
  template <bool kForScores>
  HOPKERN_DEVICE auto& streamed(Nth nth) {
    const auto pick = [&](auto& for_scores, auto& other) -> auto& {
      if constexpr (kTradesPlaces) {
        return stage(kForScores == (nth.count / 2 % 2 == 0) ? for_scores : other, nth);
      } else if constexpr (kForScores) {
        return stage(for_scores, nth);
      } else {
        return stage(other, nth);
      }
    };
    if constexpr (kC.keeps_keys()) {
      return pick(q, out_grad);
    } else {
      return pick(k, v);
    }
  }

  HOPKERN_DEVICE const Step& step(Nth nth) { return steps[nth.count % kStepSlots]; }

  HOPKERN_DEVICE const Step& wait_step(Nth nth) {
    step_pipeline.wait(nth);
    return step(nth);
  }
};

}  // namespace hopkern::attn::backward
