// Whether the Hopper kernels can run. This header works in every build, with or without CUDA.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hopkern/context.h"
#include "hopkern/tensor.h"

namespace hopkern::sm90 {

// Guards calls into code that a CPU-only build leaves out: `if constexpr (sm90::kBuilt)`.
inline constexpr bool kBuilt = HOPKERN_WITH_CUDA;

// Throws Unsupported, with the reason, unless this call may run Hopper kernels on `device`.
void require(const Context& context, Device device);

// An index tensor's values in row-major order, if they are to be checked on the host: always on the
// CPU, and on a GPU under HOPKERN_CHECK=1 unless a graph is being captured.
std::optional<std::vector<int64_t>> indices_to_check(const Context& context, const Tensor& indices);

}  // namespace hopkern::sm90
