// The CPU's quantizer, which an FP8 product also runs on an input that is not FP8.
#pragma once

#include <algorithm>
#include <limits>

#include "arch/cpu/call.h"
#include "arch/cpu/simd/convert.h"
#include "hopkern/fp8_linear.h"

namespace hopkern::gemm {
inline namespace HOPKERN_ISA {

// The scales of one row of x, by block. Where blocks share a scale, the step is zero.
inline cpu::Row scales_of_row(const Tensor& scale, Granularity granularity, int64_t row) {
  if (granularity == Granularity::kTensor) return {static_cast<char*>(scale.data), 1, 0};
  cpu::Row scales = cpu::nth_row(scale, row);
  if (granularity == Granularity::kToken) scales.step = 0;
  return scales;
}

// A finite reciprocal keeps zeros at zero when the scale is zero.
inline float reciprocal(float scale) {
  constexpr float kFinite = std::numeric_limits<float>::max();
  return std::clamp(1 / scale, -kFinite, kFinite);
}

// Calls body(row) for each row, in jobs of a fair size.
template <class Body>
void for_each_row(const cpu::Call& call, int64_t rows, int64_t columns, Body body) {
  const int64_t job_rows = ceil_div(16384, columns + 1);
  call.for_each(ceil_div(rows, job_rows), [&](int64_t job) {
    for (int64_t row = job * job_rows; row < lesser((job + 1) * job_rows, rows); ++row) body(row);
  });
}

// `values` may have more rows than x, and another rank.
void quantize_rows(cpu::Call& call, const Tensor& x, const Tensor& values, const Tensor& scale,
                   const QuantizeFp8Options& options);

}  // namespace HOPKERN_ISA
}  // namespace hopkern::gemm
