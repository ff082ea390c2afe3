// The sums that follow the backward pass's products, each in a fixed order.
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"
#include "ops/attention/sm90/backward/kernels.h"

namespace hopkern::attn::backward {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct SplitSum {
  Rows from;
  Rows to;
  int vectors;  // of eight columns, in a row
};

struct SplitParams {
  SplitSum sums[2];
  Range heads;
  int keys;
  Divisor kv_heads;
  Splits splits;
};

// A thread for each vector of dK (blockIdx.y = 0) and dV.
template <class T>
__global__ void __launch_bounds__(kThreads) add_splits(const __grid_constant__ SplitParams p) {
  const SplitSum& sum = p.sums[blockIdx.y];
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / sum.vectors;
  const int vector = static_cast<int>(index - row * sum.vectors);
  wait_for_previous_grid();
  release_next_grid();
  if (row >= int64_t{p.heads.count()} * p.keys) return;
  const int unit = p.heads.begin + static_cast<int>(row / p.keys);
  const int key = static_cast<int>(row % p.keys);
  const int batch = p.kv_heads.quotient(unit);
  const int head = p.kv_heads.remainder(unit);
  float2 totals[4] = {};
  const auto add = [&](int i, float2 pair) {
    totals[i] = {totals[i].x + pair.x, totals[i].y + pair.y};
  };
  const char* from = sum.from.row(batch, key, head * p.splits.count());
#pragma unroll 4
  for (int split = 0; split < p.splits.count(); ++split, from += sum.from.head_stride) {
    if (p.splits.are_wide()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) add(i, reinterpret_cast<const float2*>(from)[4 * vector + i]);
    } else {
      const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(from) + vector);
      add(0, unpack<T>(bits.x));
      add(1, unpack<T>(bits.y));
      add(2, unpack<T>(bits.z));
      add(3, unpack<T>(bits.w));
    }
  }
  const auto pair = [&](int i) { return pack<T>(totals[i].x, totals[i].y); };
  auto* to = reinterpret_cast<uint4*>(sum.to.row(batch, key, head));
  to[vector] = {pair(0), pair(1), pair(2), pair(3)};
}

struct SinkParams {
  const RowPair* row_pairs;
  int64_t pairs;  // for each head
  const void* sinks;
  DType dtype;
  float* gradients;
};

constexpr int kSinkThreads = kWarp * kWarp;

// A sink is a key with no value: dSink = -Σ 2^(sink - LSE) Δ. A block for each head.
__global__ void __launch_bounds__(kSinkThreads)
    sink_gradients(const __grid_constant__ SinkParams p) {
  auto& warp_sums = dynamic_shared<float[kWarp]>();
  wait_for_previous_grid();
  release_next_grid();
  const unsigned head = blockIdx.x;
  const auto read = [&]<class T>(T) { return float{static_cast<const T*>(p.sinks)[head]}; };
  const float sink = kLog2E * (p.dtype == DType::kFloat32   ? read(float{})
                               : p.dtype == DType::kFloat16 ? read(Half{})
                                                            : read(BFloat16{}));
  float sum = 0;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < p.pairs; i += kSinkThreads) {
    const RowPair pair = p.row_pairs[head * p.pairs + i];
    sum -= fast_exp2(sink - pair.lse[0]) * pair.delta[0] +
           fast_exp2(sink - pair.lse[1]) * pair.delta[1];
  }
  sum = lane_sum(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = lane_sum(warp_sums[lane_index()]);
  if (threadIdx.x == 0) p.gradients[head] = sum;
}

}  // namespace

void sum_splits(const Call& call, DType dtype, const Problem& problem, Range heads,
                const Rows& k_grad, const Rows& v_grad) {
  const int keys = problem.k_extents.limit;
  const SplitParams p{.sums = {{problem.k_grad, k_grad, problem.key_size / 8},
                               {problem.v_grad, v_grad, problem.value_size / 8}},
                      .heads = heads,
                      .keys = keys,
                      .kv_heads = problem.geometry.kv_heads,
                      .splits = problem.splits};
  const int64_t threads =
      int64_t{heads.count()} * keys * greater(p.sums[0].vectors, p.sums[1].vectors);
  const LaunchShape shape{
      .grid = {ceil_div(threads, kThreads), 2}, .threads = kThreads, .dependent_launch = true};
  with_half(dtype, [&]<class T>(T) { launch<add_splits<T>>(call, shape, p); });
}

void sum_sink_gradients(const Call& call, const Problem& problem, const Tensor& sinks,
                        const Tensor& gradients) {
  if (problem.heads == 0) return;
  launch<sink_gradients, kWarp * sizeof(float)>(
      call, {.grid = {problem.heads}, .threads = kSinkThreads, .dependent_launch = true},
      SinkParams{problem.row_pairs, int64_t{problem.capacity.queries} * (kPaddedRows / 2),
                 sinks.data, sinks.dtype, static_cast<float*>(gradients.data)});
}

}  // namespace hopkern::attn::backward
