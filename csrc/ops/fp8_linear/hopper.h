// FP8 linear and its quantizer on Hopper. The arguments have been checked.
#pragma once

#include "hopkern/fp8_linear.h"

namespace hopkern::fp8 {

struct LinearArgs {
  const Tensor& x;
  const Tensor& weight;
  const Tensor& weight_scale;
  const Tensor& out;
  const Fp8LinearOptions& options;
  Granularity input_granularity;
  Granularity weight_granularity;
};

void linear_hopper(const Context& context, const LinearArgs& args);
void quantize_hopper(const Context& context, const Tensor& x, const Tensor& values,
                     const Tensor& scale, const QuantizeFp8Options& options);

}  // namespace hopkern::fp8
