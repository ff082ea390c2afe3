// A linear layer in bf16, fp16 or FP8 (e4m3), with the steps that models put around it.
//
//   h   = norm(x), rounded to the weight's dtype
//   y   = activation(h * weight^T + bias)
//   out = y * channel_scale + residual
//
// From the product on, all is in fp32 and rounded once. Tensors may have any strides.
//
// FP8 scales are fp32 tensors on the operands' device, and are multipliers: value = FP8 value *
// scale. Their shapes say how many values share one. With B = ceil(K / 128):
//
//   weight [N, K]   one element, [N] or [N, 1], or [ceil(N / 128), B]
//   x [..., K]      one element, [..., 1], or [..., B]
#pragma once

#include <cstdint>
#include <optional>

#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// kSwiglu is silu(gate) * value. The weight's first half is the gate and its second the value, so
// `out` is half as wide, unless LinearOptions::value holds the value apart.
enum class Activation : uint8_t { kNone, kGelu, kGeluTanh, kSilu, kSwiglu };

struct Projection {
  Tensor weight;                // [N, K], bf16, fp16 or FP8
  std::optional<Tensor> scale;  // an FP8 weight's, which needs one
  std::optional<Tensor> bias;   // [N], bf16, fp16 or fp32
};

// x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset) + bias, over each row, in fp32.
struct InputNorm {
  bool centered = false;  // a layer norm, which first subtracts the row's mean. Else an RMS norm
  float epsilon = 1e-6F;
  std::optional<Tensor> weight;  // [K], bf16, fp16 or fp32
  float weight_offset = 0;       // 1 where a model stores the weight less 1. It needs a weight
  std::optional<Tensor> bias;    // [K], bf16, fp16 or fp32
};

struct LinearOptions {
  std::optional<InputNorm> norm;  // not for FP8 x

  // For an FP8 weight. FP8 x needs one. Without it, other x is scaled by amax / 448: per tensor,
  // token or block, as the weight is scaled per tensor, channel or block.
  std::optional<Tensor> input_scale;
  // For an FP8 weight and other x: FP8 [rows >= M, K]. Receives h's M rows, then rows of zeros.
  std::optional<Tensor> input_fp8;

  Activation activation = Activation::kNone;
  // For kSwiglu: the value, with the gate's dtype, shape and kind of scale.
  std::optional<Projection> value;

  std::optional<Tensor> channel_scale;  // [out's width], bf16, fp16 or fp32
  std::optional<Tensor> residual;       // out's shape and dtype, not FP8. It may be `out` itself
  // One element, which an FP8 `out` needs: it then holds clamp(result * (1 / scale), -448, 448).
  std::optional<Tensor> output_scale;

  // For an FP8 weight: lets sums stay in the tensor cores, which keep 14 bits of each step and drop
  // the rest. At K = 4,096 that errs by 0.13% on products of either sign, and by 7% if all have
  // one. An FP8 result's activation may then be off by 2^-10 of its argument.
  bool coarse = false;
};

// x is [..., K], and `out` is [..., N] and may overlap it. Beside a 16-bit weight they have its
// dtype, but `out` may be fp32, and so may an x that goes through a norm. Beside an FP8 weight they
// are bf16, fp16 or fp32, and x may be FP8. With an `output_scale`, `out` is FP8.
HOPKERN_API void linear(const Context& context, const Tensor& x, const Projection& projection,
                        const Tensor& out, const LinearOptions& options = {});

}  // namespace hopkern
