#include <cmath>

#include "core/check.h"
#include "core/dispatch.h"
#include "ops/sample/entries.h"
#include "ops/sample/rule.h"

namespace hopkern {
namespace {

void check_settings(const SampleArgs& args) {
  const auto is_positive = [](double x) { return std::isfinite(x) && x > 0; };
  const auto is_share = [](double x) { return x >= 0 && x <= 1; };
  HOPKERN_REQUIRE(is_positive(args.penalty), "penalty must be positive, got ", args.penalty);
  HOPKERN_REQUIRE(is_positive(args.temperature), "temperature must be positive, got ",
                  args.temperature);
  HOPKERN_REQUIRE(args.top_k >= 0, "top_k must be at least 0, got ", args.top_k);
  HOPKERN_REQUIRE(is_share(args.top_p), "top_p must be from 0 to 1, got ", args.top_p);
  HOPKERN_REQUIRE(is_share(args.min_p), "min_p must be from 0 to 1, got ", args.min_p);
}

}  // namespace

void sample(const Context& context, const SampleArgs& args) {
  const Tensor& logits = args.logits;
  const Device device = logits.device;
  check_tensor("logits", logits, {DType::kFloat32}, {kAnySize, kAnySize}, device);
  const int64_t rows = logits.size(0);
  const int64_t classes = logits.size(1);
  HOPKERN_REQUIRE(classes > 0 && classes <= sampling::kMostClasses, "logits must have from 1 to ",
                  sampling::kMostClasses, " classes, got ", classes);
  check_tensor("steps", args.steps, kIndices, {rows}, device);
  check_tensor("seen", args.seen, {DType::kBool}, {rows, classes}, device);
  check_tensor("end_tokens", args.end_tokens, kIndices, {kAnySize}, device);
  check_tensor("seed", args.seed, kIndices, {1}, device);
  check_tensor("status", args.status, {DType::kInt64}, {rows}, device);
  check_tensor("tokens", args.tokens, {DType::kInt64}, {rows}, device);
  check_settings(args);
  check_writable({{"status", args.status}, {"tokens", args.tokens}},
                 {logits, args.steps, args.seen, args.end_tokens, args.seed});
  dispatch(context, logits, args);
}

}  // namespace hopkern
