// merge_attention: a weighted mean of two results, a warp for each row.
#include "core/check.h"
#include "gpu/launch.cuh"
#include "ops/attention/entries.h"
#include "ops/attention/sm90/softmax.cuh"

namespace hopkern::attn {
namespace {

constexpr int kThreads = 256;

struct Side {
  void* out;  // [rows, size]
  float* lse;
  int64_t row_stride;
};

struct MergeParams {
  Side a, b, merged;
  int64_t rows;
  int64_t size;
};

template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ MergeParams p) {
  constexpr int kVector = 16 / sizeof(T);
  struct alignas(16) Vector {
    T values[kVector];
  };
  const int64_t row = int64_t{blockIdx.x} * (kThreads / kWarp) + warp_index();
  if (row >= p.rows) return;
  const float max_lse = fmaxf(fmaxf(p.a.lse[row], p.b.lse[row]), kNoMaximum);
  const float weight_a = expf(p.a.lse[row] - max_lse);
  const float weight_b = expf(p.b.lse[row] - max_lse);
  const float sum = weight_a + weight_b;
  __syncwarp();  // the result may overwrite an input
  if (lane_index() == 0) p.merged.lse[row] = max_lse + logf(sum);

  // A side with no keys counts for nothing, whatever its output holds.
  const auto part = [](T value, float share) { return share == 0 ? 0 : float{value} * share; };
  const float share_a = sum == 0 ? 0 : weight_a / sum;
  const float share_b = sum == 0 ? 0 : weight_b / sum;
  const T* a = static_cast<const T*>(p.a.out) + row * p.a.row_stride;
  const T* b = static_cast<const T*>(p.b.out) + row * p.b.row_stride;
  T* merged = static_cast<T*>(p.merged.out) + row * p.merged.row_stride;
  const int64_t vectors = p.size / kVector;
  for (int64_t i = lane_index(); i < vectors; i += kWarp) {
    Vector left = reinterpret_cast<const Vector*>(a)[i];
    const Vector right = reinterpret_cast<const Vector*>(b)[i];
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      left.values[j] = T(part(left.values[j], share_a) + part(right.values[j], share_b));
    }
    reinterpret_cast<Vector*>(merged)[i] = left;
  }
  if (const int64_t i = vectors * kVector + lane_index(); i < p.size) {
    merged[i] = T(part(a[i], share_a) + part(b[i], share_b));
  }
}

Side side(const Tensor& out, const Tensor& lse) {
  return {out.data, static_cast<float*>(lse.data), out.stride(0)};
}

}  // namespace

void run(sm90::Target /*target*/, const Context& context, const Merge& args) {
  const auto& [a, b, merged] = args;
  const DType dtype = a.out.dtype;
  if (a.lse.numel() == 0) return;
  Call call(context, a.out.device);
  const MergeParams params{
      side(call.aligned_matrix(a.out), call.contiguous(a.lse)),
      side(call.aligned_matrix(b.out), call.contiguous(b.lse)),
      side(call.aligned_matrix_output(merged.out), call.contiguous_output(merged.lse)),
      a.lse.numel(), a.out.size(-1)};
  const LaunchShape shape{.grid = {ceil_div(params.rows, kThreads / kWarp)}, .threads = kThreads};
  if (dtype == DType::kFloat16) launch<merge_kernel<Half>>(call, shape, params);
  if (dtype == DType::kBFloat16) launch<merge_kernel<BFloat16>>(call, shape, params);
  if (dtype == DType::kFloat32) launch<merge_kernel<float>>(call, shape, params);
  call.finish();
}

}  // namespace hopkern::attn
