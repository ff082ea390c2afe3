#include <cstdint>

#include "core/check.h"
#include "core/dispatch.h"
#include "hopkern/fp8_linear.h"
#include "ops/fp8_linear/entries.h"
#include "ops/fp8_linear/scales.h"

namespace hopkern {
namespace {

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

void check_weight(const Tensor& weight, const Tensor& x) {
  check_operand("weight", weight, x, {DType::kFloat8E4M3});
  check_shape("weight", weight, {kAnySize, x.size(-1)});
  HOPKERN_REQUIRE(weight.size(0) <= kMaxExtent, "weight must have at most ", kMaxExtent,
                  " rows, got shape ", shape_of(weight));
}

void check_out(const Tensor& out, const Tensor& x, int64_t channels) {
  check_operand("out", out, x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  Tensor like = x;
  like.shape[x.rank - 1] = channels;
  check_same_shape("out", out, like);
}

void check_input_fp8(const Tensor& input_fp8, const Tensor& x, int64_t rows) {
  check_dtype("x", x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  check_operand("input_fp8", input_fp8, x, {DType::kFloat8E4M3});
  check_shape("input_fp8", input_fp8, {kAnySize, x.size(-1)});
  HOPKERN_REQUIRE(input_fp8.size(0) >= rows && input_fp8.size(0) <= kMaxExtent,
                  "input_fp8 must have from ", rows, " to ", kMaxExtent, " rows, got shape ",
                  shape_of(input_fp8));
}

}  // namespace

void fp8_linear(const Context& context, const Tensor& x, const Tensor& weight,
                const Tensor& weight_scale, const Tensor& out, const Fp8LinearOptions& options) {
  check_dtype("x", x, {DType::kFloat8E4M3, DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  const int64_t rows = checked_rows(x);
  check_weight(weight, x);
  check_operand("weight_scale", weight_scale, x, {DType::kFloat32});
  const Granularity weight_granularity = fp8::weight_granularity(weight, weight_scale);
  Granularity input_granularity = weight_granularity;
  if (options.input_scale) {
    check_operand("input_scale", *options.input_scale, x, {DType::kFloat32});
    input_granularity = fp8::input_granularity(x, *options.input_scale);
  } else {
    HOPKERN_REQUIRE(x.dtype != DType::kFloat8E4M3, "input_scale must be given when x is ", x.dtype,
                    ", got none");
  }
  if (options.bias) {
    check_operand("bias", *options.bias, x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
    check_shape("bias", *options.bias, {weight.size(0)});
  }
  check_out(out, x, weight.size(0));
  if (options.input_fp8) check_input_fp8(*options.input_fp8, x, rows);
  check_writable({{"out", out}, {"input_fp8", options.input_fp8}},
                 {weight, weight_scale, options.input_scale, options.bias});
  check_writable({{"input_fp8", options.input_fp8}}, {x});  // out may overlap x
  dispatch(context, x,
           fp8::LinearArgs{x, weight, weight_scale, out, options, input_granularity,
                           weight_granularity});
}

void quantize_fp8(const Context& context, const Tensor& x, const Tensor& values,
                  const Tensor& scale, const QuantizeFp8Options& options) {
  check_dtype("x", x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  checked_rows(x);
  check_operand("values", values, x, {DType::kFloat8E4M3});
  check_same_shape("values", values, x);
  check_operand("scale", scale, x, {DType::kFloat32});
  fp8::check_scale_shape(x, scale, options.granularity);
  check_writable({{"values", values}}, {x, scale});
  if (options.dynamic) check_writable({{"scale", scale}}, {x});
  dispatch(context, x, fp8::QuantizeArgs{x, values, scale, options});
}

}  // namespace hopkern
