// One chunk's gradients of q, k and the gates, for one value head, from the scans' trace.
//
// With E the errors, S the state before the chunk and dS the gradient of the state after it,
//   dP = dO E^T  and  dL = -dV E^T,  each masked and weighted as P and L are
//   dq = query dO S^T + dP K
//   dk = write E dS^T - read dV S^T + dP^T Q + (dL + dL^T) K
// One warpgroup finds dq, dP and dL, and the other dk.
#pragma once

#include "ops/delta_rule/sm90/gate_gradients.cuh"

namespace hopkern::delta {

inline constexpr int kGroupWarps = kWarpgroup / kWarp;

using Wide = Accumulator<kKeyDim>;   // [token, key]
using Square = Accumulator<kChunk>;  // [token, token]

// 64 value columns. The first three members are a Trace's tiles.
template <class T>
struct Slab {
  KeyTile<T> state;
  KeyTile<T> grad_state;
  SquareTile<T> errors;
  SquareTile<T> grad_out;
  SquareTile<T> grad_v;
};

// What the two warpgroups find out about the gates. H[i, j] is the loss's change through P[i, j]
// and L[i, j], for each unit of beta_j.
struct GateTerms {
  float column_sums[kGroupWarps][kChunk];  // of H below the diagonal, over each warp's rows
  float diagonal[kChunk];                  // of H
  float row_sums[kChunk];                  // of H below the diagonal, times beta
  float queried[kChunk];                   // through the token's query of S
  float read[kChunk];                      // through its key's read of S
  float written[kChunk];                   // through its write to the next state, per unit of beta
  float carried[2 * kGroupWarps];          // S . dS, in parts
};

template <class T>
struct Keys {
  KeyTile<T> q;
  KeyTile<T> k;
  SquareTile<T> grad_scores;  // dP
  SquareTile<T> grad_lower;   // dL
  Gates gates;
  GateTerms terms;
};

// Calls visit(i, the tile's value) for each element of a Wide.
template <class T, class Visit>
HOPKERN_DEVICE void for_elements(KeyTile<T>& tile, Visit visit) {
#pragma unroll
  for (int column = 0; column < kKeyDim; column += 16) {
    Fragment<T, 16> part;
    load(part, tile, 0, column);
#pragma unroll
    for (int i = 0; i < part.kSize; ++i) {
      const float2 pair = unpack<T>(part.values[i]);
      visit(column / 2 + 2 * i, pair.x);
      visit(column / 2 + 2 * i + 1, pair.y);
    }
  }
}

HOPKERN_DEVICE RowPair sum_rows(RowPair parts) {
#pragma unroll
  for (float& value : parts.values) value = lane_sum<4>(value);
  return parts;
}

HOPKERN_DEVICE void store_rows(float* to, RowPair parts) {
  const RowPair sums = sum_rows(parts);
  if (lane_index() % 4 == 0) to[Square::row(0)] = sums[0], to[Square::row(2)] = sums[2];
}

// This thread's share of S . dS, among both warpgroups.
template <class T>
HOPKERN_DEVICE float state_dot(const Slab<T>& slab) {
  const auto* state = reinterpret_cast<const uint4*>(slab.state.bytes) + threadIdx.x;
  const auto* grad = reinterpret_cast<const uint4*>(slab.grad_state.bytes) + threadIdx.x;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < KeyTile<T>::kBytes / 16; i += 2 * kWarpgroup)
    sum += dot8<T>(state[i], grad[i]);
  return sum;
}

// The first warpgroup's work.
template <class T>
struct QuerySide {
  Wide grad;
  Square scores;
  Square lower;

  HOPKERN_DEVICE void start(Slab<T>& slab) {
    begin_products(grad, scores, lower);
    multiply<kSlab>(grad, slab.grad_out.operand(), slab.state.transposed(), true);
    multiply<kSlab>(scores, slab.grad_out.operand(), slab.errors.operand(), true);
    multiply<kSlab>(lower, slab.grad_v.operand(), slab.errors.operand(), true);
    wgmma_commit();
  }

  HOPKERN_DEVICE void finish() { finish_products(grad, scores, lower); }

  HOPKERN_DEVICE void weigh(Keys<T>& keys, float scale) {
    const Gates& gates = keys.gates;
    const RowPair query(gates.query);
    RowPair queried;
    for_elements(keys.q, [&](int i, float q) {
      grad[i] *= query[i];
      queried[i] += grad[i] * q;
    });
    store_rows(keys.terms.queried, queried);

    Square query_dots;
    Square key_dots;
    begin_products(grad);
    multiply<kKeyDim>(query_dots, keys.q.operand(), keys.k.operand(), false);
    multiply<kKeyDim>(key_dots, keys.k.operand(), keys.k.operand(), false);
    wgmma_commit();
    const RowPair level(gates.level);
    const RowPair query_norm(gates.query_norm);
    const RowPair key_norm(gates.key_norm);
    finish_products(query_dots, key_dots);

    RowPair row_sums;
    const int warp = static_cast<int>(threadIdx.x / kWarp);
#pragma unroll
    for (int first = 0; first < Square::kSize; first += 8) {
      Accumulator<16> grad_scores;
      Accumulator<16> grad_lower;
      float column_sums[4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = first + i;
        const int column = Square::column(at);
        const int distance = Square::row(at) - column;
        const float weight = fast_exp2(level[i] - gates.level[column]) * gates.key_norm[column];
        const float by_score = distance >= 0 ? scores[at] * (scale * query_norm[i]) * weight : 0;
        const float by_lower = distance > 0 ? -lower[at] * key_norm[i] * weight : 0;
        const float term = by_score * query_dots[at] + by_lower * key_dots[at];
        // The diagonal is not decayed. Left in, it would swamp g's gradient under a strong decay.
        if (distance == 0) keys.terms.diagonal[column] = term;
        const float decayed = distance > 0 ? term : 0;
        const float beta = gates.beta[column];
        row_sums[i] += decayed * beta;
        column_sums[i / 4 * 2 + i % 2] += decayed;
        grad_scores[i] = by_score * beta;
        grad_lower[i] = by_lower * beta;
      }
      store(keys.grad_scores, narrow<T>(grad_scores), 0, 2 * first);
      store(keys.grad_lower, narrow<T>(grad_lower), 0, 2 * first);
      store_column_sums(keys.terms.column_sums[warp] + 2 * first, column_sums);
    }
    store_rows(keys.terms.row_sums, row_sums);
  }

