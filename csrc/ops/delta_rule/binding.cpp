#include "binding/entry.h"
#include "hopkern/error.h"
#include "ops/delta_rule/entries.h"

namespace hopkern::binding {
namespace {

DeltaRuleInputs read_inputs(const Record& in) {
  return {.q = in.tensor("q"),
          .k = in.tensor("k"),
          .v = in.tensor("v"),
          .g = in.tensor("g"),
          .beta = in.tensor("beta"),
          .a_log = in.optional_tensor("a_log"),
          .dt_bias = in.optional_tensor("dt_bias"),
          .initial_state = in.optional_tensor("initial_state")};
}

DeltaRuleOptions read_options(const Record& in, const std::optional<Tensor>& kept_states = {}) {
  return {.cu_seqlens = in.optional_tensor("cu_seqlens"),
          .scale = in.optional_real("scale"),
          .normalize_qk = in.flag("normalize_qk"),
          .sigmoid_beta = in.flag("sigmoid_beta"),
          .allow_neg_eigval = in.flag("allow_neg_eigval"),
          .state_v_first = in.flag("state_v_first"),
          .kept_states = kept_states};
}

}  // namespace

// Of v's four sizes, and the number of packed sequences or None.
HOPKERN_FUNCTION(kept_states_bytes) {
  if (arguments.size() != 5) throw TypeError("kept_states_bytes takes five arguments");
  const auto size = [&](int i) {
    const int64_t value = PyLong_AsLongLong(arguments[i]);
    if (PyErr_Occurred() != nullptr) throw PythonError();
    return value;
  };
  const auto sequences = arguments[4] == Py_None ? std::nullopt : std::optional(size(4));
  return PyLong_FromLongLong(kept_states_bytes(size(0), size(1), size(2), size(3), sequences));
}

HOPKERN_OPERATOR(gated_delta_rule) {
  const DeltaRuleInputs inputs = read_inputs(in);
  call.run(inputs.q.device, gated_delta_rule, inputs,
           read_options(in, call.out.optional_tensor("kept_states")), call.output("out"),
           call.out.optional_tensor("final_state"));
}

HOPKERN_OPERATOR(gated_delta_rule_backward) {
  const Record rule = in.record("rule");
  const DeltaRuleInputs inputs = read_inputs(rule);
  call.run(inputs.q.device, gated_delta_rule_backward, inputs,
           read_options(rule, in.optional_tensor("kept_states")), in.tensor("grad_out"),
           in.optional_tensor("grad_final_state"), read_inputs(call.out));
}

HOPKERN_OPERATOR(gated_delta_rule_decode) {
  const Record rule = in.record("rule");
  const DeltaRuleInputs inputs = read_inputs(rule);
  call.run(inputs.q.device, gated_delta_rule_decode, inputs, read_options(rule),
           in.tensor("state_indices"), call.output("out"));
}

HOPKERN_OPERATOR(gated_delta_rule_drafts) {
  const Record rule = in.record("rule");
  const delta::DraftArgs args{.inputs = read_inputs(rule),
                              .options = read_options(rule),
                              .pool = in.tensor("pool"),
                              .state_indices = in.tensor("state_indices"),
                              .writes = call.out.has("pool"),
                              .out = call.output("out"),
                              .states = call.out.optional_tensor("states"),
                              .indices = in.optional_tensor("indices"),
                              .parents = in.optional_tensor("parents"),
                              .steps = in.integer("steps")};
  call.run(args.out.device, delta::gated_delta_rule_drafts, args);
}

}  // namespace hopkern::binding
