#include "core/dispatch.h"

#include "hopkern/error.h"
#include "hopkern/info.h"

namespace hopkern {
namespace {

std::string cpu_obstacle(Device device) {
  if (device.type != DeviceType::kCpu) return "the tensors are not on the CPU";
  return cpu::kBuilt ? "" : "the emulator's build has no CPU kernels";
}

}  // namespace

Choice choose_backend(const Context& context, const Tensor& input) {
  if (context.check_only) return {.obstacle = "only the arguments were checked"};
  Backend backend = context.backend;
  if (backend == Backend::kAuto) {
    backend =
        cpu::kBuilt && input.device.type == DeviceType::kCpu ? Backend::kCpu : Backend::kHopper;
  }
  std::string obstacle =
      backend == Backend::kCpu ? cpu_obstacle(input.device) : hopper_obstacle(input.device);
  if (obstacle.empty() && input.dtype == DType::kFloat64) obstacle = "no kernel takes float64";
  return {obstacle.empty() ? backend : Backend::kAuto, std::move(obstacle)};
}

void decline(const Context& context, std::string reason) {
  if (context.declined == nullptr) throw Unsupported(reason);
  *context.declined = std::move(reason);
}

}  // namespace hopkern
