// DyT's calls, checked, and the machines that serve them (core/dispatch.h).
#pragma once

#include "core/machines.h"
#include "hopkern/dyt.h"

namespace hopkern::dynamic_tanh {

struct Inputs {
  const Tensor& x;
  const Tensor& alpha;
  const Tensor& weight;
  const DytOptions& options;

  [[nodiscard]] int channel_dim() const { return options.channels_last ? x.rank - 1 : 1; }
};

struct Forward {
  const Inputs& inputs;
  const Tensor& out;
};

struct Backward {
  const Inputs& inputs;
  const Tensor& grad_out;
  const DytGradients& gradients;
};

template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const Forward& args);
void run(gpu::Target target, const Context& context, const Forward& args);

template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const Backward& args);
void run(gpu::Target target, const Context& context, const Backward& args);

}  // namespace hopkern::dynamic_tanh
