// The FP8 calls, checked, and the machines that serve them (core/dispatch.h).
#pragma once

#include <string>

#include "core/machines.h"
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

struct QuantizeArgs {
  const Tensor& x;
  const Tensor& values;
  const Tensor& scale;
  const QuantizeFp8Options& options;
};

template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const LinearArgs& args);
void run(sm90::Target target, const Context& context, const LinearArgs& args);
std::string obstacle(sm90::Target target, const LinearArgs& args);

template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const QuantizeArgs& args);
void run(sm90::Target target, const Context& context, const QuantizeArgs& args);

}  // namespace hopkern::fp8
