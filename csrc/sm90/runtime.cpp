#include "sm90/runtime.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <cstdlib>
#include <limits>
#include <map>
#include <tuple>
#include <vector>

#include "core/check.h"

namespace hopkern::sm90 {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  fail<DeviceError>("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

// The library does not link to libcuda, so that it loads on a machine with no driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kVersion, cudaEnableDefault, nullptr),
        "find a driver function");
  if (address == nullptr) fail<DeviceError>("the NVIDIA driver has no ", name);
  return reinterpret_cast<Function*>(address);
}

struct Gpu {
  int multiprocessors = 0;
  std::string obstacle;
};

struct Machine {
  std::vector<Gpu> gpus;
  std::string obstacle = "there is no such GPU";
};

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

Machine survey() {
  Machine machine;
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) {
      machine.obstacle = "no NVIDIA driver is installed";
    } else if (status == cudaErrorInsufficientDriver) {
      machine.obstacle = "the NVIDIA driver is too old: it supports CUDA " + version_text(driver) +
                         ", and this build needs " + version_text(CUDART_VERSION / 1000 * 1000) +
                         ". Update the driver, or build hopkern with an older CUDA toolkit";
    } else {
      machine.obstacle = cudaGetErrorString(status);
    }
    return machine;
  }
  for (int device = 0; device < count; ++device) {
    Gpu& gpu = machine.gpus.emplace_back();
    gpu.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device);
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
    if (major != 9 || minor != 0) {
      gpu.obstacle = "the GPU has compute capability " + std::to_string(major) + "." +
                     std::to_string(minor) + ", and the kernels need 9.0 (Hopper)";
    }
  }
  return machine;
}

const Machine& machine() {
  static const Machine surveyed = survey();
  return surveyed;
}

void prepare(const Kernel& kernel, Device device) {
  const uint64_t bit = device.index < 64 ? uint64_t{1} << device.index : 0;
  if ((kernel.prepared_devices.load(std::memory_order_acquire) & bit) != 0) return;
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kernel.max_shared_bytes),
        "reserve shared memory");
  kernel.prepared_devices.fetch_or(bit, std::memory_order_release);
}

// Launching by this handle through the driver costs the host 0.4 us less than the runtime does.
CUfunction driver_handle(const Kernel& kernel, Device device) {
  thread_local std::map<std::pair<const Kernel*, int>, CUfunction> handles;
  CUfunction& handle = handles[{&kernel, device.index}];
  if (handle == nullptr) {
    prepare(kernel, device);
    check(cudaGetFuncBySymbol(&handle, kernel.entry), "load a kernel");
  }
  return handle;
}

using Attributes = std::array<cudaLaunchAttribute, 2>;

cudaLaunchConfig_t configure(const Kernel& kernel, const LaunchShape& shape,
                             Attributes& attributes) {
  constexpr int64_t kMaxOuter = std::numeric_limits<uint16_t>::max();
  const Grid& grid = shape.grid;
  if (grid.x > std::numeric_limits<int>::max() || grid.y > kMaxOuter || grid.z > kMaxOuter) {
    fail<DeviceError>("a grid of ", grid.x, " x ", grid.y, " x ", grid.z, " blocks is too large");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.x, grid.y, grid.z);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes < 0 ? kernel.max_shared_bytes : shape.shared_bytes;
  config.attrs = attributes.data();
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.overlap) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  return config;
}

CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_mode(int bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

}  // namespace

std::string obstacle(Device device) {
  if (device.type != DeviceType::kCuda) return kNotOnGpu;
  const auto index = static_cast<size_t>(device.index);
  return index < machine().gpus.size() ? machine().gpus[index].obstacle : machine().obstacle;
}

int multiprocessors(Device device) { return machine().gpus.at(device.index).multiprocessors; }

DeviceGuard::DeviceGuard(Device device) {
  // With no context, the runtime reports device 0. Restoring that would create a context there.
  static auto* const current_device = driver_function<CUresult(CUdevice*)>("cuCtxGetDevice");
  if (CUdevice current = 0; current_device(&current) == CUDA_SUCCESS) {
    if (current == device.index) return;
    previous_ = current;
  }
  check(cudaSetDevice(device.index), "select the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

std::shared_ptr<void> allocate_on_stream(size_t bytes, void* stream) {
  auto* queue = static_cast<cudaStream_t>(stream);
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, queue), "allocate scratch memory");
  return {data, [queue](void* block) { cudaFreeAsync(block, queue); }};
}

void copy_to_host(void* to, const void* from, size_t bytes, void* stream) {
  auto* queue = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue), "copy to the host");
  check(cudaStreamSynchronize(queue), "wait for the stream");
}

bool is_capturing(void* stream) {
  static auto* const query = driver_function<decltype(cuStreamIsCapturing)>("cuStreamIsCapturing");
  CUstreamCaptureStatus status{};
  check(static_cast<cudaError_t>(query(static_cast<CUstream>(stream), &status)),
        "query the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void launch_kernel(const Kernel& kernel, Device device, void* stream, const LaunchShape& shape,
                   const void* params) {
  static auto* const launch = driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  Attributes attributes{};
  const cudaLaunchConfig_t given = configure(kernel, shape, attributes);
  // The runtime's attributes and error codes are the driver's under other names.
  static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
  const CUlaunchConfig config{given.gridDim.x,
                              given.gridDim.y,
                              given.gridDim.z,
                              given.blockDim.x,
                              1,
                              1,
                              static_cast<unsigned>(given.dynamicSmemBytes),
                              static_cast<CUstream>(stream),
                              reinterpret_cast<CUlaunchAttribute*>(given.attrs),
                              given.numAttrs};
  void* argument = const_cast<void*>(params);
  check(
      static_cast<cudaError_t>(launch(&config, driver_handle(kernel, device), &argument, nullptr)),
      "launch a kernel");
}

KernelInfo describe(const Kernel& kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel.entry), "describe a kernel");
  const char* symbol = nullptr;
  check(cudaFuncGetName(&symbol, kernel.entry), "name a kernel");
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return {.name = name ? name.get() : symbol,
          .registers = attributes.numRegs,
          .shared_bytes = kernel.max_shared_bytes,
          .spill_bytes = static_cast<int>(attributes.localSizeBytes)};
}

namespace {

TensorMap encode_in_driver(const TensorMapShape& shape) {
  static auto* const encode_tiled =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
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

auto fields(const TensorMapShape& shape) {
  return std::tie(shape.data, shape.element_bytes, shape.rank, shape.sizes, shape.strides,
                  shape.box, shape.swizzle_bytes);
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
  if (fields(entry.shape) != fields(shape)) entry = {shape, encode_in_driver(shape)};
  return entry.map;
}

}  // namespace hopkern::sm90
