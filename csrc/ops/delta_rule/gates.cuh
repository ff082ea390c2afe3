// A chunk's per-token factors: the decay, beta, and the norms of q and k.
//
// The tensor cores get q and k as the caller stored them. Their norms are folded into these
// factors, which saves a pass over the tiles and a rounding.
#pragma once

#include <cmath>

#include "ops/delta_rule/params.h"
#include "sm90/tile.cuh"

namespace hopkern::delta {

using namespace sm90;

inline constexpr float kLog2e = 1.4426950408889634F;
inline constexpr float kNormEpsilon = 1e-6F;
// exp of this is zero in fp32. Stopping here keeps sums of g finite and their differences precise.
inline constexpr float kLeastLogDecay = -90;

template <class T>
using KeyTile = SharedTile<T, kChunk, kKeyDim>;
template <class T>
using SquareTile = SharedTile<T, kChunk, kSlab>;

struct alignas(16) Gates {
  float level[kChunk];       // log2 of the decay from the chunk's start to this token
  float query_norm[kChunk];  // 1 / |q|, or 1
  float key_norm[kChunk];    // 1 / |k|, or 1
  float beta[kChunk];
  float column[kChunk];  // beta / |k|
  float query[kChunk];   // weighs S^T q, for the state at the chunk's start
  float read[kChunk];    // weighs S^T k likewise
  float write[kChunk];   // weighs k e^T in the state at the chunk's end

  [[nodiscard]] HOPKERN_DEVICE float total_decay() const { return fast_exp2(level[kChunk - 1]); }
};

HOPKERN_DEVICE int64_t offset_of(const Scalars& tensor, int batch, int token, int head) {
  return batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
}

// Loading and decoding are apart, so that a load can be issued long before its value is needed.
HOPKERN_DEVICE uint32_t load_bits(const Scalars& tensor, int batch, int token, int head) {
  const int64_t offset = offset_of(tensor, batch, token, head);
  return tensor.dtype == DType::kFloat32 ? static_cast<const uint32_t*>(tensor.data)[offset]
                                         : static_cast<const uint16_t*>(tensor.data)[offset];
}

HOPKERN_DEVICE float decode(const Scalars& tensor, uint32_t bits) {
  if (tensor.dtype == DType::kFloat32) return bits_as<float>(bits);
  return tensor.dtype == DType::kFloat16 ? unpack<Half>(bits).x : unpack<BFloat16>(bits).x;
}

HOPKERN_DEVICE void store_scalar(const Scalars& tensor, int batch, int token, int head,
                                 float value) {
  const int64_t offset = offset_of(tensor, batch, token, head);
  if (tensor.dtype == DType::kFloat32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(tensor.data)[offset] = static_cast<uint16_t>(
        tensor.dtype == DType::kFloat16 ? pack<Half>(value, 0) : pack<BFloat16>(value, 0));
  }
}

HOPKERN_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2e * x)); }

// A gate's value, and its derivative by what the caller gave.
struct Activated {
  float value;
  float slope;
};

// The gates of kTokens tokens of one head, as loaded.
template <int kTokens>
struct RawGates {
  uint32_t g[kTokens] = {};
  uint32_t beta[kTokens] = {};
  uint32_t a_log = 0;
  uint32_t dt_bias = 0;

  HOPKERN_DEVICE void load_head(const GateTensors& from, int head) {
    if (from.a_log.data != nullptr) a_log = load_bits(from.a_log, 0, 0, head);
    if (from.dt_bias.data != nullptr) dt_bias = load_bits(from.dt_bias, 0, 0, head);
  }

  HOPKERN_DEVICE void load_token(int i, const GateTensors& from, int batch, int token, int head) {
    g[i] = load_bits(from.g, batch, token, head);
    beta[i] = load_bits(from.beta, batch, token, head);
  }

  [[nodiscard]] HOPKERN_DEVICE Activated log_decay(int i, const Problem& problem) const {
    const GateTensors& from = problem.gates;
    Activated gate{decode(from.g, g[i]), 1};
    if (from.a_log.data != nullptr) {
      const float x = gate.value + decode(from.dt_bias, dt_bias);
      const float rate = -fast_exp2(kLog2e * decode(from.a_log, a_log));
      const float softplus = (x < 0 ? 0 : x) + log1pf(fast_exp2(-kLog2e * fabsf(x)));
      gate = {rate * softplus, rate * sigmoid(x)};
    }
    return gate.value < kLeastLogDecay ? Activated{kLeastLogDecay, 0} : gate;
  }

  [[nodiscard]] HOPKERN_DEVICE Activated strength(int i, const Problem& problem) const {
    const float x = decode(problem.gates.beta, beta[i]);
    if (problem.beta_limit == 0) return {x, 1};
    const float value = problem.beta_limit * sigmoid(x);
    return {value, value * sigmoid(-x)};
  }
};

// A warp holds a whole chunk's: lane l has tokens l and l + 32.
using ChunkGates = RawGates<kChunk / kWarp>;

