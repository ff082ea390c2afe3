// The gated delta rule on Hopper. The arguments have been checked.
#pragma once

#include "hopkern/delta_rule.h"

namespace hopkern::delta {

// Each throws Unsupported, before any launch, for dtypes and sizes that have no kernel.
void forward_hopper(const Context& context, const DeltaRuleInputs& inputs,
                    const DeltaRuleOptions& options, const Tensor& out,
                    const std::optional<Tensor>& final_state);
void backward_hopper(const Context& context, const DeltaRuleInputs& inputs,
                     const DeltaRuleOptions& options, const Tensor& grad_out,
                     const std::optional<Tensor>& grad_final_state, const DeltaRuleInputs& grads);
void decode_hopper(const Context& context, const DeltaRuleInputs& inputs,
                   const DeltaRuleOptions& options, const Tensor& pool, const Tensor& state_indices,
                   const Tensor& out);

// N, the number of states that a call advances.
inline int64_t count_sequences(const DeltaRuleInputs& inputs, const DeltaRuleOptions& options) {
  return options.cu_seqlens ? options.cu_seqlens->size(0) - 1 : inputs.q.size(0);
}

}  // namespace hopkern::delta
