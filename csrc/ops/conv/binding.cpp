#include "binding/entry.h"
#include "ops/conv/entries.h"

namespace hopkern::binding {
namespace {

CausalConvArgs read_layer(const Record& in, const Tensor& out) {
  return {.x = in.tensor("x"),
          .weight = in.tensor("weight"),
          .length = in.integer("length"),
          .positions = in.optional_tensor("positions"),
          .out = out};
}

}  // namespace

HOPKERN_OPERATOR(causal_conv) {
  const CausalConvArgs args = read_layer(in, call.output("out"));
  call.run(args.x.device, causal_conv, args);
}

HOPKERN_OPERATOR(causal_conv_backward) {
  CausalConvArgs args = read_layer(in.record("layer"), call.output("x"));
  args.grad_out = in.tensor("grad_out");
  args.grad_weight = call.out.optional_tensor("weight");
  call.run(args.x.device, causal_conv, args);
}

HOPKERN_OPERATOR(causal_conv_step) {
  const CausalConvStepArgs args{.x = in.tensor("x"),
                                .weight = in.tensor("weight"),
                                .history = in.tensor("history"),
                                .out = call.output("out")};
  call.run(args.x.device, causal_conv_step, args);
}

}  // namespace hopkern::binding
