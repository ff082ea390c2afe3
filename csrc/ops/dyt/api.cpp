#include "core/check.h"
#include "core/dispatch.h"
#include "hopkern/dyt.h"
#include "ops/dyt/entries.h"

namespace hopkern {
namespace {

using dynamic_tanh::Inputs;

void check_scalar(const char* name, const Tensor& tensor, const Inputs& in) {
  check_dtype(name, tensor, {DType::kFloat32, in.x.dtype});
  HOPKERN_REQUIRE(tensor.rank <= 1 && tensor.numel() == 1, name, " must have shape [] or [1], got ",
                  shape_of(tensor));
  check_device(name, tensor, in.x.device);
}

void check_per_channel(const char* name, Operand operand, const Inputs& in) {
  check_tensor(name, operand, {DType::kFloat32, in.x.dtype}, {in.x.size(in.channel_dim())},
               in.x.device);
}

void check_inputs(const Inputs& in) {
  check_floating("x", in.x, in.x.device);
  const bool last = in.options.channels_last;
  HOPKERN_REQUIRE(in.x.rank >= (last ? 1 : 2), "x must have shape ",
                  last ? "[..., channels]" : "[batch, channels, ...]", ", got ", shape_of(in.x));
  check_scalar("alpha", in.alpha, in);
  check_per_channel("weight", in.weight, in);
  check_per_channel("bias", in.options.bias, in);
  if (in.options.shift) check_scalar("shift", *in.options.shift, in);
}

void check_gradients(const DytGradients& gradients, const Inputs& in) {
  check_like("gradients.x", gradients.x, in.x);
  if (gradients.alpha) check_scalar("gradients.alpha", *gradients.alpha, in);
  check_per_channel("gradients.weight", gradients.weight, in);
  check_per_channel("gradients.bias", gradients.bias, in);
  if (gradients.shift) check_scalar("gradients.shift", *gradients.shift, in);
  HOPKERN_REQUIRE(in.options.shift || !gradients.shift,
                  "gradients.shift must be left out without options.shift, got a tensor");
}

}  // namespace

void dyt(const Context& context, const Tensor& x, const Tensor& alpha, const Tensor& weight,
         const Tensor& out, const DytOptions& options) {
  const Inputs inputs{x, alpha, weight, options};
  check_inputs(inputs);
  check_like("out", out, x);
  check_writable({{"out", out}}, {alpha, weight, options.bias, options.shift}, {x});
  dispatch(context, x, dynamic_tanh::Forward{inputs, out});
}

void dyt_backward(const Context& context, const Tensor& x, const Tensor& alpha,
                  const Tensor& weight, const Tensor& grad_out, const DytGradients& gradients,
                  const DytOptions& options) {
  const Inputs inputs{x, alpha, weight, options};
  check_inputs(inputs);
  check_like("grad_out", grad_out, x);
  check_gradients(gradients, inputs);
  check_writable({{"gradients.x", gradients.x},
                  {"gradients.alpha", gradients.alpha},
                  {"gradients.weight", gradients.weight},
                  {"gradients.bias", gradients.bias},
                  {"gradients.shift", gradients.shift}},
                 {alpha, weight, options.shift}, {x, grad_out});
  dispatch(context, x, dynamic_tanh::Backward{inputs, grad_out, gradients});
}

}  // namespace hopkern
