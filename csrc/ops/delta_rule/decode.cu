// The rule token by token, in fp32, for generation. Its cost is reading and writing the state.
//
// A warp holds 16 value columns of one state and works alone. A lane holds 4 of them for 16 keys,
// as four 4 x 4 squares, which load in 16-byte pieces whichever dimension is contiguous.
#include "ops/delta_rule/gates.cuh"
#include "sm90/launch.cuh"

namespace hopkern::delta {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpValues = 16;
constexpr int kSquares = 4;

struct Columns {
  float values[kSquares][4][4] = {};  // [square, key, value]
};

HOPKERN_DEVICE int first_key(int square) { return square * kWarp + lane_index() / 4 * 4; }

// Calls visit(16 bytes of the stored state, the four registers that go with them).
template <class Visit>
HOPKERN_DEVICE void for_pieces(Columns& state, const States& states, int64_t row, int head,
                               int value, const Problem& problem, Visit visit) {
  if (states.data == nullptr || value >= problem.value_dim) return;
  float* origin = states.at(row, head) + value * states.value_stride;
#pragma unroll
  for (int square = 0; square < kSquares; ++square) {
    if (first_key(square) >= problem.key_dim) continue;
    auto& x = state.values[square];
    float* corner = origin + first_key(square) * states.key_stride;
    if (states.value_stride == 1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(*reinterpret_cast<float4*>(corner + i * states.key_stride), x[i][0], x[i][1], x[i][2],
              x[i][3]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(*reinterpret_cast<float4*>(corner + i * states.value_stride), x[0][i], x[1][i],
              x[2][i], x[3][i]);
      }
    }
  }
}

HOPKERN_DEVICE float sum_over_keys(float value) {
#pragma unroll
  for (int step = 4; step < kWarp; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// Four neighbouring elements of a row, or zeros past its end.
template <class T>
struct Four {
  uint2 bits{};

  HOPKERN_DEVICE void load(const uint16_t* row, int first, int width) {
    if (first < width) bits = *reinterpret_cast<const uint2*>(row + first);
  }

  HOPKERN_DEVICE float operator[](int i) const {
    const float2 pair = unpack<T>(i < 2 ? bits.x : bits.y);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

// This lane's share of a query or key.
template <class T>
struct Key {
  Four<T> parts[kSquares];

  HOPKERN_DEVICE Key(const uint16_t* row, int key_dim) {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      parts[square].load(row, first_key(square), key_dim);
    }
  }

  HOPKERN_DEVICE float operator[](int i) const { return parts[i / 4][i % 4]; }

  [[nodiscard]] HOPKERN_DEVICE float inverse_norm(const Problem& problem) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * kSquares; ++i) sum += (*this)[i] * (*this)[i];
    return problem.normalize ? fast_rsqrt(sum_over_keys(sum) + kNormEpsilon) : 1;
  }

  [[nodiscard]] HOPKERN_DEVICE float dot(const Columns& state, int value) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * kSquares; ++i) sum += (*this)[i] * state.values[i / 4][i % 4][value];
    return sum_over_keys(sum);
  }
};

template <class T>
HOPKERN_DEVICE uint2 advance(Columns& state, const DecodeParams& params, int batch, int token,
                             int head, int value) {
  const Problem& problem = params.problem;
  const int key_head = problem.group.quotient(head);
  const Key<T> q(params.q.at(batch, token, key_head), problem.key_dim);
  const Key<T> k(params.k.at(batch, token, key_head), problem.key_dim);
  Four<T> v;
  v.load(params.v.at(batch, token, head), value, problem.value_dim);
  RawGates<1> raw;
  raw.load_head(problem.gates, head);
  raw.load_token(0, problem.gates, batch, token, head);

  const float decay = fast_exp2(kLog2e * raw.log_decay(0, problem).value);
  const float key_norm = k.inverse_norm(problem);
  const float strength = raw.strength(0, problem).value * key_norm;
  const float scale = problem.scale * q.inverse_norm(problem);
  float out[4];
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    const float update = strength * (v[column] - decay * key_norm * k.dot(state, column));
#pragma unroll
    for (int i = 0; i < 4 * kSquares; ++i) {
      float& cell = state.values[i / 4][i % 4][column];
      cell = fmaf(k[i], update, decay * cell);
    }
    out[column] = scale * q.dot(state, column);
  }
  return {pack<T>(out[0], out[1]), pack<T>(out[2], out[3])};
}

// With packed sequences, two more stand for the padding before and after them.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 3)
    decode_tokens(const __grid_constant__ DecodeParams params) {
  wait_for_previous_grid();
  release_next_grid();
  const Problem& problem = params.problem;
  const int slab = static_cast<int>(blockIdx.x % problem.slabs);
  const int head = static_cast<int>(blockIdx.x / problem.slabs % problem.heads);
  const int sequence = static_cast<int>(blockIdx.x / problem.slabs / problem.heads);
  const int value = slab * kSlab + warp_index() * kWarpValues + lane_index() % 4 * 4;

  int batch = sequence;
  int begin = 0;
  int end = params.tokens;
  if (params.cu_seqlens) {
    const auto offset = [&](int i) {
      return static_cast<int>(clamp<int64_t>(params.cu_seqlens[i], 0, params.tokens));
    };
    batch = 0;
    if (sequence <= params.sequences) begin = offset(sequence);
    if (sequence != params.sequences) end = offset(sequence < params.sequences ? sequence + 1 : 0);
  }
  int64_t row = sequence;
  bool live = sequence < params.sequences;
  if (live && params.state_indices) {
    row = params.state_indices[sequence];
    live = row >= 0 && row < params.pool_size;
  }

  Columns state;
  if (live) {
    for_pieces(state, params.start, row, head, value, problem,
               [](const float4& stored, float& x, float& y, float& z, float& w) {
                 const float4 piece = stored;
                 x = piece.x, y = piece.y, z = piece.z, w = piece.w;
               });
  }
#pragma unroll 1
  for (int token = begin; token < end; ++token) {
    const uint2 out = live ? advance<T>(state, params, batch, token, head, value) : uint2{};
    if (lane_index() < 4 && value < problem.value_dim) {
      *reinterpret_cast<uint2*>(params.out.at(batch, token, head) + value) = out;
    }
  }
  if (live) {
    for_pieces(state, params.end, row, head, value, problem,
               [](float4& stored, float x, float y, float z, float w) { stored = {x, y, z, w}; });
  }
}

}  // namespace

void launch_decode(const Call& call, DType dtype, const DecodeParams& params) {
  static_assert(kWarps * kWarpValues == kSlab);
  const int64_t sequences = params.sequences + (params.cu_seqlens ? 2 : 0);
  const LaunchShape shape{.grid = {sequences * params.problem.heads * params.problem.slabs},
                          .threads = kWarps * kWarp,
                          .overlap = true};
  if (dtype == DType::kFloat16) {
    launch<decode_tokens<Half>>(call, shape, params);
  } else {
    launch<decode_tokens<BFloat16>>(call, shape, params);
  }
}

}  // namespace hopkern::delta
