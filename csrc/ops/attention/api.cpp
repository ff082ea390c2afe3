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
