// The rule token by token in fp32, on value columns that need nothing from each other.
//
// Eight lanes hold one column of a state, and a block holds 16 columns.
#pragma once

#include "ops/delta_rule/sm90/gates.cuh"

namespace hopkern::delta {

inline constexpr int kColumnLanes = 8;
inline constexpr int kColumnThreads = kBlockColumns * kColumnLanes;

HOPKERN_DEVICE int own_part() { return static_cast<int>(threadIdx.x % kColumnLanes); }
HOPKERN_DEVICE int own_column() { return static_cast<int>(threadIdx.x / kColumnLanes); }

// A lane's share of a vector over the keys.
struct Column {
  static constexpr int kSize = kKeyDim / kColumnLanes;

  HOPKERN_DEVICE static int key(int i) { return (i / 4 * kColumnLanes + own_part()) * 4 + i % 4; }

  // The same in 16 bits.
  struct Packed {
    HOPKERN_DEVICE void load(const uint16_t* vector, int size) {
#pragma unroll
      for (int i = 0; i < kSize; i += 4) {
        fours[i / 4] = key(i) < size ? *reinterpret_cast<const uint2*>(vector + key(i)) : uint2{};
      }
    }

    uint2 fours[kSize / 4];
  };

  template <class T>
  HOPKERN_DEVICE static Column from(const Packed& packed) {
    Column column;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      const float2 pair = unpack<T>(i % 4 == 0 ? packed.fours[i / 4].x : packed.fours[i / 4].y);
      column[i] = pair.x, column[i + 1] = pair.y;
    }
    return column;
  }

  HOPKERN_DEVICE static Column from(const float* vector) {
    Column column;
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(vector + key(i));
      column[i] = four.x, column[i + 1] = four.y, column[i + 2] = four.z, column[i + 3] = four.w;
    }
    return column;
  }

  HOPKERN_DEVICE void to(float* vector) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      *reinterpret_cast<float4*>(vector + key(i)) = {values[i], values[i + 1], values[i + 2],
                                                     values[i + 3]};
    }
  }

  // Calls visit(value, its place in the caller's states), leaving out the padding.
  template <class Visit>
  HOPKERN_DEVICE void for_stored(const States& states, const Problem& problem, int sequence,
                                 int head, int value, Visit visit) {
    if (states.data == nullptr || value >= problem.value_dim) return;
    float* column = states.at(sequence, head) + value * states.value_stride;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (key(i) < problem.key_dim) visit(values[i], column[key(i) * states.key_stride]);
    }
  }

  [[nodiscard]] HOPKERN_DEVICE float dot(const Column& other) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i % 4] = fmaf(values[i], other.values[i], sums[i % 4]);
    return lane_sum<kColumnLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  HOPKERN_DEVICE void add(const Column& other, float factor) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(other.values[i], factor, values[i]);
  }

  HOPKERN_DEVICE void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }

  HOPKERN_DEVICE float& operator[](int i) { return values[i]; }

  float values[kSize] = {};
};

// One head's chunk in shared memory, with q and k normalised and q scaled. Only live rows are set.
struct alignas(16) WideChunk {
  // The whole block calls these two, with barriers before and after.
  template <class T>
  HOPKERN_DEVICE void load_keys(const RefineParams& params, const Chunk& chunk, int head) {
    const Problem& problem = params.problem;
    constexpr int kRows = kChunk / kBlockColumns;
    // All the loads leave before the first is used.
    const ChunkGates raw = load_gates(problem, chunk, head);
    Column::Packed queries[kRows];
    Column::Packed keys[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * kBlockColumns + own_column();
      const int size = row < chunk.rows ? problem.key_dim : 0;
      const int key_head = problem.group.quotient(head);
      queries[i].load(params.q.at(chunk.batch, chunk.token + row, key_head), size);
      keys[i].load(params.k.at(chunk.batch, chunk.token + row, key_head), size);
    }
    const auto store = [&](Column vector, float factor, float* to) {
      const float norm = fast_rsqrt(vector.dot(vector) + kNormEpsilon);
      vector.scale(problem.normalize ? factor * norm : factor);
      vector.to(to);
    };
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i * kBlockColumns + own_column();
      store(Column::from<T>(queries[i]), problem.scale, q[row]);
      store(Column::from<T>(keys[i]), 1, k[row]);
    }
    if (threadIdx.x >= kWarp) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      decay[half * kWarp + lane_index()] = fast_exp2(kLog2e * raw.log_decay(half, problem).value);
      beta[half * kWarp + lane_index()] = raw.strength(half, problem).value;
    }
  }

  template <class T>
  HOPKERN_DEVICE void load_values(const RefineParams& params, const Chunk& chunk, int head,
                                  int first_value) {
    const int row = static_cast<int>(threadIdx.x) / (kBlockColumns / 8);
    const int column = static_cast<int>(threadIdx.x) % (kBlockColumns / 8) * 8;
    const bool live = row < chunk.rows && first_value + column < params.problem.value_dim;
    const auto load = [&](const Rows& from) {
      const uint16_t* place = from.at(chunk.batch, chunk.token + row, head) + first_value + column;
      return live ? *reinterpret_cast<const uint4*>(place) : uint4{};
    };
    const auto store = [](uint4 eight, float* to) {
      for (const uint32_t pair : {eight.x, eight.y, eight.z, eight.w}) {
        *reinterpret_cast<float2*>(to) = unpack<T>(pair);
        to += 2;
      }
    };
    const uint4 values = load(params.v);
    const uint4 grads = load(params.grad_out);
    store(values, &v[row][column]);
    store(grads, &grad_out[row][column]);
  }

  // Takes a state through token t. Returns what the key recalls of the decayed state.
  HOPKERN_DEVICE float advance(Column& state, int t) const {
    const Column key = Column::from(k[t]);
    const float recalled = decay[t] * state.dot(key);
    state.scale(decay[t]);
    state.add(key, beta[t] * (v[t][own_column()] - recalled));
    return recalled;
  }

  // Takes a state's gradient back through token t. Returns the gradient of the token's update.
  HOPKERN_DEVICE float retreat(Column& grad, int t) const {
    const Column key = Column::from(k[t]);
    grad.add(Column::from(q[t]), grad_out[t][own_column()]);
    const float grad_update = grad.dot(key);
    grad.add(key, -beta[t] * grad_update);
    grad.scale(decay[t]);
    return grad_update;
  }

  float q[kChunk][kKeyDim];
  float k[kChunk][kKeyDim];
  float v[kChunk][kBlockColumns];
  float grad_out[kChunk][kBlockColumns];
  float decay[kChunk];
  float beta[kChunk];
};

}  // namespace hopkern::delta
