// One chunk's gradients of q, k and the gates, for one value head, from the scans' checkpoints.
//
// With E the errors, S the state before the chunk and dS the gradient of the state after it,
//   dP = dO Eᵀ  and  dL = −dV Eᵀ,  each masked and weighted as P and L are
//   dQ = diag(query) dO Sᵀ + dP K
//   dK = diag(write) E dSᵀ − diag(read) dV Sᵀ + dPᵀ Q + (dL + dLᵀ) K
// One warpgroup finds dq, dP and dL, and the other dk.
#pragma once

#include "ops/delta_rule/sm90/gate_gradients.cuh"

namespace hopkern::delta {

inline constexpr int kConsumerBarrier = 1;
inline constexpr int kQuerySideBarrier = 2;

using Wide = Accumulator<kKeyDim>;   // [token, key]
using Square = Accumulator<kChunk>;  // [token, token]

// 64 value columns. The first two members are the forward checkpoint.
template <class T>
struct ValueTile {
  KeyTile<T> state;
  SquareTile<T> errors;
  KeyTile<T> grad_state;
  SquareTile<T> grad_out;
  SquareTile<T> grad_v;
};

template <class T>
struct Keys {
  KeyTile<T> q;
  KeyTile<T> k;
  SquareTile<T> grad_scores;  // dP
  SquareTile<T> grad_lower;   // dL
  Gates gates;
  GateTerms terms;
  Amax scores_amax;           // gives the unit of dP
  Amax lower_amax;            // and of dL
  float query_gains[kChunk];  // see normalizer()
  float key_gains[kChunk];
};

struct Units {
  Unit forward, reverse;
};

// The units of the products over one value tile.
struct ProductUnits {
  float forward = 1;  // of dO with S or E
  float both = 1;     // of dV or dS with S or E

  ProductUnits() = default;
  // The floor keeps another tile's sums finite in these units. It moves a term by less than 1e-18.
  HOPKERN_DEVICE explicit ProductUnits(const Units& units)
      : forward(fmaxf(units.forward.value, 0x1p-80F)),
        both(clamp(units.forward.value * units.reverse.value, 0x1p-80F, 0x1p126F)) {}

  bool operator==(const ProductUnits&) const = default;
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

// The unit of dP or of dL.
template <class T>
HOPKERN_DEVICE float unit_from(const Amax& amax) {
  return kScaled<T> ? operand_unit(amax.get()) : 1;
}

// From multiples of `unit` to true values, and from a scaled row of q or k to the caller's.
template <class T>
HOPKERN_DEVICE void restore_gradient(Wide& grad, float unit, const float* gains) {
  if constexpr (kScaled<T>) {
    const RowPair gain(gains);
    if (__any_sync(kAllLanes, unit != 1 || gain[0] != 1 || gain[2] != 1)) {
#pragma unroll
      for (int i = 0; i < Wide::kSize; ++i) grad[i] *= unit * gain[i];
    }
  }
}

// This thread's share of S . dS, among both warpgroups.
template <class T>
HOPKERN_DEVICE float state_dot(const ValueTile<T>& v_tile) {
  const auto* state = reinterpret_cast<const uint4*>(v_tile.state.bytes) + threadIdx.x;
  const auto* grad = reinterpret_cast<const uint4*>(v_tile.grad_state.bytes) + threadIdx.x;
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

  HOPKERN_DEVICE void change_units(ProductUnits from, ProductUnits to) {
    change_unit(from.forward, to.forward, grad, scores);
    change_unit(from.both, to.both, lower);
  }

  HOPKERN_DEVICE void start(ValueTile<T>& v_tile) {
    begin_products(grad, scores, lower);
    // dQ += dO Sᵀ    [64 tokens, 64 values] x [64 values, 128 keys]
    multiply<kValueTile>(grad, v_tile.grad_out.operand(), v_tile.state.transposed(), true);
    // dP += dO Eᵀ and −dL += dV Eᵀ    [64 tokens, 64 values] x [64 values, 64 tokens]
    multiply<kValueTile>(scores, v_tile.grad_out.operand(), v_tile.errors.operand(), true);
    multiply<kValueTile>(lower, v_tile.grad_v.operand(), v_tile.errors.operand(), true);
    wgmma_commit();
  }

  HOPKERN_DEVICE void finish() { finish_products(grad, scores, lower); }

  HOPKERN_DEVICE void weigh(Keys<T>& keys, float scale, ProductUnits units) {
    const Gates& gates = keys.gates;
    const RowPair query(gates.query);
    RowPair queried;
    for_elements(keys.q, [&](int i, float q) {
      grad[i] *= query[i] * units.forward;
      queried[i] += grad[i] * q;
    });
    store_rows(keys.terms.queried, queried);

    Square query_dots;
    Square key_dots;
    begin_products(grad);
    // Q Kᵀ and K Kᵀ    [64 tokens, 128 keys] x [128 keys, 64 tokens]
    multiply<kKeyDim>(query_dots, keys.q.operand(), keys.k.operand(), false);
    multiply<kKeyDim>(key_dots, keys.k.operand(), keys.k.operand(), false);
    wgmma_commit();
    const RowPair log_decay(gates.log_decay);
    const RowPair query_norm(gates.query_norm);
    const RowPair key_norm(gates.key_norm);
    const auto score_factor = [&](int i) { return scale * query_norm[i] * units.forward; };
    const auto lower_factor = [&](int i) { return key_norm[i] * units.both; };
    if constexpr (kScaled<T>) {
      keys.scores_amax.put(
          warp_amax(amax_of(scores, fabsf(score_factor(0)), fabsf(score_factor(2)))));
      keys.lower_amax.put(warp_amax(amax_of(lower, lower_factor(0), lower_factor(2))));
      named_sync(kQuerySideBarrier, kWarpgroup);
    }
    const float to_scores_unit = inverse_of(unit_from<T>(keys.scores_amax));
    const float to_lower_unit = inverse_of(unit_from<T>(keys.lower_amax));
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
        const float weight =
            fast_exp2(log_decay[i] - gates.log_decay[column]) * gates.key_norm[column];
        const float by_score = distance >= 0 ? scores[at] * score_factor(i) * weight : 0;
        const float by_lower = distance > 0 ? -lower[at] * lower_factor(i) * weight : 0;
        const float term = by_score * query_dots[at] + by_lower * key_dots[at];
        // The diagonal is not decayed. Left in, it would swamp g's gradient under a strong decay.
        if (distance == 0) keys.terms.diagonal[column] = term;
        const float decayed = distance > 0 ? term : 0;
        const float beta = gates.beta[column];
        row_sums[i] += decayed * beta;
        column_sums[i / 4 * 2 + i % 2] += decayed;
        grad_scores[i] = by_score * (beta * to_scores_unit);
        grad_lower[i] = by_lower * (beta * to_lower_unit);
      }
      store(keys.grad_scores, narrow<T>(grad_scores), 0, 2 * first);
      store(keys.grad_lower, narrow<T>(grad_lower), 0, 2 * first);
      store_column_sums(keys.terms.column_sums[warp] + 2 * first, column_sums);
    }
    store_rows(keys.terms.row_sums, row_sums);
  }

