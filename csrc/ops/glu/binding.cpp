#include "binding/entry.h"
#include "ops/glu/entries.h"

namespace hopkern::binding {
namespace {

GluArgs read_layer(const Record& in, const Tensor& out) {
  return {
      .x = in.tensor("x"), .gate = in.tensor("gate"), .is_silu = in.flag("is_silu"), .out = out};
}

}  // namespace

HOPKERN_OPERATOR(glu) {
  const GluArgs args = read_layer(in, call.output("out"));
  call.run(args.x.device, glu, args);
}

HOPKERN_OPERATOR(glu_backward) {
  GluArgs args = read_layer(in.record("layer"), call.output("x"));
  args.grad_out = in.tensor("grad_out");
  args.grad_gate = call.output("gate");
  call.run(args.x.device, glu, args);
}

}  // namespace hopkern::binding
