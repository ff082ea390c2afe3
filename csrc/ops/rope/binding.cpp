#include "binding/entry.h"
#include "ops/rope/entries.h"

namespace hopkern::binding {
namespace {

NormedHeads read_heads(const Call& call, const char* name, const char* norm_name) {
  const Record norm = call.in.record(norm_name);
  return {.in = call.in.tensor(name),
          .out = call.output(name),
          .eps = norm.optional_real("eps"),
          .weight = norm.optional_tensor("weight"),
          .bias = norm.optional_tensor("bias")};
}

}  // namespace

HOPKERN_OPERATOR(qk_norm_rope) {
  const QkNormRopeArgs args{.q = read_heads(call, "q", "q_norm"),
                            .k = read_heads(call, "k", "k_norm"),
                            .positions = in.optional_tensor({"positions", "pos"}),
                            .base = in.real("base")};
  if (!call.has_outputs()) return check_qk_norm_rope_inputs(args);
  call.run(args.q.in.device, qk_norm_rope, args);
}

}  // namespace hopkern::binding
