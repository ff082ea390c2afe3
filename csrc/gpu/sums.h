// The last step of a parameter's gradient.
#pragma once

#include "gpu/call.h"

namespace hopkern::gpu {

// Adds the rows of `partial`, which is [rows, out's elements], in a fixed order. `out` is fp32.
void sum_rows(Call& call, const Tensor& out, const float* partial, int64_t rows);

}  // namespace hopkern::gpu
