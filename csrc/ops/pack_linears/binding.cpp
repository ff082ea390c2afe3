#include "binding/entry.h"
#include "ops/pack_linears/entries.h"

namespace hopkern::binding {
namespace {

StoredWeight read_weight(const Record& in) {
  StoredWeight weight{.values = in.tensor("values"), .scale = in.optional_tensor("scale")};
  if (in.has("four_bits")) {
    const Record format = in.record("four_bits");
    weight.four_bits = {.levels = format.tensor("levels"),
                        .block = format.integer("block"),
                        .scale_levels = format.optional_tensor("scale_levels"),
                        .scale_scale = format.optional_tensor("scale_scale"),
                        .scale_block = format.integer("scale_block"),
                        .scale_offset = format.optional_tensor("scale_offset")};
  }
  return weight;
}

}  // namespace

HOPKERN_OPERATOR(pack_linears) {
  PackLinearsArgs args{.linears = {}, .out = call.output("out")};
  for (const char* name : {"first", "second", "third", "fourth"}) {
    if (!in.has(name)) continue;
    const Record linear = in.record(name);
    args.linears.push_back({.weight = read_weight(linear.record("weight")),
                            .a = linear.optional_tensor("a"),
                            .b = linear.optional_tensor("b"),
                            .scale = linear.real("scale")});
  }
  call.run(args.out.device, pack_linears, args);
}

}  // namespace hopkern::binding