HOPKERN_DEVICE ChunkGates load_gates(const Problem& problem, const Chunk& chunk, int head) {
  ChunkGates raw;
  raw.load_head(problem.gates, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kWarp + lane_index();
    if (row < chunk.live_rows()) {
      raw.load_token(half, problem.gates, chunk.batch, chunk.token + row, head);
    }
  }
  return raw;
}

// Zeroes a tile's rows from `first` on. TMA has filled them from the next sequence, or not at all.
template <int kThreads, class Tile>
HOPKERN_DEVICE void clear_rows(Tile& tile, int first) {
  constexpr int kPieces = Tile::kColumns / 8;
#pragma unroll 1
  for (int i = first * kPieces + threadIdx.x % kThreads; i < kChunk * kPieces; i += kThreads) {
    *reinterpret_cast<uint4*>(tile.at(i / kPieces, i % kPieces * 8)) = uint4{};
  }
}

// One warp. The diagonal of a product on the tensor cores takes a sixth of the instructions that
// unpacking and adding would.
template <class T>
HOPKERN_DEVICE void sum_squares(float* sums, KeyTile<T>& tile) {
  const int lane = lane_index();
#pragma unroll 1
  for (int first = 0; first < kChunk; first += 16) {
    float upper[4] = {};
    float lower[4] = {};
#pragma unroll
    for (int column = 0; column < kKeyDim; column += 16) {
      uint32_t rows[4];
      load_matrices(rows, tile.at(lane % 16, column % kSlab + lane / 16 * 8) + first * kSlab +
                              column / kSlab * kSlab * kChunk);
      const uint32_t upper_rows[] = {rows[0], rows[2]};
      const uint32_t lower_rows[] = {rows[1], rows[3]};
      warp_mma<T>(upper, rows, upper_rows);
      warp_mma<T>(lower, rows, lower_rows);
    }
    const int row = lane / 4;
    if (row / 2 == lane % 4) {
      sums[first + row] = row % 2 == 0 ? upper[0] : upper[1];
      sums[first + row + 8] = row % 2 == 0 ? lower[2] : lower[3];
    }
  }
}

// One warp, while the tiles are still on their way. Rows past `live_rows` get no decay and no beta.
HOPKERN_DEVICE void activate_gates(Gates& gates, const Problem& problem, const ChunkGates& raw,
                                   int live_rows) {
  float total = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kWarp + lane_index();
    const bool live = row < live_rows;
    const float level =
        total + lane_prefix_sum(live ? kLog2e * raw.log_decay(half, problem).value : 0.0F);
    total = __shfl_sync(kAllLanes, level, kWarp - 1);
    gates.level[row] = level;
    gates.beta[row] = live ? raw.strength(half, problem).value : 0;
  }
}

// The same warp, once they have landed and their rows past the end are zero.
template <bool kQueries, class T>
HOPKERN_DEVICE void finish_gates(Gates& gates, const Problem& problem, KeyTile<T>& q,
                                 KeyTile<T>& k) {
  __syncwarp();
  if (problem.normalize) {
    sum_squares(gates.key_norm, k);
    if constexpr (kQueries) sum_squares(gates.query_norm, q);
    __syncwarp();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kWarp + lane_index();
    const auto invert = [&](float& sum) {
      return sum = problem.normalize ? fast_rsqrt(sum + kNormEpsilon) : 1;
    };
    const float from_start = fast_exp2(gates.level[row]);
    const float to_end = fast_exp2(gates.level[kChunk - 1] - gates.level[row]);
    const float key_norm = invert(gates.key_norm[row]);
    const float column = gates.beta[row] * key_norm;
    gates.column[row] = column;
    gates.read[row] = from_start * key_norm;
    gates.write[row] = to_end * column;
    if constexpr (kQueries) {
      gates.query[row] = from_start * invert(gates.query_norm[row]) * problem.scale;
    }
  }
}

// A per-token factor at the two columns that values[i] and values[i + 1] of an accumulator have.
HOPKERN_DEVICE float2 at_columns(const float* factors, int i) {
  return *reinterpret_cast<const float2*>(factors + Accumulator<kChunk>::column(i));
}

// The same at its two rows.
struct RowPair {
  float values[2] = {};

  RowPair() = default;
  HOPKERN_DEVICE explicit RowPair(const float* factors)
      : values{factors[Accumulator<kChunk>::row(0)], factors[Accumulator<kChunk>::row(2)]} {}

  HOPKERN_DEVICE float& operator[](int i) { return values[Accumulator<kChunk>::half(i)]; }
  HOPKERN_DEVICE float operator[](int i) const { return values[Accumulator<kChunk>::half(i)]; }
};

// One arrival for the whole warp.
HOPKERN_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
}

template <class Tile>
HOPKERN_DEVICE void load_rows(Tile& tile, Barrier& landed, const TensorMap& map, const Chunk& chunk,
                              int head, int column = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    tma_load(tile.panel(panel), landed, map, column + panel * kSlab, head, chunk.token,
             chunk.batch);
  }
}

}  // namespace hopkern::delta
