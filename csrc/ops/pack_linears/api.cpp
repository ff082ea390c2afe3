#include <algorithm>

#include "core/check.h"
#include "core/dispatch.h"
#include "ops/pack_linears/entries.h"

namespace hopkern {

void pack_linears(const Context& context, const PackLinearsArgs& args) {
  const Tensor& out = args.out;
  check_floating("out", out, out.device);
  check_rank("out", out, 2);
  HOPKERN_REQUIRE(!args.linears.empty() && args.linears.size() <= kMostPackedLinears,
                  "linears must number 1 to ", kMostPackedLinears, ", got ", args.linears.size());
  check_rank("weight", args.linears[0].weight, 2);
  const int64_t width = args.linears[0].weight.size(1);
  int64_t rows = 0, ranks = 0;
  for (const auto& [weight, a, b, scale] : args.linears) {
    check_tensor("weight", weight, {out.dtype}, {kAnySize, width}, out.device);
    HOPKERN_REQUIRE(a.has_value() == b.has_value(), "a and b must come together");
    check_writable({{"out", out}}, {weight, a, b});
    rows += weight.size(0);
    if (!a) continue;
    check_tensor("a", a, kFloating, {kAnySize, width}, out.device);
    check_tensor("b", b, kFloating, {weight.size(0), a->size(0)}, out.device);
    ranks += a->size(0);
  }
  const int64_t margin = std::max(ranks, out.size(1) - width);
  check_shape("out", out, {rows + margin, width + margin});
  dispatch(context, out, args);
}

}  // namespace hopkern
