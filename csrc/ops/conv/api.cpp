#include "core/check.h"
#include "core/dispatch.h"
#include "ops/conv/entries.h"

namespace hopkern {
namespace {

void check_convolution(const Tensor& x, const Tensor& weight) {
  check_floating("x", x, x.device);
  check_rank("x", x, 2);
  check_tensor("weight", weight, kFloating, {x.size(1), kAnySize}, x.device);
}

}  // namespace

void causal_conv(const Context& context, const CausalConvArgs& args) {
  const Tensor& x = args.x;
  check_convolution(x, args.weight);
  HOPKERN_REQUIRE(args.length > 0, "length must be positive, got ", args.length);
  check_tensor("positions", args.positions, kIndices, {x.size(0)}, x.device);
  check_like("out", args.out, x);
  if (args.grad_out) check_like("grad_out", *args.grad_out, x);
  HOPKERN_REQUIRE(args.grad_out || !args.grad_weight, "grad_weight must come with grad_out");
  check_tensor("grad_weight", args.grad_weight, {DType::kFloat32}, {x.size(1), args.weight.size(1)},
               x.device);
  check_writable({{"out", args.out}, {"grad_weight", args.grad_weight}},
                 {x, args.weight, args.grad_out});
  dispatch(context, x, args);
}

void causal_conv_step(const Context& context, const CausalConvStepArgs& args) {
  const Tensor& x = args.x;
  check_convolution(x, args.weight);
  check_tensor("history", args.history, {x.dtype}, {x.size(0), x.size(1), args.weight.size(1)},
               x.device);
  check_like("out", args.out, x);
  check_writable({{"out", args.out}, {"history", args.history}}, {x, args.weight});
  dispatch(context, x, args);
}

}  // namespace hopkern
