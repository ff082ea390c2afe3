// A warpgroup's slab of the state, and one chunk's work on it.
//
// Everything here is transposed: rows are value columns. The state and all that comes of it can
// then stay in registers as wgmma's first operand, and slabs never need each other.
#pragma once

#include "ops/delta_rule/sm90/gates.cuh"

namespace hopkern::delta {

using State = Accumulator<kKeyDim>;  // [value, key]
using Tokens = Accumulator<kChunk>;  // [value, token]

// Where (value, key) is in a carry.
HOPKERN_DEVICE int carry_offset(int value, int key) {
  return value / 8 * (8 * kKeyDim) + key / 8 * 64 + value % 8 * 8 + key % 8;
}

// Calls visit(state[i], its place) for each element.
template <class Visit>
HOPKERN_DEVICE void for_carry(State& state, float* carry, int lane_slab, Visit visit) {
  float* own = carry + carry_offset(lane_slab * kSlab + State::row(0), State::column(0));
#pragma unroll
  for (int i = 0; i < State::kSize; i += 2) {
    auto* place = own + carry_offset(8 * State::half(i), State::column_step(i));
    visit(state[i], state[i + 1], *reinterpret_cast<float2*>(place));
  }
}

// The same for the caller's states, leaving out the padding.
template <class Visit>
HOPKERN_DEVICE void for_states(State& state, const States& states, const Problem& problem,
                               int sequence, int head, int slab, Visit visit) {
  if (states.data == nullptr || sequence == kPadding) return;
  // Pinned, or the addresses would be worked out before the main loop and hold its registers.
  auto key = static_cast<uint32_t>(State::column(0));
  pin(key);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int value = slab * kSlab + State::row(2 * half);
    if (value >= problem.value_dim) continue;
    float* place =
        states.at(sequence, head) + value * states.value_stride + key * states.key_stride;
#pragma unroll
    for (int i = 2 * half; i < State::kSize; i += 4, place += 8 * states.key_stride) {
      if (State::column_step(i) >= problem.key_dim) continue;
      visit(state[i], place[0]);
      visit(state[i + 1], place[states.key_stride]);
    }
  }
}

// A chunk in shared memory.
template <class T>
struct Stage {
  KeyTile<T> q;
  KeyTile<T> k;
  SharedTile<T, kChunk, kLaneSlabs * kSlab> values;  // v, or the output's gradient
  SquareTile<T> correction;                          // (I + L)^-T - I
  SquareTile<T> scores;                              // P
  Gates gates;
};

// Which chunk a stage holds.
struct Label {
  Chunk chunk;
  int index;  // of the chunk in the timeline
  int head;
  int first_slab;
};

// Takes a warpgroup's tiles to global memory, through shared memory so that whole lines are
// written.
template <class T>
struct Outbox {
  SquareTile<T>& tile;
  int barrier;

  template <bool kTransposed>
  HOPKERN_DEVICE void put(const Fragment<T, kChunk>& fragment) {
    named_sync(barrier, kWarpgroup);
    store<kTransposed>(tile, fragment);
    named_sync(barrier, kWarpgroup);
  }

  // Keeps the layout of shared memory.
  HOPKERN_DEVICE void to_trace(uint16_t* trace) {
    auto* to = reinterpret_cast<uint4*>(trace) + threadIdx.x % kWarpgroup;
    const auto* from = reinterpret_cast<const uint4*>(tile.bytes) + threadIdx.x % kWarpgroup;
#pragma unroll
    for (int i = 0; i < Trace::kTileSize / 8; i += kWarpgroup) to[i] = from[i];
  }

  HOPKERN_DEVICE void to_rows(const ScanParams& params, const Label& from, int lane_slab) {
    const int slab = from.first_slab + lane_slab;
    constexpr int kRowsAtOnce = kWarpgroup / 8;
    const int first_row = static_cast<int>(threadIdx.x % kWarpgroup / 8);
    const int column = static_cast<int>(threadIdx.x % 8 * 8);
    const Chunk& chunk = from.chunk;
    const int rows = slab * kSlab + column < params.problem.value_dim ? chunk.rows : 0;
    uint16_t* to =
        params.out.at(chunk.batch, chunk.token + first_row, from.head) + slab * kSlab + column;
    const T* pieces = tile.at(first_row, column);  // the swizzle repeats every 8 rows
#pragma unroll
    for (int step = 0; step < kChunk; step += kRowsAtOnce) {
      const uint4 piece = *reinterpret_cast<const uint4*>(pieces + step * kSlab);
      if (step < rows - first_row) {
        *reinterpret_cast<uint4*>(to + step * params.out.token_stride) = piece;
      }
    }
  }
};

