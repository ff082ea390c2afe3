// Finds again, in fp32, the gradients in which cancellation magnifies 16-bit rounding.
#include "gpu/launch.cuh"
#include "ops/delta_rule/sm90/column.cuh"
#include "ops/delta_rule/sm90/gate_gradients.cuh"

namespace hopkern::delta {
namespace {

// Where the state before a chunk is kept, or the gradient of the one after it.
HOPKERN_DEVICE float* edge(const RefineParams& params, int head, int index, int value,
                           bool reverse) {
  const int64_t chunk = int64_t{head} * params.timeline.capacity + index;
  return params.edges +
         ((chunk * 2 + reverse) * params.blocks_per_head.value * kBlockColumns + value) * kKeyDim;
}

// Whether these columns of the initial state reach the loss only through many keys. Every warp
// finds the same.
HOPKERN_DEVICE bool is_worn_down(const RefineParams& params, const Chunk& opening,
                                 const Chunk& closing, int head, int first_value) {
  const int tokens = wearing_tokens(params.problem.key_dim);
  if (closing.token + closing.rows - opening.token < tokens) return false;
#pragma unroll 1
  for (int first = 0; first < tokens; first += kWarp) {
    const int token = opening.token + lesser(first + lane_index(), tokens - 1);
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kBlockColumns; i += 8) {
      const int value = lesser(first_value + i, params.problem.value_dim - 8);
      const uint4 eight =
          *reinterpret_cast<const uint4*>(params.grad_out.at(opening.batch, token, head) + value);
      bits |= eight.x | eight.y | eight.z | eight.w;
    }
    if (__any_sync(kAllLanes, (bits & 0x7fff7fffU) != 0)) return false;
  }
  return true;
}

// A block walks a whole sequence: backwards, or with blockIdx.y = 1 forwards.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    sweep(const __grid_constant__ RefineParams params) {
  auto& wide = dynamic_shared<WideChunk>();
  const Problem& problem = params.problem;
  const bool reverse = blockIdx.y == 0;
  const int block = static_cast<int>(blockIdx.x);
  const int first_value = params.blocks_per_head.remainder(block) * kBlockColumns;
  const int value = first_value + own_column();
  const int head = params.blocks_per_head.quotient(block) % problem.heads;
  const int sequence = params.blocks_per_head.quotient(block) / problem.heads;
  wait_for_previous_grid();
  release_next_grid();
  const int first = params.timeline.first_of(sequence);
  const Chunk opening = params.timeline[first];
  const Chunk closing = params.timeline[first + opening.after];
  if (params.edges == nullptr && !is_worn_down(params, opening, closing, head, first_value)) return;

  Column state;
  state.for_stored(reverse ? params.grad_end : params.start, problem, sequence, head, value,
                   [](float& own, float stored) { own = stored; });
#pragma unroll 1
  for (int step = 0; step <= opening.after; ++step) {
    const int index = first + (reverse ? opening.after - step : step);
    const Chunk chunk = params.timeline[index];
    if (params.edges != nullptr) state.to(edge(params, head, index, value, reverse));
    __syncthreads();
    wide.load_values<T>(params, chunk, head, first_value);
    wide.load_keys<T>(params, chunk, head);
    __syncthreads();
    if (reverse) {
#pragma unroll 2
      for (int t = chunk.rows - 1; t >= 0; --t) wide.retreat(state, t);
    } else {
#pragma unroll 2
      for (int t = 0; t < chunk.rows; ++t) wide.advance(state, t);
    }
  }
  if (!reverse) return;
  state.for_stored(params.grad_start, problem, sequence, head, value,
                   [](float own, float& stored) { stored = own; });
}

struct GateShared {
  WideChunk wide;
  // For each token and column. On the way forwards they hold what the key and the query recall.
  float by_beta[kChunk][kBlockColumns + 1];
  float change[kChunk][kBlockColumns + 1];  // in the decay's gradient, from this token to the next
  float by_first_decay[kBlockColumns];
  int crossed[kBlockColumns];  // the rows, from the first, that a path to the loss may cross
};

