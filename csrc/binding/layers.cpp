#include "binding/arguments.h"
#include "ops/layers/decoder.h"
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

HOPKERN_OPERATOR(rms_norm) {
  const RmsNormArgs args{.x = in.tensor("x"),
                         .weight = in.tensor("weight"),
                         .offset = in.real("offset"),
                         .eps = in.real("eps"),
                         .gate = in.optional_tensor("gate"),
                         .cos = in.optional_tensor("cos"),
                         .sin = in.optional_tensor("sin"),
                         .out = in.tensor("out"),
                         .grad_out = in.optional_tensor("grad_out"),
                         .grad_gate = in.optional_tensor("grad_gate"),
                         .grad_residual = in.optional_tensor("grad_residual")};
  rms_norm(in.context(), args);
}

HOPKERN_OPERATOR(glu) {
  const GluArgs args{.x = in.tensor("x"),
                     .gate = in.tensor("gate"),
                     .is_silu = in.flag("is_silu"),
                     .out = in.tensor("out"),
                     .grad_out = in.optional_tensor("grad_out"),
                     .grad_gate = in.optional_tensor("grad_gate")};
  glu(in.context(), args);
}

HOPKERN_OPERATOR(causal_conv) {
  const CausalConvArgs args{.x = in.tensor("x"),
                            .weight = in.tensor("weight"),
                            .length = in.integer("length"),
                            .positions = in.optional_tensor("positions"),
                            .out = in.tensor("out"),
                            .grad_out = in.optional_tensor("grad_out")};
  causal_conv(in.context(), args);
}

HOPKERN_OPERATOR(causal_conv_step) {
  const CausalConvStepArgs args{.x = in.tensor("x"),
                                .weight = in.tensor("weight"),
                                .history = in.tensor("history"),
                                .out = in.tensor("out")};
  causal_conv_step(in.context(), args);
}

HOPKERN_OPERATOR(cross_entropy) {
  const CrossEntropyArgs args{.logits = in.tensor("logits"),
                              .labels = in.tensor("labels"),
                              .ignored = in.integer("ignored"),
                              .losses = in.tensor("losses")};
  cross_entropy(in.context(), args);
}

HOPKERN_OPERATOR(pack_linears) {
  PackLinearsArgs args{.linears = {}, .out = in.tensor("out")};
  for (int64_t left = in.integer("count"); left > 0; --left) {
    args.linears.push_back({.weight = in.tensor("weight"),
                            .a = in.optional_tensor("a"),
                            .b = in.optional_tensor("b"),
                            .scale = in.real("scale")});
  }
  pack_linears(in.context(), args);
}

}  // namespace hopkern::binding
