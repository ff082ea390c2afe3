// DyT on the CPU. The arguments have been checked.
#pragma once

#include "cpu/isa.h"
#include "ops/dyt/hopper.h"

namespace hopkern::dynamic_tanh {

template <cpu::Isa isa>
void cpu_forward(cpu::Target<isa> target, const Context& context, const Inputs& inputs,
                 const Tensor& out);

template <cpu::Isa isa>
void cpu_backward(cpu::Target<isa> target, const Context& context, const Inputs& inputs,
                  const Tensor& grad_out, const DytGradients& gradients);

}  // namespace hopkern::dynamic_tanh
