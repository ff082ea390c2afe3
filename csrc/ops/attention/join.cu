// Joins the pieces of the tiles that blocks shared, in a fixed order.
#include "ops/attention/kernels.h"
#include "ops/attention/shared.cuh"
#include "ops/attention/softmax.cuh"
#include "sm90/launch.cuh"

namespace hopkern::attn {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 8;  // pieces whose loads overlap

struct JoinParams {
  Partials partials;
  Output output;
  Divisor group;
  Divisor vectors_per_row;  // of four columns
  int tile_rows;
};

// blockIdx.x is a slot. A tile in n pieces has n slots, and each joins an n-th of the tile.
template <class T>
__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ JoinParams p) {
  release_next_grid();
  wait_for_previous_grid();
  const auto [place, sharing] = p.partials.headers[blockIdx.x];
  if (sharing.blocks == 0) return;
  const int vectors = place.rows * p.vectors_per_row.value;
  const int share = round_up(ceil_div(vectors, sharing.blocks), 8);
  const int offset = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const int vector = (static_cast<int>(blockIdx.x) / 2 - sharing.first_block) * share + offset;
  if (offset >= share || vector >= vectors) return;
  const int row = p.vectors_per_row.quotient(vector);

  float reference = kNoMaximum;
  float sum = 0;
  float4 out{};
  for (int first = 0; first < sharing.blocks; first += kBatch) {
    float lse[kBatch];
    float4 piece[kBatch];
    float raised = reference;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool there = first + i < sharing.blocks;
      const int top = partial_slot(sharing.first_block + first + i, sharing) * p.tile_rows;
      const auto* values = reinterpret_cast<const float4*>(p.partials.out);
      lse[i] = there ? p.partials.lse[top + row] : -INFINITY;
      piece[i] = there ? values[top * p.vectors_per_row.value + vector] : float4{};
    }
#pragma unroll
    for (const float each : lse) raised = fmaxf(raised, each);
    const float shrink = fast_exp2(reference - raised);
    reference = raised;
    sum *= shrink;
    out = {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(lse[i] - reference);
      sum += weight;
      out = {fmaf(piece[i].x, weight, out.x), fmaf(piece[i].y, weight, out.y),
             fmaf(piece[i].z, weight, out.z), fmaf(piece[i].w, weight, out.w)};
    }
  }

  const float factor = sum == 0 ? 0 : fast_reciprocal(sum);
  const Query query(p.group, place, row);
  const int column = p.vectors_per_row.remainder(vector);
  reinterpret_cast<uint2*>(query.in(p.output.out, place))[column] = {
      pack<T>(out.x * factor, out.y * factor), pack<T>(out.z * factor, out.w * factor)};
  if (column == 0 && p.output.lse.data) {
    *reinterpret_cast<float*>(query.in(p.output.lse, place)) =
        (reference + fast_log2(sum)) * (1 / kLog2E);
  }
}

}  // namespace

void launch_join(const Call& call, DType dtype, const Params& params, int tile_rows) {
  const JoinParams join{params.partials, params.output, params.geometry.group,
                        Divisor(params.output.value_size / 4), tile_rows};
  const int largest_share = round_up(tile_rows * join.vectors_per_row.value / 2, 8);
  const LaunchShape shape{.grid = {2 * params.plan.blocks, ceil_div(largest_share, kThreads)},
                          .threads = kThreads,
                          .overlap = true};
  dtype == DType::kFloat16 ? launch<join_kernel<Half>>(call, shape, join)
                           : launch<join_kernel<BFloat16>>(call, shape, join);
}

}  // namespace hopkern::attn
