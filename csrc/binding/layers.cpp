#include "binding/arguments.h"
#include "ops/layers/qk_norm_rope.h"

namespace hopkern::binding {
namespace {

NormedHeads read_heads(Arguments& in, const char* name) {
  return {.in = in.tensor(name),
          .out = in.tensor("out"),
          .eps = in.optional_real("eps"),
          .weight = in.optional_tensor("weight"),
          .bias = in.optional_tensor("bias")};
}

}  // namespace

HOPKERN_OPERATOR(qk_norm_rope) {
  const QkNormRopeArgs args{.q = read_heads(in, "q"),
                            .k = read_heads(in, "k"),
                            .positions = in.optional_tensor("pos"),
                            .base = in.real("base")};
  qk_norm_rope(in.context(), args);
}

}  // namespace hopkern::binding
