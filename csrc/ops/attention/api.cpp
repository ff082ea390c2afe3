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

void merge_attention(const Context& context, const PartialAttention& a, const PartialAttention& b,
                     const PartialAttention& merged) {
  attn::check_merge_inputs(a, b);
  attn::check_merge_outputs(a, b, merged);
  dispatch(context, a.out, attn::Merge{a, b, merged});
}

}  // namespace hopkern
