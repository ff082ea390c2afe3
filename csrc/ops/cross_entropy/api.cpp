#include "core/check.h"
#include "core/dispatch.h"
#include "gpu/device.h"
#include "ops/cross_entropy/entries.h"

namespace hopkern {

void cross_entropy(const Context& context, const CrossEntropyArgs& args) {
  const Tensor& logits = args.logits;
  check_floating("logits", logits, logits.device);
  check_rank("logits", logits, 2);
  HOPKERN_REQUIRE(logits.size(1) > 0, "logits must have at least one class, got none");
  check_tensor("labels", args.labels, kIndices, {logits.size(0)}, logits.device);
  check_tensor("losses", args.losses, {DType::kFloat32}, {logits.size(0)}, logits.device);
  check_writable({{"logits", logits}, {"losses", args.losses}}, {args.labels});
  if (const auto labels = gpu::indices_to_check(context, args.labels)) {
    for (const int64_t label : *labels) {
      HOPKERN_REQUIRE(label == args.ignored || (label >= 0 && label < logits.size(1)),
                      "labels must be ", args.ignored, " or from 0 to ", logits.size(1) - 1,
                      ", got ", label);
    }
  }
  dispatch(context, logits, args);
}

}  // namespace hopkern
