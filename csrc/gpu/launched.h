// Lets the stress tests prove that they reach every kernel. It is not among the installed headers.
#pragma once

#include <string>
#include <vector>

#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern::gpu {

// The kernels that this process has launched on `device`, by their names in kernel_info().
HOPKERN_API std::vector<std::string> launched_kernels(Device device);

}  // namespace hopkern::gpu
