#include "core/check.h"
#include "core/dispatch.h"
#include "ops/glu/entries.h"

namespace hopkern {

void glu(const Context& context, const GluArgs& args) {
  const Tensor& x = args.x;
  check_floating("x", x, x.device);
  HOPKERN_REQUIRE(x.rank == 2 || x.rank == 3, "x must have 2 or 3 dimensions, got ", x.rank);
  HOPKERN_REQUIRE(args.grad_gate.has_value() == args.grad_out.has_value(),
                  "grad_gate and grad_out must come together");
  check_like("gate", args.gate, x);
  check_like("out", args.out, x);
  if (args.grad_out) check_like("grad_out", *args.grad_out, x);
  if (args.grad_gate) check_like("grad_gate", *args.grad_gate, x);
  if (args.product) check_like("product", *args.product, x);
  check_writable({{"out", args.out}, {"grad_gate", args.grad_gate}, {"product", args.product}}, {},
                 {x, args.gate, args.grad_out});
  dispatch(context, x, args);
}

}  // namespace hopkern