// The decay at a token scales the paths that cross it. From one token to the next, those that end
// in the first one's query or read drop out, and those that begin in its write come in.
HOPKERN_DEVICE void differentiate(GateShared& shared, int rows, Column state, Column grad) {
  const WideChunk& wide = shared.wide;
  const int column = own_column();
  const bool leads = own_part() == 0;
  const Column start = state;
#pragma unroll 2
  for (int t = 0; t < rows; ++t) {
    const float queried = wide.decay[t] * state.dot(Column::from(wide.q[t]));
    const float recalled = wide.advance(state, t);
    if (leads) shared.by_beta[t][column] = recalled, shared.change[t][column] = queried;
  }
  int crossed = grad.dot(state) != 0 ? rows : 0;
#pragma unroll 2
  for (int t = rows - 1; t >= 0; --t) {
    const float written = grad.dot(Column::from(wide.k[t]));
    const float grad_update = wide.retreat(grad, t);
    if (!leads) continue;
    const float recalled = shared.by_beta[t][column];
    const float error = wide.v[t][column] - recalled;
    shared.by_beta[t][column] = grad_update * error;
    const float change = wide.beta[t] * (written * error + grad_update * recalled) -
                         wide.grad_out[t][column] * shared.change[t][column];
    shared.change[t][column] = change;
    if (change != 0) crossed = greater(crossed, t + 1);
  }
  const float by_first_decay = grad.dot(start);
  if (leads) shared.by_first_decay[column] = by_first_decay, shared.crossed[column] = crossed;
}

// A block takes one chunk of one head, between the edges that the sweeps left.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    refine_gates(const __grid_constant__ RefineParams params) {
  auto& shared = dynamic_shared<GateShared>();
  const Problem& problem = params.problem;
  const int head = static_cast<int>(blockIdx.x) % problem.heads;
  const int index = static_cast<int>(blockIdx.x) / problem.heads;
  wait_for_previous_grid();
  release_next_grid();
  if (index >= params.timeline.count()) return;
  const Chunk chunk = params.timeline[index];
  if (chunk.live_rows() == 0) return;

  shared.wide.load_keys<T>(params, chunk, head);
  GateGradients found{};
  int crossed = 0;
#pragma unroll 1
  for (int first_value = 0; first_value < problem.value_dim; first_value += kBlockColumns) {
    const int value = first_value + own_column();
    shared.wide.load_values<T>(params, chunk, head, first_value);
    __syncthreads();
    differentiate(shared, chunk.rows, Column::from(edge(params, head, index, value, false)),
                  Column::from(edge(params, head, index, value, true)));
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * kWarp + lane_index();
      if (threadIdx.x >= kWarp || row >= chunk.rows) continue;
      const float* change = row == 0 ? shared.by_first_decay : shared.change[row - 1];
#pragma unroll 8
      for (int column = 0; column < kBlockColumns; ++column) {
        found.decay[half] += change[column];
        found.beta[half] += shared.by_beta[row][column];
        crossed = greater(crossed, shared.crossed[column]);
      }
    }
  }
  if (threadIdx.x >= kWarp) return;
  for (float& change : found.decay) change = lane_prefix_sum(change);
  found.decay[1] += __shfl_sync(kAllLanes, found.decay[0], kWarp - 1);
  // Past the last path, the running sum is only rounding error.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half * kWarp + lane_index() >= crossed) found.decay[half] = 0;
  }
  found.store(params, load_gates(problem, chunk, head), chunk, index, head);
}

template <class T>
void launch_for(const Call& call, const RefineParams& params, int64_t sequences) {
  const bool gates = params.edges != nullptr;
  const int64_t heads = params.problem.heads;
  const Grid columns{sequences * heads * params.blocks_per_head.value, gates ? 2 : 1};
  // No overlap, or the blocks would crowd onto the SMs that become free first.
  launch<sweep<T>, sizeof(WideChunk)>(call, {.grid = columns, .threads = kColumnThreads}, params);
  if (!gates) return;
  const Grid chunks{heads * params.timeline.capacity};
  launch<refine_gates<T>, sizeof(GateShared)>(
      call, {.grid = chunks, .threads = kColumnThreads, .dependent_launch = true}, params);
}

}  // namespace

void launch_refinement(const Call& call, DType dtype, const RefineParams& params,
                       int64_t sequences) {
  if (dtype == DType::kFloat16) {
    launch_for<Half>(call, params, sequences);
  } else {
    launch_for<BFloat16>(call, params, sequences);
  }
}

}  // namespace hopkern::delta
