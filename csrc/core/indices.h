// Offsets and indices that arrive as int32 or int64.
#pragma once

#include <cstdint>
#include <optional>

#include "core/arithmetic.h"
#include "hopkern/tensor.h"

namespace hopkern {

// A strided index vector, readable where its memory lives.
struct Indices {
  const void* data = nullptr;
  int64_t stride = 1;
  bool wide = false;

  Indices() = default;
  explicit Indices(const Tensor& tensor)
      : data(tensor.data),
        stride(tensor.rank > 0 ? tensor.stride(-1) : 1),
        wide(tensor.dtype == DType::kInt64) {}
  explicit Indices(const std::optional<Tensor>& tensor) {
    if (tensor) *this = Indices(*tensor);
  }

  HOPKERN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HOPKERN_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

}  // namespace hopkern
