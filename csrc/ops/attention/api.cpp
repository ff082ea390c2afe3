#include "hopkern/attention.h"
#include "ops/attention/checks.h"
#include "ops/attention/hopper.h"
#include "sm90/device.h"

namespace hopkern {

void attention(const Context& context, const AttentionArgs& args) {
  attn::check_arguments(args);
  attn::check_index_data(context, args);
  sm90::require(context, args.q.device);
  if constexpr (sm90::kBuilt) attn::run_hopper(context, args);
}

void merge_attention(const Context& context, const PartialAttention& a, const PartialAttention& b,
                     const PartialAttention& merged) {
  attn::check_merge(a, b, merged);
  sm90::require(context, a.out.device);
  if constexpr (sm90::kBuilt) attn::merge_hopper(context, a, b, merged);
}

}  // namespace hopkern
