// The kernels' operands and launchers. Every tensor here is a matrix with aligned rows.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "gpu/call.h"
#include "hopkern/fp8_linear.h"
#include "ops/linear/scales.h"
#include "ops/linear/sm90/plan.h"

namespace hopkern::gemm {

// A stride is zero along a dimension in which the scale is shared.
struct Scales {
  float* data = nullptr;
  int64_t row_stride = 0;
  int64_t block_stride = 0;

  [[nodiscard]] HOPKERN_HOST_DEVICE float* at(int row, int block = 0) const {
    return data + row * row_stride + block * block_stride;
  }
};

// Scales of x and of the weight. One with no data counts as 1.
struct ScalePair {
  Scales input;
  Scales weight;

  [[nodiscard]] HOPKERN_HOST_DEVICE bool any() const {
    return input.data != nullptr || weight.data != nullptr;
  }
};

struct Epilogue {
  ScalePair scales;  // those that do not change along K
  const void* bias = nullptr;
  int64_t bias_stride = 0;
  DType bias_dtype = DType::kFloat32;
  Activation activation = Activation::kNone;
};

// values[row] = x[row] / scales[row] for x's rows, and zero for the rest.
struct Quantization {
  const void* x = nullptr;
  uint8_t* values = nullptr;
  int64_t x_stride = 0;
  int64_t values_stride = 0;
  int rows = 0;
  int padded_rows = 0;
  int depth = 0;
  Divisor segments;  // in a row. A warp takes one at a time
  Scales scales;

  static constexpr int kSegment = 256;
};

// The first blocks of K in each of the weight's rows, or in each part of a split.
struct Prefetch {
  const uint8_t* weight = nullptr;  // or nothing is fetched
  int64_t stride = 0;
  int channels = 0;
  int last_block = 0;
  Divisor blocks;
  int pause = 0;
};

struct Product {
  Tensor x;
  Tensor weight;
  Tensor out;
  ScalePair block_scales;  // those that change along K. A row of the weight's is 128 channels
  Epilogue epilogue;
  Quantization side_output;  // for 16-bit x, if it has `values`
};

inline Extents extents_of(const Product& product) {
  return {.rows = static_cast<int>(product.x.size(0)),
          .channels = static_cast<int>(product.weight.size(0)),
          .depth = static_cast<int>(product.x.size(1)),
          .block_scales = product.block_scales.weight.data != nullptr};
}

inline Prefetch prefetch_of(const Product& product, const Prefetching& prefetching) {
  if (prefetching.blocks == 0) return {};
  const Extents extents = extents_of(product);
  return {.weight = static_cast<const uint8_t*>(product.weight.data),
          .stride = product.weight.stride(0),
          .channels = extents.channels,
          .last_block = (extents.depth - 1) / kBlock,
          .blocks = Divisor(prefetching.blocks),
          .pause = prefetching.pause};
}

// With `dynamic`, this also finds and writes the scales. Without, it can prefetch a weight.
void launch_quantize(gpu::Call& call, const Quantization& job, DType dtype, Granularity granularity,
                     bool dynamic, const Prefetch& prefetch = {});

// One for each dtype of x. The last two quantize it, and take no block scales.
void launch_split_fp8(const gpu::Call& call, const Product& product, const Plan& plan);
void launch_split_bf16(const gpu::Call& call, const Product& product, const Plan& plan);
void launch_split_fp16(const gpu::Call& call, const Product& product, const Plan& plan);

// x is FP8, and K is not zero.
void launch_persistent(const gpu::Call& call, const Product& product, const Plan& plan);
void launch_swapped(const gpu::Call& call, const Product& product, const Plan& plan);

}  // namespace hopkern::gemm