  // Sums 16 columns over the warp's rows. Each exchange halves the columns that a lane is left
  // with.
  HOPKERN_DEVICE static void store_column_sums(float* to, const float (&sums)[4]) {
    const auto exchange = [](float low, float high, int bit) {
      const bool upper = (lane_index() & bit) != 0;
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    };
    float sum = exchange(exchange(sums[0], sums[2], 16), exchange(sums[1], sums[3], 16), 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    const int lane = lane_index();
    if ((lane & 4) == 0) to[lane / 16 * 8 + lane % 4 * 2 + lane / 8 % 2] = sum;
  }

  HOPKERN_DEVICE void add_chunk_terms(Keys<T>& keys) {
    begin_products(grad);
    multiply<kChunk>(grad, keys.grad_scores.operand(), keys.k.transposed(), true);
    wgmma_commit();
    finish_products(grad);
  }
};

// The second warpgroup's.
template <class T>
struct KeySide {
  Wide grad;
  Wide by_read;

  HOPKERN_DEVICE void start(Slab<T>& slab) {
    begin_products(grad, by_read);
    multiply<kSlab>(grad, slab.errors.operand(), slab.grad_state.transposed(), true);
    multiply<kSlab>(by_read, slab.grad_v.operand(), slab.state.transposed(), true);
    wgmma_commit();
  }

  HOPKERN_DEVICE void finish() { finish_products(grad, by_read); }

  HOPKERN_DEVICE void weigh(Keys<T>& keys, float /*scale*/) {
    const Gates& gates = keys.gates;
    const RowPair read_factor(gates.read);
    const RowPair write_factor(gates.write);
    RowPair read;
    RowPair written;
    for_elements(keys.k, [&](int i, float k) {
      read[i] += by_read[i] * k;
      written[i] += grad[i] * k;
      grad[i] = write_factor[i] * grad[i] - read_factor[i] * by_read[i];
    });
    const RowPair level(gates.level);
    const RowPair key_norm(gates.key_norm);
#pragma unroll
    for (int i : {0, 2}) {
      read[i] *= -read_factor[i];
      written[i] *= fast_exp2(gates.level[kChunk - 1] - level[i]) * key_norm[i];
    }
    store_rows(keys.terms.read, read);
    store_rows(keys.terms.written, written);
  }

  HOPKERN_DEVICE void add_chunk_terms(Keys<T>& keys) {
    begin_products(grad);
    multiply<kChunk>(grad, keys.grad_scores.transposed(), keys.q.transposed(), true);
    multiply<kChunk>(grad, keys.grad_lower.operand(), keys.k.transposed(), true);
    multiply<kChunk>(grad, keys.grad_lower.transposed(), keys.k.transposed(), true);
    wgmma_commit();
    finish_products(grad);
  }
};

// One warp. The decay at token t scales every path from before t to t or later: the reads and
// queries from t on, less the paths that also start there, the writes before t, and the state.
HOPKERN_DEVICE void store_gate_gradients(const GradientParams& params, const GateTerms& terms,
                                         const Gates& gates, const ChunkGates& raw,
                                         const Chunk& chunk, int index, int head) {
  const int lane = lane_index();
  float grad_beta[2];
  float later[2];
  float earlier[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kWarp + lane;
    float column = 0;
#pragma unroll
    for (const auto& sums : terms.column_sums) column += sums[row];
    grad_beta[half] = column + terms.diagonal[row] + terms.written[row];
    later[half] =
        terms.queried[row] + terms.read[row] + (terms.row_sums[row] - gates.beta[row] * column);
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const float above = __shfl_down_sync(kAllLanes, later[half], step);
      if (lane + step < kWarp) later[half] += above;
    }
    earlier[half] = lane_prefix_sum(row == 0 ? 0 : gates.beta[row - 1] * terms.written[row - 1]);
  }
  later[0] += __shfl_sync(kAllLanes, later[1], 0);
  earlier[1] += __shfl_sync(kAllLanes, earlier[0], kWarp - 1);
  float carried = 0;
#pragma unroll
  for (const float part : terms.carried) carried += part;
  carried *= gates.total_decay();

  const GateGradients found{{later[0] + earlier[0] + carried, later[1] + earlier[1] + carried},
                            {grad_beta[0], grad_beta[1]}};
  found.store(params, raw, chunk, index, head);
}

}  // namespace hopkern::delta
