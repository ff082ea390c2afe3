#include <limits>

#include "core/check.h"
#include "core/dispatch.h"
#include "ops/dropout/entries.h"

namespace hopkern {

void dropout(const Context& context, const DropoutArgs& args) {
  const Tensor& x = args.x;
  check_floating("x", x, x.device);
  check_rank("x", x, 2);
  check_tensor("seed", args.seed, {DType::kInt64}, {1}, x.device);
  HOPKERN_REQUIRE(args.stream >= 0 && args.stream <= std::numeric_limits<uint32_t>::max(),
                  "stream must be from 0 to 2^32 - 1, got ", args.stream);
  HOPKERN_REQUIRE(args.probability >= 0 && args.probability <= 1,
                  "probability must be from 0 to 1, got ", args.probability);
  check_like("out", args.out, x);
  check_writable({{"out", args.out}}, {x, args.seed});
  dispatch(context, x, args);
}

}  // namespace hopkern
