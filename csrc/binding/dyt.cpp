#include "hopkern/dyt.h"

#include "binding/arguments.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(dyt) {
  const Tensor x = in.tensor("x");
  const Tensor alpha = in.tensor("alpha");
  const Tensor weight = in.tensor("weight");
  const DytOptions options{.bias = in.optional_tensor("bias"),
                           .shift = in.optional_tensor("shift"),
                           .channels_last = in.flag("channels_last")};
  const Tensor out = in.tensor("out");
  dyt(in.context(), x, alpha, weight, out, options);
}

HOPKERN_OPERATOR(dyt_backward) {
  const Tensor x = in.tensor("x");
  const Tensor alpha = in.tensor("alpha");
  const Tensor weight = in.tensor("weight");
  const DytOptions options{.shift = in.optional_tensor("shift"),
                           .channels_last = in.flag("channels_last")};
  const Tensor grad_out = in.tensor("grad_out");
  const DytGradients gradients{.x = in.tensor("gradients.x"),
                               .alpha = in.optional_tensor("gradients.alpha"),
                               .weight = in.optional_tensor("gradients.weight"),
                               .bias = in.optional_tensor("gradients.bias"),
                               .shift = in.optional_tensor("gradients.shift")};
  dyt_backward(in.context(), x, alpha, weight, grad_out, gradients, options);
}

}  // namespace hopkern::binding
