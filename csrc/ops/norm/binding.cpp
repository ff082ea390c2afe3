#include "binding/entry.h"
#include "ops/norm/entries.h"

namespace hopkern::binding {
namespace {

RmsNormArgs read_layer(const Record& in, const Tensor& out) {
  const Record norm = in.record("norm");
  return {.x = in.tensor("x"),
          .weight = norm.tensor("weight"),
          .offset = norm.real("offset"),
          .eps = norm.real("eps"),
          .gate = in.optional_tensor("gate"),
          .cos = in.optional_tensor("cos"),
          .sin = in.optional_tensor("sin"),
          .out = out};
}

}  // namespace

HOPKERN_OPERATOR(rms_norm) {
  const RmsNormArgs args = read_layer(in, call.output("out"));
  call.run(args.x.device, rms_norm, args);
}

HOPKERN_OPERATOR(rms_norm_backward) {
  RmsNormArgs args = read_layer(in.record("layer"), call.output("x"));
  args.grad_out = in.tensor("grad_out");
  args.grad_residual = in.optional_tensor("grad_residual");
  args.grad_gate = call.out.optional_tensor("gate");
  call.run(args.x.device, rms_norm, args);
}

}  // namespace hopkern::binding
