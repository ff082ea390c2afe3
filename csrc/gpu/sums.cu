// A block takes one 32-byte sector of every row.
#include "core/arithmetic.h"
#include "gpu/launch.cuh"
#include "gpu/sums.h"

namespace hopkern::gpu {
namespace {

constexpr int kColumns = 8;
constexpr int kThreads = 512;

using Terms = float[kThreads];  // [rows at once, kColumns]

struct Params {
  const float* partial;
  float* out;
  int64_t rows, columns;
};

__global__ void __launch_bounds__(kThreads) sum_rows_kernel(const __grid_constant__ Params p) {
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t column = int64_t{blockIdx.x} * kColumns + thread % kColumns;
  const int64_t rows = column < p.columns ? p.rows : 0;
  float total = 0;
#pragma unroll 8
  for (int64_t row = thread / kColumns; row < rows; row += kThreads / kColumns) {
    total += p.partial[row * p.columns + column];
  }
  auto& terms = dynamic_shared<Terms>();
  for (int half = kThreads / 2; half >= kColumns; half /= 2) {
    if (thread >= half && thread < 2 * half) terms[thread] = total;
    __syncthreads();
    if (thread < half) total += terms[thread + half];
  }
  if (thread < kColumns && column < p.columns) p.out[column] = total;
}

}  // namespace

void sum_rows(Call& call, const Tensor& out, const float* partial, int64_t rows) {
  const Params p{partial, static_cast<float*>(call.contiguous_output(out).data), rows, out.numel()};
  if (p.columns == 0) return;
  launch<sum_rows_kernel, sizeof(Terms)>(
      call, {.grid = {ceil_div(p.columns, kColumns)}, .threads = kThreads}, p);
}

}  // namespace hopkern::gpu
