#include "hopkern/delta_rule.h"

#include "binding/arguments.h"

namespace hopkern::binding {
namespace {

DeltaRuleInputs read_inputs(Arguments& in) {
  return {.q = in.tensor("q"),
          .k = in.tensor("k"),
          .v = in.tensor("v"),
          .g = in.tensor("g"),
          .beta = in.tensor("beta"),
          .a_log = in.optional_tensor("a_log"),
          .dt_bias = in.optional_tensor("dt_bias"),
          .initial_state = in.optional_tensor("initial_state")};
}

DeltaRuleOptions read_options(Arguments& in) {
  return {.cu_seqlens = in.optional_tensor("cu_seqlens"),
          .scale = in.optional_real("scale"),
          .normalize_qk = in.flag("normalize_qk"),
          .sigmoid_beta = in.flag("sigmoid_beta"),
          .allow_neg_eigval = in.flag("allow_neg_eigval"),
          .state_v_first = in.flag("state_v_first")};
}

}  // namespace

HOPKERN_OPERATOR(gated_delta_rule) {
  const DeltaRuleInputs inputs = read_inputs(in);
  const DeltaRuleOptions options = read_options(in);
  const Tensor out = in.tensor("out");
  gated_delta_rule(in.context(), inputs, options, out, in.optional_tensor("final_state"));
}

HOPKERN_OPERATOR(gated_delta_rule_backward) {
  const DeltaRuleInputs inputs = read_inputs(in);
  const DeltaRuleOptions options = read_options(in);
  const Tensor grad_out = in.tensor("grad_out");
  const auto grad_final_state = in.optional_tensor("grad_final_state");
  gated_delta_rule_backward(in.context(), inputs, options, grad_out, grad_final_state,
                            read_inputs(in));
}

HOPKERN_OPERATOR(gated_delta_rule_decode) {
  const DeltaRuleInputs inputs = read_inputs(in);
  const DeltaRuleOptions options = read_options(in);
  const Tensor state_indices = in.tensor("state_indices");
  gated_delta_rule_decode(in.context(), inputs, options, state_indices, in.tensor("out"));
}

}  // namespace hopkern::binding
