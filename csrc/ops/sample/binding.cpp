#include "binding/entry.h"
#include "ops/sample/entries.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(sample) {
  const Record settings = in.record("settings");
  const SampleArgs args{.logits = in.tensor("logits"),
                        .steps = in.tensor("steps"),
                        .seen = in.optional_tensor("seen"),
                        .penalty = settings.real("penalty"),
                        .end_tokens = in.optional_tensor("end_tokens"),
                        .min_steps = settings.integer("min_steps"),
                        .seed = in.optional_tensor("seed"),
                        .temperature = settings.real("temperature"),
                        .top_k = settings.integer("top_k"),
                        .top_p = settings.real("top_p"),
                        .min_p = settings.real("min_p"),
                        .status = in.tensor("status"),
                        .pad_token = settings.integer("pad_token"),
                        .tokens = call.output("tokens")};
  call.run(args.logits.device, sample, args);
}

}  // namespace hopkern::binding
