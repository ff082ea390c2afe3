#include "arch/sm90/tensor_map.h"

#include <cuda.h>

#include <vector>

#include "core/check.h"
#include "gpu/runtime.h"

namespace hopkern::sm90 {
namespace {

CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_mode(int bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

TensorMap encode_in_driver(const TensorMapShape& shape) {
  static auto* const encode_tiled = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      gpu::driver_function("cuTensorMapEncodeTiled"));
  constexpr int kRank = TensorMapShape::kMaxRank;
  std::array<cuuint64_t, kRank> sizes{};
  std::array<cuuint64_t, kRank> strides{};
  std::array<cuuint32_t, kRank> box{};
  const std::array<cuuint32_t, kRank> steps{1, 1, 1, 1, 1};
  for (int dim = 0; dim < shape.rank; ++dim) {
    sizes[dim] = shape.sizes[dim];
    box[dim] = shape.box[dim];
    // The stride of a dimension of size 1 is arbitrary, but the driver wants a valid one.
    strides[dim] = shape.sizes[dim] == 1 ? 16 : shape.strides[dim] * shape.element_bytes;
  }
  TensorMap map{};
  const CUresult status =
      encode_tiled(reinterpret_cast<CUtensorMap*>(&map), data_type(shape.element_bytes), shape.rank,
                   const_cast<void*>(shape.data), sizes.data(), &strides[1], box.data(),
                   steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(shape.swizzle_bytes),
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    const auto rank = static_cast<size_t>(shape.rank);
    fail<DeviceError>("CUDA refused a tensor map with sizes ", Shape{{shape.sizes.data(), rank}},
                      " and strides ", Shape{{shape.strides.data(), rank}});
  }
  return map;
}

}  // namespace

// A map depends on its shape alone, and a model's calls repeat their addresses.
TensorMap encode(const TensorMapShape& shape) {
  struct Entry {
    TensorMapShape shape;
    TensorMap map{};
  };
  constexpr int kSlotBits = 9;
  thread_local std::vector<Entry> entries(1 << kSlotBits);
  const uint64_t hash = reinterpret_cast<uintptr_t>(shape.data) * 0x9e3779b97f4a7c15U;  // Fibonacci
  Entry& entry = entries[hash >> (64 - kSlotBits)];
  if (entry.shape != shape) entry = {shape, encode_in_driver(shape)};
  return entry.map;
}

}  // namespace hopkern::sm90
