#include "core/check.h"
#include "hopkern/dyt.h"
#include "ops/dyt/cpu.h"
#include "ops/dyt/hopper.h"
#include "sm90/device.h"

namespace hopkern {
namespace {

using dynamic_tanh::Inputs;

void check_like_x(const char* name, const Tensor& tensor, const Tensor& x) {
  check_dtype(name, tensor, {x.dtype});
  check_same_shape(name, tensor, x);
  check_device(name, tensor, x.device);
}

void check_scalar(const char* name, const Tensor& tensor, const Inputs& in) {
  check_dtype(name, tensor, {DType::kFloat32, in.x.dtype});
  HOPKERN_REQUIRE(tensor.rank <= 1 && tensor.numel() == 1, name, " must have shape [] or [1], got ",
                  shape_of(tensor));
  check_device(name, tensor, in.x.device);
}

void check_per_channel(const char* name, const Tensor& tensor, const Inputs& in) {
  check_dtype(name, tensor, {DType::kFloat32, in.x.dtype});
  check_shape(name, tensor, {in.x.size(in.channel_dim())});
  check_device(name, tensor, in.x.device);
}

void check_inputs(const Inputs& in) {
  check_dtype("x", in.x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64});
  const bool last = in.options.channels_last;
  HOPKERN_REQUIRE(in.x.rank >= (last ? 1 : 2), "x must have shape ",
                  last ? "[..., channels]" : "[batch, channels, ...]", ", got ", shape_of(in.x));
  check_scalar("alpha", in.alpha, in);
  check_per_channel("weight", in.weight, in);
  if (in.options.bias) check_per_channel("bias", *in.options.bias, in);
  if (in.options.shift) check_scalar("shift", *in.options.shift, in);
}

void check_gradients(const DytGradients& gradients, const Inputs& in) {
  const auto check = [&](const char* name, const std::optional<Tensor>& gradient, auto shaped) {
    if (!gradient) return;
    shaped(name, *gradient, in);
    check_writable(name, *gradient);
  };
  check_like_x("gradients.x", gradients.x, in.x);
  check_writable("gradients.x", gradients.x);
  check("gradients.alpha", gradients.alpha, check_scalar);
  check("gradients.weight", gradients.weight, check_per_channel);
  check("gradients.bias", gradients.bias, check_per_channel);
  check("gradients.shift", gradients.shift, check_scalar);
  HOPKERN_REQUIRE(in.options.shift || !gradients.shift,
                  "gradients.shift must be left out without options.shift, got a tensor");
}

void require_kernel(const Context& context, const Tensor& x) {
  sm90::require(context, x.device);
  if (x.dtype == DType::kFloat64) throw Unsupported("no kernel takes float64");
}

}  // namespace

void dyt(const Context& context, const Tensor& x, const Tensor& alpha, const Tensor& weight,
         const Tensor& out, const DytOptions& options) {
  const Inputs inputs{x, alpha, weight, options};
  check_inputs(inputs);
  check_like_x("out", out, x);
  check_writable("out", out);
  const auto on_cpu = [&](auto isa) { dynamic_tanh::cpu_forward(isa, context, inputs, out); };
  if (cpu::run(context, x, on_cpu)) return;
  require_kernel(context, x);
  if constexpr (sm90::kBuilt) dynamic_tanh::hopper_forward(context, inputs, out);
}

void dyt_backward(const Context& context, const Tensor& x, const Tensor& alpha,
                  const Tensor& weight, const Tensor& grad_out, const DytGradients& gradients,
                  const DytOptions& options) {
  const Inputs inputs{x, alpha, weight, options};
  check_inputs(inputs);
  check_like_x("grad_out", grad_out, x);
  check_gradients(gradients, inputs);
  const auto on_cpu = [&](auto isa) {
    dynamic_tanh::cpu_backward(isa, context, inputs, grad_out, gradients);
  };
  if (cpu::run(context, x, on_cpu)) return;
  require_kernel(context, x);
  if constexpr (sm90::kBuilt) dynamic_tanh::hopper_backward(context, inputs, grad_out, gradients);
}

}  // namespace hopkern