HOPKERN_DEVICE void scale_tokens(Tokens& x, const float* factors) {
#pragma unroll
  for (int i = 0; i < Tokens::kSize; i += 2) {
    const float2 factor = at_columns(factors, i);
    x[i] *= factor.x;
    x[i + 1] *= factor.y;
  }
}

template <class T>
HOPKERN_DEVICE Fragment<T, kChunk> narrow_scaled(const Tokens& x, const float* factors,
                                                 float sign = 1) {
  Fragment<T, kChunk> fragment;
#pragma unroll
  for (int i = 0; i < Tokens::kSize; i += 2) {
    const float2 factor = at_columns(factors, i);
    fragment.values[i / 2] = pack<T>(sign * factor.x * x[i], sign * factor.y * x[i + 1]);
  }
  return fragment;
}

// One warpgroup's slab, and whether the chunk's results are wanted.
template <class T>
struct SlabWork {
  const ScanParams& params;
  Outbox<T> outbox;
  int lane_slab;
};

HOPKERN_DEVICE void decay(State& state, const Gates& gates) {
  const float factor = gates.total_decay();
#pragma unroll
  for (int i = 0; i < State::kSize; ++i) state[i] *= factor;
}

// Finds K S, and Q S if there is an accumulator for it. `trace`, if not null, gets S.
// Half the keys go at a time, so that both products fit in the registers.
template <class T, class... Queried>
HOPKERN_DEVICE void read_state(State& state, Stage<T>& stage, Outbox<T>& outbox, uint16_t* trace,
                               Tokens& keyed, Queried&... queried) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* values = &state[half * Tokens::kSize];
    Fragment<T, kSlab> part;
#pragma unroll
    for (int i = 0; i < part.kSize; ++i) part.values[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    if (trace != nullptr) outbox.template put<false>(part);
    begin_products(part);
    multiply(keyed, part, stage.k.operand(0, half * kSlab), half > 0);
    (multiply(queried, part, stage.q.operand(0, half * kSlab), half > 0), ...);
    wgmma_commit();
    if (trace != nullptr) outbox.to_trace(trace + half * Trace::kTileSize);
    if (half == 1 || sizeof...(queried) > 0) finish_products(keyed, queried...);
  }
}

// d (+)= a * b(first column of a)^T, kPiece columns at a time: beside two states and d, the
// registers that wgmma can name hold no more. The last go first, so `a` may be d if b changes only
// later ones.
template <class T, int kPiece, int kDepth, class Right>
HOPKERN_DEVICE void multiply_in_pieces(Tokens& d, const Accumulator<kDepth>& a, Right b,
                                       bool accumulate) {
#pragma unroll
  for (int first = kDepth - kPiece; first >= 0; first -= kPiece) {
    Fragment<T, kPiece> piece;
#pragma unroll
    for (int i = 0; i < piece.kSize; ++i)
      piece.values[i] = pack<T>(a[first / 2 + 2 * i], a[first / 2 + 2 * i + 1]);
    if (accumulate) pin_tile(d);
    begin_products(piece);
    multiply(d, piece, b(first), accumulate || first < kDepth - kPiece);
    wgmma_commit();
    finish_products(d);
  }
}

