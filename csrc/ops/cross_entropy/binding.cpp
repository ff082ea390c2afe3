#include "binding/entry.h"
#include "ops/cross_entropy/entries.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(cross_entropy) {
  const CrossEntropyArgs args{.logits = in.tensor("logits"),
                              .labels = in.tensor("labels"),
                              .ignored = in.integer("ignored"),
                              .gradient_scale = in.real("gradient_scale"),
                              .losses = call.output("losses")};
  call.run(args.logits.device, cross_entropy, args);
}

}  // namespace hopkern::binding
