#include "binding/entry.h"
#include "core/check.h"
#include "hopkern/fp8_linear.h"

namespace hopkern::binding {
namespace {

Activation activation_named(std::string_view name) {
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  HOPKERN_REQUIRE(name == "silu", "activation must be None, 'gelu', 'gelu_tanh' or 'silu', got '",
                  name, "'");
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

HOPKERN_OPERATOR(fp8_linear) {
  const Tensor x = in.tensor("x"), weight = in.tensor("weight"),
               weight_scale = in.tensor("weight_scale");
  const Fp8LinearOptions options{.input_scale = in.optional_tensor("input_scale"),
                                 .bias = in.optional_tensor("bias"),
                                 .activation = in.has("activation")
                                                   ? activation_named(in.text("activation"))
                                                   : Activation::kNone,
                                 .input_fp8 = call.out.optional_tensor("input_fp8")};
  call.run(x.device, fp8_linear, x, weight, weight_scale, call.output("out"), options);
}

HOPKERN_OPERATOR(quantize_fp8) {
  const Tensor x = in.tensor("x");
  const QuantizeFp8Options options{.granularity = granularity_named(in.text("granularity")),
                                   .dynamic = !in.has("scale")};
  const Tensor scale = options.dynamic ? call.output("scale") : in.tensor("scale");
  call.run(x.device, quantize_fp8, x, call.output("values"), scale, options);
}

}  // namespace hopkern::binding
