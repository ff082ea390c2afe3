#include "binding/entry.h"
#include "ops/pack_linears/entries.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(pack_linears) {
  PackLinearsArgs args{.linears = {}, .out = call.output("out")};
  for (const char* name : {"first", "second", "third", "fourth"}) {
    if (!in.has(name)) continue;
    const Record linear = in.record(name);
    args.linears.push_back({.weight = linear.tensor("weight"),
                            .a = linear.optional_tensor("a"),
                            .b = linear.optional_tensor("b"),
                            .scale = linear.real("scale")});
  }
  call.run(args.out.device, pack_linears, args);
}

}  // namespace hopkern::binding
