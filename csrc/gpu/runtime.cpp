#include "gpu/runtime.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <limits>
#include <map>
#include <tuple>
#include <vector>

#include "core/check.h"

namespace hopkern::gpu {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  fail<DeviceError>("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

template <class Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(driver_function(name));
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
  if (shape.dependent_launch) {
    cudaLaunchAttribute& dependent = attributes[config.numAttrs++];
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
  }
  return config;
}

}  // namespace

void* driver_function(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kVersion, cudaEnableDefault, nullptr),
        "find a driver function");
  if (address == nullptr) fail<DeviceError>("the NVIDIA driver has no ", name);
  return address;
}

std::string obstacle(Device device) {
  if (device.type != DeviceType::kCuda) return kNotOnGpu;
  const auto index = static_cast<size_t>(device.index);
  return index < machine().gpus.size() ? machine().gpus[index].obstacle : machine().obstacle;
}

int multiprocessors(Device device) { return machine().gpus.at(device.index).multiprocessors; }

DeviceGuard::DeviceGuard(Device device) {
  // With no context, the runtime reports device 0. Restoring that would create a context there.
  static auto* const current_device = from_driver<CUresult(CUdevice*)>("cuCtxGetDevice");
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
  static auto* const query = from_driver<decltype(cuStreamIsCapturing)>("cuStreamIsCapturing");
  CUstreamCaptureStatus status{};
  check(static_cast<cudaError_t>(query(static_cast<CUstream>(stream), &status)),
        "query the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void launch_kernel(const Kernel& kernel, Device device, void* stream, const LaunchShape& shape,
                   const void* params) {
  static auto* const launch = from_driver<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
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

int max_active_clusters(const Kernel& kernel, Device device, const LaunchShape& shape) {
  thread_local std::map<std::tuple<const Kernel*, int, int, int, int>, int> answers;
  const std::tuple key(&kernel, device.index, shape.cluster, shape.threads, shape.shared_bytes);
  if (const auto found = answers.find(key); found != answers.end()) return found->second;

  prepare(kernel, device);
  const LaunchShape one_cluster{.grid = {shape.cluster},
                                .threads = shape.threads,
                                .shared_bytes = shape.shared_bytes,
                                .cluster = shape.cluster};
  Attributes attributes{};
  const cudaLaunchConfig_t config = configure(kernel, one_cluster, attributes);
  int clusters = 0;
  const cudaError_t status = cudaOccupancyMaxActiveClusters(&clusters, kernel.entry, &config);
  if (status == cudaErrorInvalidClusterSize) {
    cudaGetLastError();
    return answers[key] = 0;
  }
  check(status, "count the clusters that fit");
  return answers[key] = clusters;
}

KernelInfo describe(const Kernel& kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel.entry), "describe a kernel");
  return {.name = kernel.name(),
          .registers = attributes.numRegs,
          .shared_bytes = kernel.max_shared_bytes,
          .spill_bytes = static_cast<int>(attributes.localSizeBytes)};
}

}  // namespace hopkern::gpu
