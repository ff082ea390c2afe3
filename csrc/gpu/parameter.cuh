// One value of a parameter, where a thread does not need eight.
#pragma once

#include "gpu/channels.cuh"

namespace hopkern::gpu {

template <class T>
HOPKERN_DEVICE float element(const Parameter& from, int64_t index) {
  return from.is_fp32 ? static_cast<const float*>(from.data)[index]
                      : static_cast<float>(static_cast<const T*>(from.data)[index]);
}

}  // namespace hopkern::gpu
