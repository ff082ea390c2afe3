// Joins the pieces of the tiles that blocks shared, in a fixed order.
#include "gpu/launch.cuh"
#include "ops/attention/sm90/kernels.h"
#include "ops/attention/sm90/shared.cuh"
#include "ops/attention/sm90/softmax.cuh"

namespace hopkern::attn {
namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 8;

struct JoinParams {
  Partials partials;
  Output output;
  Divisor group;
  Divisor vectors_per_row;  // of four columns
  int tile_rows;
};

// Four columns of a row, over the pieces so far.
struct Sum {
  template <int kCount>
  HOPKERN_DEVICE void add(const float (&lse)[kCount], const float4 (&pieces)[kCount]) {
    float raised = reference;
#pragma unroll
    for (const float each : lse) raised = fmaxf(raised, each);
    const float shrink = fast_exp2(reference - raised);
    reference = raised;
    weights *= shrink;
    out = {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = fast_exp2(lse[i] - reference);
      weights += weight;
      out = {fmaf(pieces[i].x, weight, out.x), fmaf(pieces[i].y, weight, out.y),
             fmaf(pieces[i].z, weight, out.z), fmaf(pieces[i].w, weight, out.w)};
    }
  }

  float reference = kNoMaximum;
  float weights = 0;
  float4 out{};
};

template <class T>
HOPKERN_DEVICE void store(const JoinParams& p, const TilePlace& place, int vector, const Sum& sum) {
  const float factor = sum.weights == 0 ? 0 : fast_reciprocal(sum.weights);
  const float4& out = sum.out;
  const Query query(p.group, place, p.vectors_per_row.quotient(vector));
  const int column = p.vectors_per_row.remainder(vector);
  reinterpret_cast<uint2*>(query.in(p.output.out, place))[column] = {
      pack<T>(out.x * factor, out.y * factor), pack<T>(out.z * factor, out.w * factor)};
  if (column == 0 && p.output.lse.data) {
    *reinterpret_cast<float*>(query.in(p.output.lse, place)) =
        (sum.reference + fast_log2(sum.weights)) * (1 / kLog2E);
  }
}

// A thread has kLoads loads in flight: of kPieces pieces, for each of several vectors.
template <class T, int kPieces>
HOPKERN_DEVICE void join(const JoinParams& p, const TilePlace& place, Sharing sharing, int begin,
                         int end) {
  constexpr int kVectors = kLoads / kPieces;
  const auto* values = reinterpret_cast<const float4*>(p.partials.out);
#pragma unroll 1
  for (int vector = begin + static_cast<int>(threadIdx.x); vector < end;
       vector += kVectors * kThreads) {
    Sum sums[kVectors];
#pragma unroll 1
    for (int first = 0; first < (kVectors > 1 ? 1 : sharing.blocks); first += kPieces) {
      float lse[kVectors][kPieces];
      float4 pieces[kVectors][kPieces];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int own = vector + v * kThreads;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          const bool there = own < end && first + i < sharing.blocks;
          const int top = partial_slot(sharing.first_block + first + i, sharing) * p.tile_rows;
          lse[v][i] = there ? p.partials.lse[top + p.vectors_per_row.quotient(own)] : -INFINITY;
          pieces[v][i] = there ? values[top * p.vectors_per_row.value + own] : float4{};
        }
      }
#pragma unroll
      for (int v = 0; v < kVectors; ++v) sums[v].add(lse[v], pieces[v]);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (vector + v * kThreads < end) store<T>(p, place, vector + v * kThreads, sums[v]);
    }
  }
}

// A block is a slot, and all fit the chip at once. A tile in n pieces has n slots, and each joins
// an n-th of the tile.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) join_kernel(const __grid_constant__ JoinParams p) {
  release_next_grid();
  wait_for_previous_grid();
  const auto [place, sharing] = p.partials.headers[blockIdx.x];
  if (sharing.blocks == 0) return;
  const int vectors = place.rows * p.vectors_per_row.value;
  const int share = round_up(ceil_div(vectors, sharing.blocks), 8);
  const int begin = (static_cast<int>(blockIdx.x) / 2 - sharing.first_block) * share;
  const int end = lesser(begin + share, vectors);
  if (sharing.blocks <= 2) {
    join<T, 2>(p, place, sharing, begin, end);
  } else if (sharing.blocks <= 4) {
    join<T, 4>(p, place, sharing, begin, end);
  } else {
    join<T, kLoads>(p, place, sharing, begin, end);
  }
}

}  // namespace

void launch_join(const Call& call, DType dtype, const Params& params, int tile_rows) {
  const JoinParams join{params.partials, params.output, params.geometry.group,
                        Divisor(params.output.value_size / 4), tile_rows};
  const LaunchShape shape{.grid = {2 * params.plan.blocks}, .threads = kThreads, .overlap = true};
  dtype == DType::kFloat16 ? launch<join_kernel<Half>>(call, shape, join)
                           : launch<join_kernel<BFloat16>>(call, shape, join);
}

}  // namespace hopkern::attn
