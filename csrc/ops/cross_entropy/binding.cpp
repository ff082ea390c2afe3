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

HOPKERN_OPERATOR(linear_cross_entropy) {
  const LinearCrossEntropyArgs args{.x = in.tensor("x"),
                                    .weight = in.tensor("weight"),
                                    .labels = in.tensor("labels"),
                                    .ignored = in.integer("ignored"),
                                    .gradient = in.tensor("gradient"),
                                    .factors = in.tensor("factors"),
                                    .losses = in.tensor("losses")};
  call.run(args.x.device, linear_cross_entropy, args);
}

}  // namespace hopkern::binding
