#include "binding/entry.h"
#include "hopkern/dyt.h"

namespace hopkern::binding {
namespace {

DytOptions read_options(const Record& in) {
  return {.bias = in.optional_tensor("bias"),
          .shift = in.optional_tensor("shift"),
          .channels_last = in.flag("channels_last")};
}

}  // namespace

HOPKERN_OPERATOR(dyt) {
  const Tensor x = in.tensor("x"), alpha = in.tensor("alpha"), weight = in.tensor("weight");
  call.run(x.device, dyt, x, alpha, weight, call.output("out"), read_options(in));
}

HOPKERN_OPERATOR(dyt_backward) {
  const Record layer = in.record("layer");
  const Tensor x = layer.tensor("x"), alpha = layer.tensor("alpha"),
               weight = layer.tensor("weight");
  const DytGradients gradients{.x = call.output("x"),
                               .alpha = call.out.optional_tensor("alpha"),
                               .weight = call.out.optional_tensor("weight"),
                               .bias = call.out.optional_tensor("bias"),
                               .shift = call.out.optional_tensor("shift")};
  call.run(x.device, dyt_backward, x, alpha, weight, in.tensor("grad_out"), gradients,
           read_options(layer));
}

}  // namespace hopkern::binding
