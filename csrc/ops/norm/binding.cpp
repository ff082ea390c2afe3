#include "binding/entry.h"
#include "ops/norm/entries.h"

namespace hopkern::binding {
namespace {

RmsNormArgs read_layer(const Record& in, const Tensor& out) {
  RmsNormArgs args{.x = in.tensor("x"),
                   .gate = in.optional_tensor("gate"),
                   .cos = in.optional_tensor("cos"),
                   .sin = in.optional_tensor("sin"),
                   .mask = in.optional_tensor("mask"),
                   .out = out};
  if (in.has("norm")) {
    const Record norm = in.record("norm");
    args.weight = norm.tensor("weight");
    args.offset = norm.real("offset");
    args.eps = norm.real("eps");
  }
  return args;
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
  args.grad_weight = call.out.optional_tensor("weight");
  call.run(args.x.device, rms_norm, args);
}

}  // namespace hopkern::binding
