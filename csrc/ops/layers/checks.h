#pragma once

#include "core/check.h"

namespace hopkern::layers {

inline void check_floating(const char* name, const Tensor& tensor, Device device) {
  check_dtype(name, tensor, {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  check_device(name, tensor, device);
}

}  // namespace hopkern::layers
