#include "core/check.h"
#include "core/dispatch.h"
#include "gpu/device.h"
#include "ops/cross_entropy/entries.h"

namespace hopkern {
namespace {

void check_labels(const Context& context, const Tensor& logits, const Tensor& labels,
                  int64_t ignored, const Tensor& losses) {
  HOPKERN_REQUIRE(logits.size(1) > 0, "logits must have at least one class, got none");
  check_tensor("labels", labels, kIndices, {logits.size(0)}, logits.device);
  check_tensor("losses", losses, {DType::kFloat32}, {logits.size(0)}, logits.device);
  if (const auto values = gpu::indices_to_check(context, labels)) {
    for (const int64_t label : *values) {
      HOPKERN_REQUIRE(label == ignored || (label >= 0 && label < logits.size(1)), "labels must be ",
                      ignored, " or from 0 to ", logits.size(1) - 1, ", got ", label);
    }
  }
}

}  // namespace

void cross_entropy(const Context& context, const CrossEntropyArgs& args) {
  const Tensor& logits = args.logits;
  check_floating("logits", logits, logits.device);
  check_rank("logits", logits, 2);
  check_labels(context, logits, args.labels, args.ignored, args.losses);
  check_writable({{"logits", logits}, {"losses", args.losses}}, {args.labels});
  dispatch(context, logits, args);
}

void linear_cross_entropy(const Context& context, const LinearCrossEntropyArgs& args) {
  const auto& [x, weight, labels, ignored, gradient, factors, losses] = args;
  check_tensor("x", x, kFloating, {kAnySize, kAnySize}, x.device);
  check_tensor("weight", weight, {x.dtype}, {kAnySize, x.size(1)}, x.device);
  check_tensor("gradient", gradient, {x.dtype}, {x.size(0), weight.size(0)}, x.device);
  check_labels(context, gradient, labels, ignored, losses);
  check_like("factors", factors, losses);
  check_writable({{"gradient", gradient}, {"factors", factors}, {"losses", losses}},
                 {x, weight, labels});
  dispatch(context, x, args);
}

}  // namespace hopkern
