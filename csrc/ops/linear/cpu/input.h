// x as the product takes it: normalised, and rounded to the weight's dtype.
#pragma once

#include <optional>

#include "arch/cpu/simd/matrix.h"
#include "ops/linear/cpu/quantize.h"
#include "ops/linear/entries.h"
#include "ops/linear/scales.h"

namespace hopkern::gemm {
inline namespace HOPKERN_ISA {

// The scales of a 16-bit row.
inline cpu::Row no_scales() {
  static float one = 1;
  return {reinterpret_cast<char*>(&one), 1, 0};
}

// Returns fp32 [rows, K].
inline Tensor normalize(cpu::Call& call, const Tensor& x, const InputNorm& norm) {
  using namespace cpu;
  const int64_t rows = count_rows(x);
  const int64_t depth = x.size(-1);
  const Matrix to = new_matrix(call, rows, depth);
  const Matrix affine = new_matrix(call, 2, depth);
  clear(affine);
  if (norm.weight) read(affine[0], row_at(*norm.weight));
  if (norm.bias) read(affine[1], row_at(*norm.bias));
  const float offset = norm.weight ? norm.weight_offset : 1;
  for_each_row(call, rows, depth, [&](int64_t row) {
    float* const values = to[row];
    read(values, nth_row(x, row));
    if (norm.centered) {
      Floats total{};
      for (int64_t k = 0; k < depth; k += kLanes) total += load(values + k);
      const float mean = sum(total) / static_cast<float>(depth);
      for (int64_t k = 0; k < depth; ++k) values[k] -= mean;
    }
    const float square = dot(values, values, depth) / static_cast<float>(depth);
    const float factor = 1 / __builtin_sqrtf(square + norm.epsilon);
    for (int64_t k = 0; k < depth; k += kLanes) {
      store(values + k,
            load(values + k) * factor * (load(affine[0] + k) + offset) + load(affine[1] + k));
    }
  });
  Tensor result = Tensor::contiguous(to.data, DType::kFloat32, x.device, {rows, depth});
  result.strides[0] = to.stride;
  return result;
}

struct Input {
  Tensor values;
  std::optional<Tensor> scale;
  Granularity granularity = Granularity::kTensor;

  [[nodiscard]] cpu::Row scales(int64_t row) const {
    return scale ? scales_of_row(*scale, granularity, row) : no_scales();
  }
};

inline Input prepare_input(cpu::Call& call, const LinearArgs& args) {
  using namespace cpu;
  const LinearOptions& options = args.options;
  const DType dtype = args.main.weight.dtype;
  const Tensor x = options.norm ? normalize(call, args.x, *options.norm) : args.x;
  if (x.dtype == dtype) return {x, options.input_scale, args.input_granularity};

  const int64_t rows = count_rows(x);
  const int64_t depth = x.size(-1);
  const Tensor values = options.input_fp8
                            ? *options.input_fp8
                            : Tensor::contiguous(call.scratch<char>(rows * depth * size_of(dtype)),
                                                 dtype, x.device, {rows, depth});
  if (!args.is_fp8()) {  // x is the norm's result
    for_each_row(call, rows, depth, [&](int64_t row) {
      write(nth_row(values, row), reinterpret_cast<float*>(nth_row(x, row).data));
    });
    return {values};
  }
  const int64_t blocks = greater<int64_t>(1, ceil_div(depth, kBlock));
  const Tensor scale = options.input_scale
                           ? *options.input_scale
                           : Tensor::contiguous(call.scratch<float>(rows * blocks + 1),
                                                DType::kFloat32, x.device, {rows, blocks});
  quantize_rows(call, x, values, scale, {args.input_granularity, !options.input_scale});
  for (int64_t row = rows; row < values.size(0); ++row) write_zeros(nth_row(values, row));
  return {values, scale, args.input_granularity};
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::gemm