  // Sums 16 columns over the warp's rows. Each exchange halves a lane's columns.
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
    const float unit = unit_from<T>(keys.scores_amax);
    enter_unit(unit, grad);
    begin_products(grad);
    // dQ += dP K    [64 tokens, 64 tokens] x [64 tokens, 128 keys]
    multiply<kChunk>(grad, keys.grad_scores.operand(), keys.k.transposed(), true);
    wgmma_commit();
    finish_products(grad);
    restore_gradient<T>(grad, unit, keys.query_gains);
  }
};

// The second warpgroup's.
template <class T>
struct KeySide {
  Wide grad;
  Wide by_read;

  HOPKERN_DEVICE void change_units(ProductUnits from, ProductUnits to) {
    change_unit(from.both, to.both, grad, by_read);
  }

  HOPKERN_DEVICE void start(ValueTile<T>& v_tile) {
    begin_products(grad, by_read);
    // E dSᵀ and dV Sᵀ    [64 tokens, 64 values] x [64 values, 128 keys]
    multiply<kValueTile>(grad, v_tile.errors.operand(), v_tile.grad_state.transposed(), true);
    multiply<kValueTile>(by_read, v_tile.grad_v.operand(), v_tile.state.transposed(), true);
    wgmma_commit();
  }

  HOPKERN_DEVICE void finish() { finish_products(grad, by_read); }

  HOPKERN_DEVICE void weigh(Keys<T>& keys, float /*scale*/, ProductUnits units) {
    const Gates& gates = keys.gates;
    RowPair read_factor(gates.read);
    RowPair write_factor(gates.write);
#pragma unroll
    for (int i : {0, 2}) read_factor[i] *= units.both, write_factor[i] *= units.both;
    RowPair read;
    RowPair written;
    for_elements(keys.k, [&](int i, float k) {
      read[i] += by_read[i] * k;
      written[i] += grad[i] * k;
      grad[i] = write_factor[i] * grad[i] - read_factor[i] * by_read[i];
    });
    const RowPair log_decay(gates.log_decay);
    const RowPair key_norm(gates.key_norm);
#pragma unroll
    for (int i : {0, 2}) {
      read[i] *= -read_factor[i];
      written[i] *=
          fast_exp2(gates.log_decay[kChunk - 1] - log_decay[i]) * key_norm[i] * units.both;
    }
    store_rows(keys.terms.read, read);
    store_rows(keys.terms.written, written);
  }

  HOPKERN_DEVICE void add_chunk_terms(Keys<T>& keys) {
    const float unit = unit_from<T>(keys.scores_amax);
    enter_unit(unit, grad);
    begin_products(grad);
    // dK += dPᵀ Q    [64 tokens, 64 tokens] x [64 tokens, 128 keys]
    multiply<kChunk>(grad, keys.grad_scores.transposed(), keys.q.transposed(), true);
    // dK += dL K + dLᵀ K, likewise. With a unit of its own, it takes the free accumulator.
    Wide& by_lower = kScaled<T> ? by_read : grad;
    multiply<kChunk>(by_lower, keys.grad_lower.operand(), keys.k.transposed(), !kScaled<T>);
    multiply<kChunk>(by_lower, keys.grad_lower.transposed(), keys.k.transposed(), true);
    wgmma_commit();
    const float ratio = unit_from<T>(keys.lower_amax) * inverse_of(unit);
    finish_products(grad);
    if constexpr (kScaled<T>) {
      pin_tile(by_lower);
#pragma unroll
      for (int i = 0; i < Wide::kSize; ++i) grad[i] = fmaf(by_lower[i], ratio, grad[i]);
    }
    restore_gradient<T>(grad, unit, keys.key_gains);
  }
};

}  // namespace hopkern::delta
