// What a scale tensor's shape says about the values that share each scale.
#pragma once

#include <cstdint>

#include "hopkern/fp8_linear.h"

namespace hopkern::gemm {

inline constexpr int kBlock = 128;  // values along K that share a block scale
inline constexpr float kLargest = 448.0F;

// Both throw ValueError for a shape that fits no scheme. A weight's token is an output channel.
Granularity weight_granularity(const char* name, const Tensor& weight, const Tensor& weight_scale);
Granularity input_granularity(const Tensor& x, const Tensor& input_scale);

void check_scale_shape(const Tensor& x, const Tensor& scale, Granularity granularity);

}  // namespace hopkern::gemm
