#include "binding/entry.h"
#include "core/check.h"
#include "hopkern/fp8_linear.h"

namespace hopkern::binding {
namespace {

Activation activation_named(std::string_view name) {
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  HOPKERN_REQUIRE(name == "swiglu",
                  "activation must be None, 'gelu', 'gelu_tanh', 'silu' or 'swiglu', got '", name,
                  "'");
  return Activation::kSwiglu;
}

Granularity granularity_named(std::string_view name) {
  if (name == "tensor") return Granularity::kTensor;
  if (name == "token") return Granularity::kToken;
  HOPKERN_REQUIRE(name == "block", "granularity must be 'tensor', 'token' or 'block', got '", name,
                  "'");
  return Granularity::kBlock;
}

Projection value_in(const Record& value) {
  return {value.tensor({"weight", "value_weight"}), value.optional_tensor({"scale", "value_scale"}),
          value.optional_tensor({"bias", "value_bias"})};
}

InputNorm norm_in(const Record& norm) {
  return {.centered = norm.flag("centered"),
          .epsilon = static_cast<float>(norm.real("epsilon")),
          .weight = norm.optional_tensor({"weight", "norm_weight"}),
          .weight_offset = static_cast<float>(norm.real("weight_offset")),
          .bias = norm.optional_tensor({"bias", "norm_bias"})};
}

void run_linear(Call& call, const Record& in, bool is_fp8) {
  const Tensor x = in.tensor("x");
  const Projection projection{
      in.tensor("weight"),
      is_fp8 ? std::optional(in.tensor("weight_scale")) : in.optional_tensor("weight_scale"),
      in.optional_tensor("bias")};
  LinearOptions options;
  if (in.has("activation")) options.activation = activation_named(in.text("activation"));
  if (in.has("residual")) options.residual = in.tensor("residual");
  if (in.has("value")) options.value = value_in(in.record("value"));
  if (in.has("input_scale")) options.input_scale = in.tensor("input_scale");
  const bool chooses_dtype = in.has("out_dtype") || options.residual;
  if (in.has("padded_rows")) options.input_fp8 = call.output("input_fp8");
  if (in.has("extras")) {
    const Record extras = in.record("extras");
    if (extras.has("norm")) options.norm = norm_in(extras.record("norm"));
    if (extras.has("channel_scale")) options.channel_scale = extras.tensor("channel_scale");
    if (extras.has("output_scale")) options.output_scale = extras.tensor("output_scale");
    options.coarse = extras.flag("coarse");
  }
  const Tensor out = call.output("out");
  if (is_fp8) {
    check_dtype("weight", projection.weight, {DType::kFloat8E4M3});
  } else {
    const DType dtype = projection.weight.dtype;
    check_dtype("weight", projection.weight, {DType::kBFloat16, DType::kFloat16});
    if (options.residual) check_dtype("residual", *options.residual, {dtype, DType::kFloat32});
    if (call.has_outputs() && !chooses_dtype) check_dtype("out", out, {dtype});
  }
  call.run(x.device, linear, x, projection, out, options);
}

}  // namespace

HOPKERN_OPERATOR(linear) { run_linear(call, in, false); }

HOPKERN_OPERATOR(fp8_linear) { run_linear(call, in, true); }

HOPKERN_OPERATOR(quantize_fp8) {
  const Tensor x = in.tensor("x");
  const QuantizeFp8Options options{.granularity = granularity_named(in.text("granularity")),
                                   .dynamic = !in.has("scale")};
  const Tensor scale = options.dynamic ? call.output("scale") : in.tensor("scale");
  call.run(x.device, quantize_fp8, x, call.output("values"), scale, options);
}

}  // namespace hopkern::binding
