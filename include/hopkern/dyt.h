// Dynamic Tanh, weight * tanh(alpha * x) + bias, and Derf, weight * erf(alpha * x + shift) + bias.
#pragma once

#include <optional>

#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// x is bfloat16, float16 or float32. Each parameter, and each parameter's gradient, is float32 or
// has x's dtype. alpha and shift are [] or [1], weight and bias are [channels]. Any strides work.
struct DytOptions {
  std::optional<Tensor> bias;
  std::optional<Tensor> shift;  // selects Derf
  bool channels_last = true;    // false: the channels are dimension 1, as in [N, C, H, W]
};

// What dyt_backward overwrites. A gradient that is left out is not computed.
struct DytGradients {
  Tensor x;
  std::optional<Tensor> alpha;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  std::optional<Tensor> shift;
};

// `out` has x's shape and dtype, and may be x.
HOPKERN_API void dyt(const Context& context, const Tensor& x, const Tensor& alpha,
                     const Tensor& weight, const Tensor& out, const DytOptions& options = {});

// `grad_out` has x's shape and dtype. No gradient depends on options.bias, so it may be left out.
// gradients.x may be x or grad_out.
HOPKERN_API void dyt_backward(const Context& context, const Tensor& x, const Tensor& alpha,
                              const Tensor& weight, const Tensor& grad_out,
                              const DytGradients& gradients, const DytOptions& options = {});

}  // namespace hopkern
