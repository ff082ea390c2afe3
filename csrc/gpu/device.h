// Index data on the host. This header works in every build, with or without CUDA.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "hopkern/context.h"
#include "hopkern/tensor.h"

namespace hopkern::gpu {

// An index tensor's values in row-major order, if they are to be checked on the host: always on the
// CPU, and on a GPU under HOPKERN_CHECK=1 unless a graph is being captured.
std::optional<std::vector<int64_t>> indices_to_check(const Context& context, const Tensor& indices);

}  // namespace hopkern::gpu
