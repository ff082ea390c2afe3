#include "sm90/device.h"

#include <algorithm>

#include "core/check.h"
#include "core/indices.h"
#include "hopkern/info.h"
#include "sm90/launched.h"
#include "sm90/runtime.h"

namespace hopkern {

BuildInfo build_info() {
  return {.version = HOPKERN_VERSION, .compiler = HOPKERN_COMPILER, .cuda = HOPKERN_CUDA_VERSION};
}

std::string hopper_obstacle(Device device) {
  if constexpr (sm90::kBuilt) return sm90::obstacle(device);
  return device.type == DeviceType::kCuda
             ? "this build is CPU-only: install hopkern again with nvcc on the PATH"
             : sm90::kNotOnGpu;
}

std::vector<KernelInfo> kernel_info(Device device) {
  sm90::require({}, device);
  std::vector<KernelInfo> kernels;
  if constexpr (sm90::kBuilt) {
    const sm90::DeviceGuard guard(device);
    for (const sm90::Kernel* kernel = sm90::Kernel::first(); kernel != nullptr;
         kernel = kernel->next) {
      kernels.push_back(sm90::describe(*kernel));
    }
  }
  return kernels;
}

namespace sm90 {
namespace {

// The offset of each element, in row-major order.
std::vector<int64_t> element_offsets(const Tensor& tensor) {
  std::vector<int64_t> offsets(tensor.numel());
  for (size_t i = 0; i < offsets.size(); ++i) {
    auto rest = static_cast<int64_t>(i);
    for (int dim = tensor.rank - 1; dim >= 0; --dim) {
      offsets[i] += rest % tensor.shape[dim] * tensor.strides[dim];
      rest /= tensor.shape[dim];
    }
  }
  return offsets;
}

}  // namespace

std::vector<std::string> launched_kernels(Device device) {
  require({}, device);
  std::vector<std::string> names;
  if constexpr (kBuilt) {
    const DeviceGuard guard(device);
    const uint64_t bit = device.index < 64 ? uint64_t{1} << device.index : 0;
    for (const Kernel* kernel = Kernel::first(); kernel != nullptr; kernel = kernel->next) {
      if ((kernel->prepared_devices & bit) != 0) names.push_back(describe(*kernel).name);
    }
  }
  return names;
}

void require(const Context& context, Device device) {
  if (context.check_only) throw Unsupported("only the arguments were checked");
  if (const std::string reason = hopper_obstacle(device); !reason.empty())
    throw Unsupported(reason);
}

std::optional<std::vector<int64_t>> indices_to_check(const Context& context,
                                                     const Tensor& indices) {
  const bool on_host = indices.device.type == DeviceType::kCpu && !kHostIsDevice;
  if (!on_host && !(kBuilt && index_checks_requested())) return std::nullopt;
  if (indices.device.type == DeviceType::kOther) return std::nullopt;

  std::vector<int64_t> values = element_offsets(indices);
  Indices source(indices);
  source.stride = 1;
  int64_t first = 0;
  std::vector<int64_t> copy;
  if constexpr (kBuilt) {
    if (!on_host && !values.empty()) {
      const DeviceGuard guard(indices.device);
      if (is_capturing(context.stream)) return std::nullopt;
      const auto [low, high] = std::minmax_element(values.begin(), values.end());
      const int size = size_of(indices.dtype);
      first = *low;
      copy.resize(*high - first + 1);
      copy_to_host(copy.data(), static_cast<const char*>(indices.data) + first * size,
                   copy.size() * size, context.stream);
      source.data = copy.data();
    }
  }
  for (int64_t& value : values) value = source[value - first];
  return values;
}

}  // namespace sm90
}  // namespace hopkern
