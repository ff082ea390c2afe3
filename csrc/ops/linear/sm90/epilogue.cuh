// From a sum of FP8 products to an output value: scales, bias and activation.
#pragma once

#include "arch/sm90/tile.cuh"
#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {

HOPKERN_DEVICE const void* bias_address(const Epilogue& epilogue, int channel) {
  const int bytes = epilogue.bias_dtype == DType::kFloat32 ? 4 : 2;
  return static_cast<const char*>(epilogue.bias) + channel * epilogue.bias_stride * bytes;
}

HOPKERN_DEVICE float load_bias(const Epilogue& epilogue, int channel) {
  const void* bias = bias_address(epilogue, channel);
  if (epilogue.bias_dtype == DType::kFloat32) return *static_cast<const float*>(bias);
  const uint32_t bits = *static_cast<const uint16_t*>(bias);
  return epilogue.bias_dtype == DType::kFloat16 ? gpu::unpack<gpu::Half>(bits).x
                                                : gpu::unpack<gpu::BFloat16>(bits).x;
}

// A tile's scales and bias, in shared memory.
template <int kRows, int kChannels>
struct alignas(16) EpilogueTables {
  // Each thread fills one entry of each table, with all its loads in flight together.
  HOPKERN_DEVICE void fill(const Epilogue& epilogue, const Extents& extents, int first_row,
                           int first_channel, int index) {
    const int row = lesser(first_row + index, extents.rows - 1);
    const int channel = lesser(first_channel + lesser(index, kChannels - 1), extents.channels - 1);
    const auto& [input, weight] = epilogue.scales;
    const float row_scale = input.data != nullptr ? *input.at(row) : 1.0F;
    const float channel_scale = weight.data != nullptr ? *weight.at(channel) : 1.0F;
    const float bias = epilogue.bias != nullptr ? load_bias(epilogue, channel) : 0.0F;
    if (index < kRows) row_scales[index] = row_scale;
    if (index < kChannels) channels[index] = {channel_scale, bias};
  }

  float2 channels[kChannels];  // scale, bias
  float row_scales[kRows];
};

HOPKERN_DEVICE float gelu(float y) { return 0.5F * y * (1.0F + erff(y * 0.70710678F)); }

// SiLU, or GELU's tanh form. Both are y * sigmoid(y * (linear + cubic * y^2)).
HOPKERN_DEVICE float gated(float y, bool silu) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kGeluSlope = 2 * 0.79788456F * kLog2E;  // 2 sqrt(2 / pi), for powers of two
  const float linear = silu ? -kLog2E : -kGeluSlope;
  const float cubic = silu ? 0.0F : -kGeluSlope * 0.044715F;
  return y * gpu::fast_reciprocal(1.0F + gpu::fast_exp2(y * fmaf(cubic * y, y, linear)));
}

// Registers cannot be indexed, so the values rotate past one copy of the activations' long code.
template <int kCount>
HOPKERN_DEVICE void activate(float (&values)[kCount], Activation activation) {
  constexpr int kBatch = kCount % 8 == 0 ? 8 : 4;
  if (activation == Activation::kNone) return;
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    float batch[kBatch];
    if (activation == Activation::kGelu) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = gelu(values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = gated(values[i], activation == Activation::kSilu);
    }
#pragma unroll
    for (int i = 0; i < kCount - kBatch; ++i) values[i] = values[i + kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[kCount - kBatch + i] = batch[i];
  }
}

// Turns sums into outputs. `row` is the thread's upper one in the tile, and the sums begin at the
// tile's `channel`.
template <int kColumns, int kRows, int kChannels>
HOPKERN_DEVICE void apply_epilogue(sm90::Accumulator<kColumns>& sum,
                                   const EpilogueTables<kRows, kChannels>& tables, int row,
                                   int channel, Activation activation) {
  const float upper = tables.row_scales[row];
  const float lower = tables.row_scales[row + 8];
  const float2* entries = &tables.channels[channel + sum.column(0)];
#pragma unroll
  for (int i = 0; i < sum.kSize; i += 4) {
    const float4 two = *reinterpret_cast<const float4*>(&entries[sum.column_step(i)]);
    sum[i] = fmaf(sum[i] * upper, two.x, two.y);
    sum[i + 1] = fmaf(sum[i + 1] * upper, two.z, two.w);
    sum[i + 2] = fmaf(sum[i + 2] * lower, two.x, two.y);
    sum[i + 3] = fmaf(sum[i + 3] * lower, two.z, two.w);
  }
  activate(sum.values, activation);
}

// The same bits from transposed sums. `channel` is the thread's upper one in the tile.
template <int kRows, int kChannels>
HOPKERN_DEVICE void apply_swapped_epilogue(sm90::Accumulator<kRows>& sum,
                                           const EpilogueTables<kRows, kChannels>& tables,
                                           int channel, Activation activation) {
  const float2 upper = tables.channels[channel];
  const float2 lower = tables.channels[channel + 8];
  const float* scales = &tables.row_scales[sum.column(0)];
#pragma unroll
  for (int i = 0; i < sum.kSize; i += 4) {
    const float2 two = *reinterpret_cast<const float2*>(&scales[sum.column_step(i)]);
    sum[i] = fmaf(sum[i] * two.x, upper.x, upper.y);
    sum[i + 1] = fmaf(sum[i + 1] * two.y, upper.x, upper.y);
    sum[i + 2] = fmaf(sum[i + 2] * two.x, lower.x, lower.y);
    sum[i + 3] = fmaf(sum[i + 3] * two.y, lower.x, lower.y);
  }
  activate(sum.values, activation);
}

}  // namespace hopkern::gemm