//   E = (I + L)^-1 (V - read K S)
//   O = query Q S + P E
//   S = decay S + K^T write E
// A transition takes V as zero.
template <Scan kScan, bool kTransition = false, class T>
HOPKERN_DEVICE void advance(State& state, Stage<T>& stage, const Label& label, SlabWork<T>& work) {
  constexpr bool kOutput = kScan == Scan::kOutput;
  const ScanParams& params = work.params;
  const Gates& gates = stage.gates;
  const int slab = label.first_slab + work.lane_slab;
  const bool traced = kScan == Scan::kReplay && slab < params.problem.slabs;
  const auto trace = [&](int tile) {
    return traced ? params.trace.at(label.head, label.index, slab, tile) : nullptr;
  };

  Tokens errors;
  Tokens out;
  if constexpr (kOutput) {
    read_state(state, stage, work.outbox, nullptr, errors, out);
  } else if constexpr (kScan == Scan::kSummary) {
    const auto keys = [&](int first) { return stage.k.operand(0, first); };
    multiply_in_pieces<T, 16>(errors, state, keys, false);
  } else {
    read_state(state, stage, work.outbox, trace(Trace::kState), errors);
  }

  Fragment<T, kChunk> values{};
  if constexpr (!kTransition) load<true>(values, stage.values, 0, work.lane_slab * kSlab);
#pragma unroll
  for (int i = 0; i < Tokens::kSize; i += 2) {
    const float2 read = at_columns(gates.read, i);
    const float2 value = unpack<T>(values.values[i / 2]);
    errors[i] = fmaf(-read.x, errors[i], value.x);
    errors[i + 1] = fmaf(-read.y, errors[i + 1], value.y);
  }
  if constexpr (kScan == Scan::kSummary) {
    const auto rows = [&](int first) { return stage.correction.transposed(first); };
    multiply_in_pieces<T, 32>(errors, errors, rows, true);
  } else {
    auto residuals = narrow<T>(errors);
    begin_products(errors, residuals);
    multiply(errors, residuals, stage.correction.transposed(), true);
    wgmma_commit();
  }
  decay(state, gates);
  if constexpr (kOutput) scale_tokens(out, gates.query);
  finish_products(errors);

  auto narrow_errors = narrow<T>(errors);
  auto writes = narrow_scaled<T>(errors, gates.write);
  if constexpr (kOutput) pin_tile(out), pin_tile(narrow_errors);
  begin_products(state, writes);
  if constexpr (kOutput) {
    multiply(out, narrow_errors, stage.scores.operand(), true);
    wgmma_commit();
  }
  multiply(state, writes, stage.k.transposed(), true);
  wgmma_commit();
  if constexpr (kOutput) {
    finish_products<1>(out);
    work.outbox.template put<true>(narrow<T>(out));
    work.outbox.to_rows(params, label, work.lane_slab);
  } else if (traced) {
    work.outbox.template put<true>(narrow_errors);
    work.outbox.to_trace(trace(Trace::kErrors));
  }
  finish_products(state);
}

// `state` is the gradient dS of the state after the chunk, and becomes that of the one before it.
//   dV = (I + L)^-T (write K dS + P^T dO)
//   dS = decay dS + Q^T query dO - K^T read dV
template <class T>
HOPKERN_DEVICE void retreat(State& state, Stage<T>& stage, const Label& label, SlabWork<T>& work) {
  const ScanParams& params = work.params;
  const Gates& gates = stage.gates;
  const int slab = label.first_slab + work.lane_slab;
  const bool traced = !params.summarize && slab < params.problem.slabs;

  Tokens grad;
  read_state(
      state, stage, work.outbox,
      traced ? params.trace.at(label.head, label.index, slab, Trace::kStateGradient) : nullptr,
      grad);

  Fragment<T, kChunk> grad_out;
  load<true>(grad_out, stage.values, 0, work.lane_slab * kSlab);
  scale_tokens(grad, gates.write);
  begin_products(grad, grad_out);
  multiply(grad, grad_out, stage.scores.transposed(), true);
  wgmma_commit();
  decay(state, gates);
  finish_products(grad);

  auto grad_errors = narrow<T>(grad);
  begin_products(grad, grad_errors);
  multiply(grad, grad_errors, stage.correction.operand(), true);
  wgmma_commit();
  Fragment<T, kChunk> queried;
#pragma unroll
  for (int i = 0; i < queried.kSize; ++i) {
    const float2 query = at_columns(gates.query, 2 * i);
    const float2 value = unpack<T>(grad_out.values[i]);
    queried.values[i] = pack<T>(query.x * value.x, query.y * value.y);
  }
  finish_products(grad);

  auto reads = narrow_scaled<T>(grad, gates.read, -1);
  const auto grad_v = narrow<T>(grad);
  begin_products(state, queried, reads);
  multiply(state, queried, stage.q.transposed(), true);
  multiply(state, reads, stage.k.transposed(), true);
  wgmma_commit();
  if (traced) {
    work.outbox.template put<true>(grad_v);
    work.outbox.to_rows(params, label, work.lane_slab);
  }
  finish_products(state);
}

}  // namespace hopkern::delta
