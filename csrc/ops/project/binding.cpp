#include "binding/entry.h"
#include "ops/project/entries.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(project) {
  ProjectArgs args{.x = in.tensor("x"),
                   .gate = in.optional_tensor("gate"),
                   .is_swiglu = in.flag("is_swiglu"),
                   .residual = in.optional_tensor("residual"),
                   .out = call.output("out"),
                   .zeros = in.optional_tensor("zeros"),
                   .is_settled = in.flag("is_settled")};
  if (in.has("norm")) {
    const Record norm = in.record("norm");
    args.norm_weight = norm.tensor("weight");
    args.norm_offset = norm.real("offset");
    args.eps = norm.real("eps");
  }
  for (const char* name : {"first", "second", "third", "fourth"}) {
    if (!in.has(name)) continue;
    const Record part = in.record(name);
    args.parts.push_back({.weight = part.tensor("weight"),
                          .scale = part.optional_tensor("scale"),
                          .bias = part.optional_tensor("bias"),
                          .lora_a = part.optional_tensor("lora_a"),
                          .lora_b = part.optional_tensor("lora_b"),
                          .lora_scale = part.real("lora_scale")});
  }
  call.run(args.x.device, project, args);
}

}  // namespace hopkern::binding
