#include "hopkern/fp8_linear.h"

#include <optional>
#include <string_view>

#include "binding/arguments.h"
#include "core/check.h"

namespace hopkern::binding {
namespace {

Activation activation_named(std::optional<std::string_view> name) {
  if (!name) return Activation::kNone;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  HOPKERN_REQUIRE(name == "silu", "activation must be None, 'gelu', 'gelu_tanh' or 'silu', got '",
                  *name, "'");
  return Activation::kSilu;
}

Granularity granularity_named(std::string_view name) {
  if (name == "tensor") return Granularity::kTensor;
  if (name == "token") return Granularity::kToken;
  HOPKERN_REQUIRE(name == "block", "granularity must be 'tensor', 'token' or 'block', got '", name,
                  "'");
  return Granularity::kBlock;
}

}  // namespace

// With spare_rows, out may have more rows than x. Then the answer is how many were written.
HOPKERN_OPERATOR(fp8_linear) {
  const Tensor x = in.tensor("x");
  const Tensor weight = in.tensor("weight");
  const Tensor weight_scale = in.tensor("weight_scale");
  Fp8LinearOptions options{.input_scale = in.optional_tensor("input_scale"),
                           .bias = in.optional_tensor("bias"),
                           .activation = activation_named(in.optional_text("activation"))};
  Tensor out = in.tensor("out");
  options.input_fp8 = in.optional_tensor("input_fp8");
  if (in.flag("spare_rows") && x.rank == 2 && out.rank > 0 && out.size(0) > x.size(0)) {
    out.shape[0] = x.size(0);
    in.set_answer(x.size(0));
  }
  fp8_linear(in.context(), x, weight, weight_scale, out, options);
}

HOPKERN_OPERATOR(quantize_fp8) {
  const Tensor x = in.tensor("x");
  const Tensor values = in.tensor("values");
  const Tensor scale = in.tensor("scale");
  const QuantizeFp8Options options{.granularity = granularity_named(in.text("granularity")),
                                   .dynamic = in.flag("dynamic")};
  quantize_fp8(in.context(), x, values, scale, options);
}

}  // namespace hopkern::binding
