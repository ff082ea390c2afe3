// Passes a state along the ranges that one sequence spans.
//
// Such a range maps the state S^T that enters it to S^T M + B. The summary has left M among the
// transitions and B among the carries, and each B is replaced here by the whole sum. A gradient
// goes the other way, through the transpose of M.
#include "ops/delta_rule/block.cuh"
#include "ops/delta_rule/state.cuh"
#include "sm90/launch.cuh"

namespace hopkern::delta {
namespace {

// A block takes 16 rows of the state, and each of its warps 16 of their columns.
constexpr int kParts = kKeyDim / kBlock;

struct Shared {
  SharedBlock state[2][kParts];
};

HOPKERN_DEVICE Block load_block(const float* carry, int rows, int columns, bool transposed) {
  Block block;
#pragma unroll
  for (int i = 0; i < Block::kSize; ++i) {
    const int row = rows * kBlock + Block::row(i);
    const int column = columns * kBlock + Block::column(i);
    block[i] = carry[transposed ? carry_offset(column, row) : carry_offset(row, column)];
  }
  return block;
}

template <bool kReverse>
__global__ void __launch_bounds__(kParts* kWarp, 1)
    relay(const __grid_constant__ RelayParams params) {
  constexpr int kStep = kReverse ? -1 : 1;
  auto& shared = dynamic_shared<Shared>();
  const Schedule& schedule = params.schedule;
  wait_for_previous_grid();
  release_next_grid();

  const int origin = static_cast<int>(blockIdx.x / kParts);
  const Handover first = schedule.handover(origin, kReverse);
  if (first.chunks.size == 0 || first.relays) return;
  // The ranges after it that the sequence covers and outlasts.
  const Chunk edge =
      schedule.timeline[first.chunks[first.chunks.size - 1] % schedule.timeline.count()];
  const int relays = (edge.ahead(kReverse) - 1) / schedule.range(0, false).size;
  if (relays == 0) return;

  const int rows = static_cast<int>(blockIdx.x % kParts);
  const int columns = warp_index();
  float* carry = params.carries + origin * kCarrySize;
  const float* transition = params.transitions + (origin + kStep) * kCarrySize;
  Block state = load_block(carry, rows, columns, false);
  Block factors[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    factors[part] = load_block(transition, columns, part, !kReverse);
  }

#pragma unroll 1
  for (int step = 0; step < relays; ++step) {
    carry += kStep * kCarrySize;
    if (step + 1 < relays) transition += kStep * kCarrySize;
    const Block offset = load_block(carry, rows, columns, false);
    shared.state[step % 2][columns].put(state);
    __syncthreads();

    // Three tf32 products are as good as one in fp32. With one, a transition near the identity
    // would lose a little of the state in every range.
    Block sums[3];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Block incoming = shared.state[step % 2][part].get();
      add_product(sums[0], incoming, factors[part]);
      add_product(sums[1], dropped(incoming), factors[part]);
      add_product(sums[2], incoming, dropped(factors[part]));
      factors[part] = load_block(transition, columns, part, !kReverse);
    }
#pragma unroll
    for (int i = 0; i < Block::kSize; ++i) {
      state[i] = sums[1][i] + sums[2][i] + sums[0][i] + offset[i];
      carry[carry_offset(rows * kBlock + Block::row(i), columns * kBlock + Block::column(i))] =
          state[i];
    }
  }
}

}  // namespace

void launch_relay(const Call& call, const RelayParams& params, bool reverse) {
  const LaunchShape shape{
      .grid = {params.schedule.blocks * kParts}, .threads = kParts * kWarp, .overlap = true};
  if (reverse) {
    launch<relay<true>, sizeof(Shared)>(call, shape, params);
  } else {
    launch<relay<false>, sizeof(Shared)>(call, shape, params);
  }
}

}  // namespace hopkern::delta
