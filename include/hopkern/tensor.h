// Non-owning, strided views of the caller's memory.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "hopkern/export.h"

namespace hopkern {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E5M2,  // only for attention's caches
};

// Bytes in one element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
    case DType::kInt32:
    case DType::kFloat32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

enum class DeviceType : uint8_t { kCpu, kCuda, kOther };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

struct HOPKERN_API Tensor {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  // in elements

  // A row-major view of `data`.
  static Tensor contiguous(void* data, DType dtype, Device device,
                           std::initializer_list<int64_t> shape);

  // A negative `dim` counts from the end.
  [[nodiscard]] int64_t size(int dim) const { return shape[dim < 0 ? dim + rank : dim]; }
  [[nodiscard]] int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }

  [[nodiscard]] int64_t numel() const;
  [[nodiscard]] bool is_contiguous() const;
};

}  // namespace hopkern
