// A linear layer with FP8 (e4m3) weights and activations, and the quantizer for its input.
//
// Scales are fp32 tensors on the operands' device, and are multipliers: value = FP8 value * scale.
// Their shapes say how many values share one. With B = ceil(K / 128):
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

enum class Activation : uint8_t { kNone, kGelu, kGeluTanh, kSilu };

// The values of x that share a scale: all, a row, or 128 neighbours in a row.
enum class Granularity : uint8_t { kTensor, kToken, kBlock };

struct Fp8LinearOptions {
  // FP8 input needs one. Without it, other input is scaled by amax / 448: per tensor, token or
  // block, as the weight is scaled per tensor, channel or block.
  std::optional<Tensor> input_scale;
  std::optional<Tensor> bias;  // [N], bf16, fp16 or fp32
  Activation activation = Activation::kNone;
  // FP8 [rows >= M, K]. Receives the M quantized rows of an x that is not FP8, then rows of zeros.
  std::optional<Tensor> input_fp8;
};

// out = activation(x8 * weight^T * input_scale * weight_scale + bias), where x8 is x if that is
// FP8, else x (bf16, fp16 or fp32) quantized as by quantize_fp8. out is [..., N], bf16 or fp16.
// It may overlap x.
HOPKERN_API void fp8_linear(const Context& context, const Tensor& x, const Tensor& weight,
                            const Tensor& weight_scale, const Tensor& out,
                            const Fp8LinearOptions& options = {});

struct QuantizeFp8Options {
  Granularity granularity = Granularity::kTensor;
  bool dynamic = true;  // write amax / 448 to `scale`. Otherwise `scale` is an input
};

// values = clamp(x * (1 / scale), -448, 448), in fp32, rounded to nearest even. NaN stays NaN.
HOPKERN_API void quantize_fp8(const Context& context, const Tensor& x, const Tensor& values,
                              const Tensor& scale, const QuantizeFp8Options& options = {});

}  // namespace hopkern
