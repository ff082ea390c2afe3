#include <algorithm>
#include <climits>
#include <cmath>
#include <functional>
#include <vector>

#include "core/check.h"
#include "core/dispatch.h"
#include "core/layout.h"
#include "gpu/device.h"
#include "hopkern/delta_rule.h"
#include "ops/delta_rule/entries.h"

namespace hopkern {
namespace {

void check_optional_output(const char* name, const std::optional<Tensor>& tensor,
                           const std::optional<Tensor>& like) {
  HOPKERN_REQUIRE(tensor.has_value() == like.has_value(), name,
                  " must be given if and only if its input is, got ", tensor ? "one" : "none");
  if (tensor && like) check_like(name, *tensor, *like);
}

void check_apart(std::initializer_list<Output> outputs, const DeltaRuleInputs& inputs,
                 Operand another) {
  const auto& [q, k, v, g, beta, a_log, dt_bias, initial_state] = inputs;
  check_writable(outputs, {q, k, v, g, beta, a_log, dt_bias, another});
}

void check_tokens(const DeltaRuleInputs& inputs) {
  const auto& [q, k, v, g, beta, a_log, dt_bias, initial_state] = inputs;
  check_tensor("q", q, kFloating, {kAnySize, kAnySize, kAnySize, kAnySize}, q.device);
  HOPKERN_REQUIRE(q.size(3) > 0, "q must have a head size of at least 1, got shape ", shape_of(q));
  check_like("k", k, q);
  check_tensor("v", v, {q.dtype}, {q.size(0), q.size(1), kAnySize, kAnySize}, q.device);
  const int64_t heads = v.size(2);
  HOPKERN_REQUIRE(heads == q.size(2) || (heads > 0 && q.size(2) > 0 && heads % q.size(2) == 0),
                  "v must have a multiple of q's ", q.size(2), " heads, got ", heads);
  check_tensor("g", g, kFloating, {q.size(0), q.size(1), heads}, q.device);
  check_tensor("beta", beta, kFloating, {q.size(0), q.size(1), heads}, q.device);
  HOPKERN_REQUIRE(a_log || !dt_bias, "a_log must be given with dt_bias, got none");
  check_tensor("a_log", a_log, kFloating, {heads}, q.device);
  check_tensor("dt_bias", dt_bias, kFloating, {heads}, q.device);
}

void check_offsets(const Context& context, const Tensor& offsets, const Tensor& q) {
  check_tensor("cu_seqlens", offsets, kIndices, {kAnySize}, q.device);
  HOPKERN_REQUIRE(offsets.size(0) > 0, "cu_seqlens must have at least one entry, got none");
  HOPKERN_REQUIRE(q.size(0) == 1, "q must have a batch size of 1 with cu_seqlens, got ", q.size(0));
  const auto values = gpu::indices_to_check(context, offsets);
  if (!values) return;
  const auto fall = std::ranges::adjacent_find(*values, std::greater<>());
  HOPKERN_REQUIRE(fall == values->end(), "cu_seqlens must not decrease, got ", fall[0], " before ",
                  fall[1]);
  HOPKERN_REQUIRE(values->front() >= 0 && values->back() <= q.size(1),
                  "cu_seqlens must lie between 0 and the ", q.size(1), " tokens, got ",
                  values->front(), " to ", values->back());
}

void check_kept(const Tensor& kept, const DeltaRuleInputs& inputs,
                const DeltaRuleOptions& options) {
  const Tensor& v = inputs.v;
  check_tensor("kept_states", kept, {DType::kUInt8}, {kAnySize}, v.device);
  const int64_t bytes =
      kept_states_bytes(v.size(0), v.size(1), v.size(2), v.size(3), delta::packed_count(options));
  HOPKERN_REQUIRE(kept.size(0) >= bytes && has_aligned_rows(kept), "kept_states must be at least ",
                  bytes, " contiguous bytes from a multiple of 16, got ", kept.size(0));
}

void check_call(const Context& context, const DeltaRuleInputs& inputs,
                const DeltaRuleOptions& options) {
  check_tokens(inputs);
  HOPKERN_REQUIRE(std::isfinite(options.scale.value_or(1)), "scale must be finite, got ",
                  options.scale.value_or(1));
  HOPKERN_REQUIRE(options.sigmoid_beta || !options.allow_neg_eigval,
                  "allow_neg_eigval must be false unless beta's sigmoid is fused, got true");
  if (options.cu_seqlens) check_offsets(context, *options.cu_seqlens, inputs.q);
  if (options.kept_states) check_kept(*options.kept_states, inputs, options);
}

void check_state(const char* name, const std::optional<Tensor>& state, int64_t rows,
                 const DeltaRuleInputs& inputs, const DeltaRuleOptions& options) {
  const Tensor& first = options.state_v_first ? inputs.v : inputs.k;
  const Tensor& second = options.state_v_first ? inputs.k : inputs.v;
  check_tensor(name, state, {first.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32},
               {rows, inputs.v.size(2), first.size(3), second.size(3)}, first.device);
}

// Its last three dimensions are a state's.
void check_pool(const char* name, const Tensor& pool, const DeltaRuleInputs& inputs,
                const DeltaRuleOptions& options, bool has_steps = false) {
  const int64_t heads = inputs.v.size(2);
  const int64_t first = (options.state_v_first ? inputs.v : inputs.k).size(3);
  const int64_t second = (options.state_v_first ? inputs.k : inputs.v).size(3);
  const DType widest = inputs.v.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  check_dtype(name, pool, {widest, DType::kBFloat16, DType::kFloat16});
  has_steps ? check_shape(name, pool, {kAnySize, kAnySize, heads, first, second})
            : check_shape(name, pool, {kAnySize, heads, first, second});
  check_device(name, pool, inputs.v.device);
}

void check_pool_rows(const Context& context, const Tensor& state_indices, int64_t rows) {
  auto values = gpu::indices_to_check(context, state_indices);
  if (!values) return;
  std::erase_if(*values, [](int64_t index) { return index < 0; });
  std::ranges::sort(*values);
  HOPKERN_REQUIRE(values->empty() || values->back() < rows, "state_indices must be below the ",
                  rows, " rows of initial_state, got ", values->back());
  const auto repeat = std::ranges::adjacent_find(*values);
  HOPKERN_REQUIRE(repeat == values->end(), "state_indices must not name a row twice, got ", *repeat,
                  " twice");
}

}  // namespace

void gated_delta_rule(const Context& context, const DeltaRuleInputs& inputs,
                      const DeltaRuleOptions& options, const Tensor& out,
                      const std::optional<Tensor>& final_state) {
  check_call(context, inputs, options);
  const int64_t sequences = delta::count_sequences(inputs, options);
  check_state("initial_state", inputs.initial_state, sequences, inputs, options);
  check_like("out", out, inputs.v);
  check_state("final_state", final_state, sequences, inputs, options);
  check_apart({{"out", out}, {"final_state", final_state}, {"kept_states", options.kept_states}},
              inputs, inputs.initial_state);
  dispatch(context, inputs.q, delta::Forward{inputs, options, out, final_state, {}});
}

void gated_delta_rule_backward(const Context& context, const DeltaRuleInputs& inputs,
                               const DeltaRuleOptions& options, const Tensor& grad_out,
                               const std::optional<Tensor>& grad_final_state,
                               const DeltaRuleInputs& grads) {
  check_call(context, inputs, options);
  const int64_t sequences = delta::count_sequences(inputs, options);
  check_state("initial_state", inputs.initial_state, sequences, inputs, options);
  check_like("grad_out", grad_out, inputs.v);
  check_state("grad_final_state", grad_final_state, sequences, inputs, options);
  check_like("grads.q", grads.q, inputs.q);
  check_like("grads.k", grads.k, inputs.k);
  check_like("grads.v", grads.v, inputs.v);
  check_like("grads.g", grads.g, inputs.g);
  check_like("grads.beta", grads.beta, inputs.beta);
  check_optional_output("grads.a_log", grads.a_log, inputs.a_log);
  check_optional_output("grads.dt_bias", grads.dt_bias, inputs.dt_bias);
  check_optional_output("grads.initial_state", grads.initial_state, inputs.initial_state);
  check_writable({{"grads.q", grads.q},
                  {"grads.k", grads.k},
                  {"grads.v", grads.v},
                  {"grads.g", grads.g},
                  {"grads.beta", grads.beta},
                  {"grads.a_log", grads.a_log},
                  {"grads.dt_bias", grads.dt_bias},
                  {"grads.initial_state", grads.initial_state}},
                 {inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta, inputs.a_log, inputs.dt_bias,
                  inputs.initial_state, grad_out, grad_final_state, options.kept_states});
  dispatch(context, inputs.q, delta::Backward{inputs, options, grad_out, grad_final_state, grads});
}

void gated_delta_rule_decode(const Context& context, const DeltaRuleInputs& inputs,
                             const DeltaRuleOptions& options, const Tensor& state_indices,
                             const Tensor& out) {
  check_call(context, inputs, options);
  if (!inputs.initial_state) {
    fail<ValueError>("initial_state must be a pool of states with state_indices, got none");
  }
  check_pool("initial_state", *inputs.initial_state, inputs, options);
  check_tensor("state_indices", state_indices, kIndices, {delta::count_sequences(inputs, options)},
               inputs.q.device);
  check_pool_rows(context, state_indices, inputs.initial_state->size(0));
  check_like("out", out, inputs.v);
  check_apart({{"out", out}, {"initial_state", inputs.initial_state}}, inputs, state_indices);
  dispatch(context, inputs.q,
           delta::Forward{inputs, options, out, inputs.initial_state, state_indices});
}

void delta::gated_delta_rule_drafts(const Context& context, const DraftArgs& args) {
  const DeltaRuleInputs& inputs = args.inputs;
  const Device device = inputs.q.device;
  check_call(context, inputs, args.options);
  const int64_t sequences = count_sequences(inputs, args.options);
  check_pool("initial_state", args.pool, inputs, args.options);
  check_tensor("state_indices", args.state_indices, kIndices, {sequences}, device);
  check_like("out", args.out, inputs.v);
  check_apart({{"out", args.out}, {"initial_state", args.pool}}, inputs, args.state_indices);
  if (args.states) {
    const bool has_steps = args.states->rank == 5;
    check_pool("states", *args.states, inputs, args.options, has_steps);
    HOPKERN_REQUIRE(args.indices && (has_steps || !args.parents),
                    "states must come with indices, and have steps if there are parents");
    HOPKERN_REQUIRE(args.steps > 0 && args.steps * sequences <= INT_MAX / 2 &&
                        (!has_steps || args.steps <= args.states->size(1)),
                    "steps must be positive, and have room in the states, got ", args.steps);
    has_steps ? check_tensor("indices", args.indices, kIndices, {sequences}, device)
              : check_tensor("indices", args.indices, kIndices, {sequences, args.steps}, device);
    check_tensor("parents", args.parents, kIndices, {sequences, args.steps}, device);
    check_writable({{"states", args.states}}, {inputs.q, inputs.k, inputs.v}, {args.pool});
  }
  dispatch(context, inputs.q, args);
}

}  // namespace hopkern
