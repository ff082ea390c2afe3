#include "core/check.h"
#include "core/dispatch.h"
#include "hopkern/attention.h"
#include "ops/attention/checks.h"
#include "ops/attention/entries.h"

namespace hopkern {

void check_attention_inputs(const Context& context, const AttentionArgs& args) {
  attn::check_inputs(args);
  attn::check_index_data(context, args);
}

void attention(const Context& context, const AttentionArgs& args) {
  check_attention_inputs(context, args);
  attn::check_outputs(args);
  dispatch(context, args.q, attn::Forward{args});
}

void attn::attention_to_fp8(const Context& context, const AttentionArgs& args,
                            const Tensor& scale) {
  check_attention_inputs(context, args);
  check_dtype("out", args.out, {DType::kFloat8E4M3});
  check_dtype("input_scale", scale, {DType::kFloat32});
  check_device("input_scale", scale, args.q.device);
  HOPKERN_REQUIRE(scale.numel() == 1, "input_scale must have one element, got ", shape_of(scale));
  dispatch(context, args.q, ForwardToFp8{args, scale});
}

void attention_backward(const Context& context, const AttentionArgs& args,
                        const AttentionGradients& gradients) {
  check_attention_inputs(context, args);
  attn::check_gradients(args, gradients);
  attn::check_keys_apart(context, args);
  dispatch(context, args.q, attn::Backward{args, gradients});
}

void merge_attention(const Context& context, const PartialAttention& a, const PartialAttention& b,
                     const PartialAttention& merged) {
  attn::check_merge_inputs(a, b);
  attn::check_merge_outputs(a, b, merged);
  dispatch(context, a.out, attn::Merge{a, b, merged});
}

void merge_attention_backward(const Context& context, const PartialAttention& a,
                              const PartialAttention& b, const MergeGradients& gradients) {
  attn::check_merge_inputs(a, b);
  attn::check_merge_gradients(a, b, gradients);
  dispatch(context, a.out, attn::MergeBackward{a, b, gradients});
}

}  // namespace hopkern
