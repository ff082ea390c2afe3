#include <cmath>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "core/check.h"
#include "core/dispatch.h"
#include "hopkern/fp8_linear.h"
#include "hopkern/invariance.h"
#include "hopkern/linear.h"
#include "ops/linear/entries.h"
#include "ops/linear/scales.h"

namespace hopkern {
namespace {

using enum DType;

// TMA's coordinates are 32-bit, and a tile may reach past the last row or column.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1024;

// Returns M, the product of x's leading dimensions.
int64_t checked_rows(const Tensor& x) {
  HOPKERN_REQUIRE(x.rank > 0, "x must have at least 1 dimension, got a scalar");
  int64_t rows = 1;
  for (int dim = 0; dim < x.rank - 1; ++dim) rows *= x.size(dim);
  HOPKERN_REQUIRE(rows <= kMaxExtent && x.size(-1) <= kMaxExtent, "x must have at most ",
                  kMaxExtent, " rows and columns, got shape ", shape_of(x));
  return rows;
}

void check_operand(const char* name, const Tensor& tensor, const Tensor& x,
                   std::initializer_list<DType> dtypes) {
  check_dtype(name, tensor, dtypes);
  check_device(name, tensor, x.device);
}

void check_vector(const char* name, const std::optional<Tensor>& vector, const Tensor& x,
                  int64_t size) {
  check_tensor(name, vector, {kBFloat16, kFloat16, kFloat32}, {size}, x.device);
}

// Returns the granularity of its scale. The names are its members'.
Granularity check_projection(const Projection& projection, const Tensor& x, const char* name,
                             const char* scale_name, const char* bias_name) {
  const auto& [weight, scale, bias] = projection;
  check_tensor(name, weight, {kBFloat16, kFloat16, kFloat8E4M3}, {kAnySize, x.size(-1)}, x.device);
  HOPKERN_REQUIRE(weight.size(0) <= kMaxExtent, name, " must have at most ", kMaxExtent,
                  " rows, got shape ", shape_of(weight));
  check_vector(bias_name, bias, x, weight.size(0));
  HOPKERN_REQUIRE(scale.has_value() == (weight.dtype == kFloat8E4M3), scale_name,
                  " must be given with an FP8 weight and only then, got a ", weight.dtype, " one");
  if (!scale) return Granularity::kTensor;
  check_operand(scale_name, *scale, x, {kFloat32});
  return gemm::weight_granularity(scale_name, weight, *scale);
}

// Returns the width of `out`.
int64_t check_activation(const Tensor& x, const Tensor& weight, Granularity granularity,
                         const LinearOptions& options) {
  const bool is_gated = options.activation == Activation::kSwiglu;
  if (!options.value) {
    HOPKERN_REQUIRE(!is_gated || weight.size(0) % 2 == 0,
                    "weight must have an even number of rows for swiglu, got shape ",
                    shape_of(weight));
    return weight.size(0) / (is_gated ? 2 : 1);
  }
  HOPKERN_REQUIRE(is_gated, "activation must be swiglu when the weight is a pair");
  check_like("value_weight", options.value->weight, weight);
  HOPKERN_REQUIRE(
      check_projection(*options.value, x, "value_weight", "value_scale", "value_bias") ==
          granularity,
      "value_scale must be per tensor, channel or block as the gate's is, got another kind");
  return weight.size(0);
}

void check_norm(const InputNorm& norm, const Tensor& x) {
  check_dtype("x", x, {kBFloat16, kFloat16, kFloat32});
  HOPKERN_REQUIRE(std::isfinite(norm.epsilon) && norm.epsilon >= 0,
                  "epsilon must be finite and at least 0, got ", norm.epsilon);
  HOPKERN_REQUIRE(norm.weight || norm.weight_offset == 0,
                  "weight_offset must be 0 when the norm has no weight, got ", norm.weight_offset);
  check_vector("norm_weight", norm.weight, x, x.size(-1));
  check_vector("norm_bias", norm.bias, x, x.size(-1));
}

// Returns the granularity of x's scale.
Granularity check_input(const Tensor& x, int64_t rows, DType weight_dtype,
                        Granularity weight_granularity, const LinearOptions& options) {
  if (options.norm) check_norm(*options.norm, x);
  if (weight_dtype != kFloat8E4M3) {
    check_dtype("x", x, {weight_dtype, options.norm ? kFloat32 : weight_dtype});
    HOPKERN_REQUIRE(!options.input_scale && !options.input_fp8,
                    "input_scale and input_fp8 need an FP8 weight, got a ", weight_dtype, " one");
    return Granularity::kTensor;
  }
  if (const std::optional<Tensor>& input_fp8 = options.input_fp8) {
    check_dtype("x", x, {kBFloat16, kFloat16, kFloat32});
    check_tensor("input_fp8", input_fp8, {kFloat8E4M3}, {kAnySize, x.size(-1)}, x.device);
    HOPKERN_REQUIRE(input_fp8->size(0) >= rows && input_fp8->size(0) <= kMaxExtent,
                    "input_fp8 must have from ", rows, " to ", kMaxExtent, " rows, got shape ",
                    shape_of(*input_fp8));
  }
  if (!options.input_scale) {
    HOPKERN_REQUIRE(x.dtype != kFloat8E4M3, "input_scale must be given when x is ", x.dtype,
                    ", got none");
    // One block is a whole token, and is scaled as quantize_fp8's [M, 1] would be.
    const bool is_token = weight_granularity == Granularity::kBlock && x.size(-1) <= gemm::kBlock;
    // A scale for all of x would depend on the other rows.
    const bool is_shared = weight_granularity == Granularity::kTensor && is_batch_invariant();
    return is_token || is_shared ? Granularity::kToken : weight_granularity;
  }
  check_operand("input_scale", *options.input_scale, x, {kFloat32});
  return gemm::input_granularity(x, *options.input_scale);
}

void check_output(const Tensor& out, const Tensor& x, DType weight_dtype, int64_t width,
                  const LinearOptions& options, bool finds_scales) {
  check_vector("channel_scale", options.channel_scale, x, width);
  if (finds_scales) {
    check_operand("out", out, x, {kFloat8E4M3});
  } else if (const std::optional<Tensor>& scale = options.output_scale) {
    check_operand("output_scale", *scale, x, {kFloat32});
    HOPKERN_REQUIRE(scale->numel() == 1, "output_scale must have one element, got shape ",
                    shape_of(*scale));
    HOPKERN_REQUIRE(!options.residual, "residual must not be given with an FP8 output");
    check_operand("out", out, x, {kFloat8E4M3});
  } else if (weight_dtype == kFloat8E4M3) {
    check_operand("out", out, x, {kBFloat16, kFloat16, kFloat32});
  } else {
    check_operand("out", out, x, {weight_dtype, kFloat32});
  }
  Tensor like = x;
  like.shape[x.rank - 1] = width;
  check_same_shape("out", out, like);
  if (options.residual) check_like("residual", *options.residual, out);
}

void check_memory(const Tensor& x, const Projection& projection, const Tensor& out,
                  const LinearOptions& options) {
  const std::initializer_list<Output> outputs{{"out", out}, {"input_fp8", options.input_fp8}};
  check_writable(outputs,
                 {projection.weight, projection.scale, projection.bias, options.input_scale,
                  options.channel_scale, options.output_scale},
                 {options.residual});
  if (const auto& value = options.value) {
    check_writable(outputs, {value->weight, value->scale, value->bias});
  }
  if (options.norm) check_writable(outputs, {options.norm->weight, options.norm->bias});
  check_writable({{"input_fp8", options.input_fp8}}, {x});  // out may overlap x
}

Tensor some_rows(Tensor tensor, int64_t first, int64_t count) {
  tensor.data = static_cast<char*>(tensor.data) +
                (tensor.numel() > 0 ? first * tensor.stride(0) * size_of(tensor.dtype) : 0);
  tensor.shape[0] = count;
  return tensor;
}

// Half of a projection's channels, from `first` on.
Projection half_of(Projection projection, Granularity granularity, int64_t first) {
  auto& [weight, scale, bias] = projection;
  const int64_t count = weight.size(0) / 2;
  weight = some_rows(weight, first, count);
  if (bias) bias = some_rows(*bias, first, count);
  if (scale && granularity == Granularity::kToken) scale = some_rows(*scale, first, count);
  if (scale && granularity == Granularity::kBlock) {
    scale = some_rows(*scale, first / gemm::kBlock, scale->size(0) - first / gemm::kBlock);
  }
  return projection;
}

// `Call` is LinearArgs, or holds them.
template <class Call>
void check_and_dispatch(const Context& context, const Tensor& x, const Projection& projection,
                        const Tensor& out, const LinearOptions& options,
                        gemm::Chain chain = gemm::Chain::kNone) {
  check_dtype("x", x, {kFloat8E4M3, kBFloat16, kFloat16, kFloat32});
  const int64_t rows = checked_rows(x);
  const Granularity granularity = check_projection(projection, x, "weight", "weight_scale", "bias");
  const DType dtype = projection.weight.dtype;
  const Granularity input_granularity = check_input(x, rows, dtype, granularity, options);
  const int64_t width = check_activation(x, projection.weight, granularity, options);
  check_output(out, x, dtype, width, options, std::is_same_v<Call, gemm::SwigluToFp8>);
  check_memory(x, projection, out, options);

  const auto run = [&](const Projection& main, const gemm::Channels* value) {
    dispatch(context, x,
             Call{gemm::LinearArgs{x,
                                   out,
                                   {main.weight, main.scale, main.bias},
                                   value,
                                   options,
                                   input_granularity,
                                   granularity,
                                   chain}});
  };
  if (options.activation != Activation::kSwiglu) return run(projection, nullptr);
  const bool is_pair = options.value.has_value();
  const Projection second = is_pair ? *options.value : half_of(projection, granularity, width);
  const bool shares_blocks = !is_pair && granularity == Granularity::kBlock;
  const gemm::Channels value{second.weight, second.scale, second.bias,
                             shares_blocks ? static_cast<int>(width % gemm::kBlock) : 0};
  run(is_pair ? projection : half_of(projection, granularity, 0), &value);
}

}  // namespace

void linear(const Context& context, const Tensor& x, const Projection& projection,
            const Tensor& out, const LinearOptions& options) {
  check_and_dispatch<gemm::LinearArgs>(context, x, projection, out, options);
}

void gemm::linear_in_chain(const Context& context, const Tensor& x, const Projection& projection,
                           const Tensor& out, const LinearOptions& options, Chain chain) {
  check_and_dispatch<LinearArgs>(context, x, projection, out, options, chain);
}

void gemm::swiglu_to_fp8(const Context& context, const Tensor& x, const Projection& projection,
                         const Tensor& out, const LinearOptions& options) {
  check_dtype("x", x, {kFloat8E4M3});
  check_and_dispatch<SwigluToFp8>(context, x, projection, out, options);
}

void fp8_linear(const Context& context, const Tensor& x, const Tensor& weight,
                const Tensor& weight_scale, const Tensor& out, const Fp8LinearOptions& options) {
  check_dtype("weight", weight, {kFloat8E4M3});
  linear(context, x, {weight, weight_scale, options.bias}, out,
         {.input_scale = options.input_scale,
          .input_fp8 = options.input_fp8,
          .activation = options.activation,
          .residual = options.residual});
}

void quantize_fp8(const Context& context, const Tensor& x, const Tensor& values,
                  const Tensor& scale, const QuantizeFp8Options& options) {
  check_dtype("x", x, {kBFloat16, kFloat16, kFloat32});
  checked_rows(x);
  check_operand("values", values, x, {kFloat8E4M3});
  check_same_shape("values", values, x);
  check_operand("scale", scale, x, {kFloat32});
  gemm::check_scale_shape(x, scale, options.granularity);
  check_writable({{"values", values}}, {x, scale});
  if (options.dynamic) check_writable({{"scale", scale}}, {x});
  dispatch(context, x, gemm::QuantizeArgs{x, values, scale, options});
}

}  // namespace hopkern
