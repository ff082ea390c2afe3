#include "core/check.h"
#include "core/dispatch.h"
#include "ops/norm/entries.h"

namespace hopkern {
namespace {

void check_rotation(const Tensor& cos, const Tensor& sin, const Tensor& x) {
  check_tensor("cos", cos, {x.dtype}, {x.size(0), kAnySize}, x.device);
  check_like("sin", sin, cos);
  HOPKERN_REQUIRE(2 * cos.size(1) <= x.size(-1), "cos must have at most ", x.size(-1) / 2,
                  " columns, got ", cos.size(1));
}

}  // namespace

void rms_norm(const Context& context, const RmsNormArgs& args) {
  const Tensor& x = args.x;
  check_floating("x", x, x.device);
  HOPKERN_REQUIRE(x.rank == 2 || x.rank == 3, "x must have 2 or 3 dimensions, got ", x.rank);
  check_tensor("weight", args.weight, kFloating, {x.size(-1)}, x.device);
  const Tensor& y = args.result();
  check_floating("out", y, x.device);
  check_dtype("x", x, {y.dtype, DType::kFloat32});
  check_same_shape(args.grad_out ? "grad_out" : "out", y, x);
  HOPKERN_REQUIRE(args.cos.has_value() == args.sin.has_value(), "cos and sin must come together");
  HOPKERN_REQUIRE(!args.cos || !args.gate, "gate must not be given with cos");
  if (args.cos && args.sin) check_rotation(*args.cos, *args.sin, y);
  HOPKERN_REQUIRE(args.grad_gate.has_value() == (args.gate && args.grad_out),
                  "grad_gate must be given with gate and grad_out, and only then");
  HOPKERN_REQUIRE(args.grad_out || !args.grad_residual, "grad_residual must come with grad_out");
  HOPKERN_REQUIRE(!args.grad_weight || (args.grad_out && args.weight),
                  "grad_weight must come with weight and grad_out");
  if (args.gate) check_like("gate", *args.gate, y);
  if (args.grad_out) check_like("out", args.out, x);
  if (args.grad_gate) check_like("grad_gate", *args.grad_gate, y);
  check_tensor("grad_weight", args.grad_weight, {DType::kFloat32}, {x.size(-1)}, x.device);
  if (args.grad_residual) check_like("grad_residual", *args.grad_residual, x);
  check_tensor("mask", args.mask, {DType::kFloat32}, {x.size(0)}, x.device);
  const std::initializer_list<Output> outputs{
      {"out", args.out}, {"grad_gate", args.grad_gate}, {"grad_weight", args.grad_weight}};
  check_writable(outputs,
                 {args.weight, args.gate, args.cos, args.sin, args.mask, args.grad_residual},
                 {x, args.grad_out});
  if (args.cos || args.grad_weight) check_writable(outputs, {x, args.grad_out});
  dispatch(context, x, args);
}

}  // namespace hopkern
