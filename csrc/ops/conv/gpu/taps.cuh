// What both convolution kernels take.
#pragma once

#include "gpu/channels.cuh"

namespace hopkern {

inline constexpr int kConvTaps = 4;

inline std::string convolution_obstacle(const Tensor& x, const Tensor& weight) {
  if (weight.size(1) != kConvTaps) return text("the kernel takes 4 taps, not ", weight.size(1));
  return gpu::channels_obstacle(x, {weight});
}

}  // namespace hopkern
