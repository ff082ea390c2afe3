// Each query returns lines of tab-separated fields.
#include "hopkern/info.h"

#include "binding/arguments.h"
#include "sm90/launched.h"

namespace hopkern::binding {
namespace {

// A GPU's index, or None for the CPU.
Device read_device(Arguments& in) {
  const std::optional<int64_t> index = in.optional_integer("device");
  return index ? Device{DeviceType::kCuda, static_cast<int>(*index)} : Device{};
}

}  // namespace

HOPKERN_QUERY(build_info) {
  const BuildInfo build = build_info();
  return build.version + '\t' + build.compiler + '\t' + build.cuda;
}

HOPKERN_QUERY(cpu_isa) { return cpu_isa(); }

HOPKERN_QUERY(hopper_obstacle) { return hopper_obstacle(read_device(in)); }

HOPKERN_QUERY(kernel_info) {
  std::string lines;
  for (const KernelInfo& kernel : kernel_info(read_device(in))) {
    lines += kernel.name;
    for (const int number : {kernel.registers, kernel.shared_bytes, kernel.spill_bytes}) {
      lines += '\t' + std::to_string(number);
    }
    lines += '\n';
  }
  return lines;
}

HOPKERN_QUERY(launched_kernels) {
  std::string lines;
  for (const std::string& name : sm90::launched_kernels(read_device(in))) lines += name + '\n';
  return lines;
}

}  // namespace hopkern::binding
