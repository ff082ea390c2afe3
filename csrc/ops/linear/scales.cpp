#include "ops/linear/scales.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/check.h"

namespace hopkern::gemm {
namespace {

// A view whose shape is that of x's scales, per token or per block.
Tensor scales_of(const Tensor& x, Granularity granularity) {
  Tensor like = x;
  like.shape[x.rank - 1] = granularity == Granularity::kBlock ? ceil_div(x.size(-1), kBlock) : 1;
  return like;
}

bool fits(const Tensor& x, const Tensor& scale, Granularity granularity) {
  const Tensor like = scales_of(x, granularity);
  return std::ranges::equal(shape_of(scale).sizes, shape_of(like).sizes);
}

}  // namespace

Granularity weight_granularity(const char* name, const Tensor& weight, const Tensor& weight_scale) {
  const int64_t channels = weight.size(0);
  const int64_t row_blocks = ceil_div(channels, kBlock);
  const int64_t blocks = ceil_div(weight.size(1), kBlock);
  if (weight_scale.rank == 2) {
    if (weight_scale.size(0) == row_blocks && weight_scale.size(1) == blocks) {
      return Granularity::kBlock;
    }
    if (weight_scale.size(0) == channels && weight_scale.size(1) == 1) return Granularity::kToken;
  }
  if (weight_scale.numel() == 1) return Granularity::kTensor;
  HOPKERN_REQUIRE(weight_scale.rank == 1 && weight_scale.size(0) == channels, name,
                  " must have one element (per tensor), shape [", channels, "] or [", channels,
                  ", 1] (per channel), or shape [", row_blocks, ", ", blocks,
                  "] (128x128 blocks), got shape ", shape_of(weight_scale));
  return Granularity::kToken;
}

Granularity input_granularity(const Tensor& x, const Tensor& input_scale) {
  if (input_scale.numel() == 1) return Granularity::kTensor;
  if (fits(x, input_scale, Granularity::kToken)) return Granularity::kToken;
  HOPKERN_REQUIRE(fits(x, input_scale, Granularity::kBlock),
                  "input_scale must have one element (per tensor), shape ",
                  shape_of(scales_of(x, Granularity::kToken)), " (per token) or shape ",
                  shape_of(scales_of(x, Granularity::kBlock)), " (1x128 blocks), got shape ",
                  shape_of(input_scale));
  return Granularity::kBlock;
}

void check_scale_shape(const Tensor& x, const Tensor& scale, Granularity granularity) {
  if (granularity == Granularity::kTensor) {
    HOPKERN_REQUIRE(scale.numel() == 1, "scale must have one element when it is per tensor, ",
                    "got shape ", shape_of(scale));
  } else {
    check_same_shape("scale", scale, scales_of(x, granularity));
  }
}

}  // namespace hopkern::gemm
