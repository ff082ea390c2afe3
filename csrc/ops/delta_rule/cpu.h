// The gated delta rule on the CPU. The arguments have been checked, and so has the index data.
#pragma once

#include "cpu/isa.h"
#include "hopkern/delta_rule.h"

namespace hopkern::delta {

// With `state_indices`, they name each sequence's row of both states.
template <cpu::Isa isa>
void forward_cpu(cpu::Target<isa> target, const Context& context, const DeltaRuleInputs& inputs,
                 const DeltaRuleOptions& options, const Tensor& out,
                 const std::optional<Tensor>& final_state,
                 const std::optional<Tensor>& state_indices);

template <cpu::Isa isa>
void backward_cpu(cpu::Target<isa> target, const Context& context, const DeltaRuleInputs& inputs,
                  const DeltaRuleOptions& options, const Tensor& grad_out,
                  const std::optional<Tensor>& grad_final_state, const DeltaRuleInputs& grads);

}  // namespace hopkern::delta
