// A shorter form of linear() for FP8 weights, and the quantizer for their input. linear.h describes
// the scales.
#pragma once

#include <cstdint>
#include <optional>

#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/linear.h"
#include "hopkern/tensor.h"

namespace hopkern {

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
  std::optional<Tensor> residual;  // out's shape and dtype. It may be `out` itself
};

// out = activation(x8 * weight^T * input_scale * weight_scale + bias) + residual, where x8 is x if
// that is FP8, else x (bf16, fp16 or fp32) quantized as by quantize_fp8. out is [..., N], bf16,
// fp16 or fp32. It may overlap x.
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
