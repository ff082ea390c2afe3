#include "hopkern/attention.h"
#include "ops/attention/checks.h"
#include "ops/attention/cpu.h"
#include "ops/attention/hopper.h"
#include "sm90/device.h"

namespace hopkern {

void attention(const Context& context, const AttentionArgs& args) {
  attn::check_arguments(args);
  attn::check_index_data(context, args);
  if (cpu::run(context, args.q, [&](auto isa) { attn::run_cpu(isa, context, args); })) return;
  sm90::require(context, args.q.device);
  if constexpr (sm90::kBuilt) attn::run_hopper(context, args);
}

void merge_attention(const Context& context, const PartialAttention& a, const PartialAttention& b,
                     const PartialAttention& merged) {
  attn::check_merge(a, b, merged);
  const auto on_cpu = [&](auto isa) { attn::merge_cpu(isa, context, a, b, merged); };
  if (cpu::run(context, a.out, on_cpu)) return;
  sm90::require(context, a.out.device);
  if constexpr (sm90::kBuilt) attn::merge_hopper(context, a, b, merged);
}

}  // namespace hopkern
