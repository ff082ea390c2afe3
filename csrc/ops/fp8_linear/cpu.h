// FP8 linear and its quantizer on the CPU. The arguments have been checked.
#pragma once

#include "cpu/isa.h"
#include "ops/fp8_linear/hopper.h"

namespace hopkern::fp8 {

template <cpu::Isa isa>
void linear_cpu(cpu::Target<isa> target, const Context& context, const LinearArgs& args);

template <cpu::Isa isa>
void quantize_cpu(cpu::Target<isa> target, const Context& context, const Tensor& x,
                  const Tensor& values, const Tensor& scale, const QuantizeFp8Options& options);

}  // namespace hopkern::fp8
