// The kernels' parameters and launches.
#pragma once

#include <cstdint>

#include "gpu/call.h"
#include "ops/dyt/gpu/plan.h"

namespace hopkern::dynamic_tanh {

// A contiguous parameter or its gradient. `data` is null if there is none.
struct Parameter {
  void* data = nullptr;
  bool narrow = false;  // it has x's 16-bit dtype, not float32
};

struct Params {
  void* operands[kOperands] = {};
  Parameter alpha, weight, bias, shift;
  Tiling tiling;
  // Backward: partial sums, or null where the gradient is not wanted.
  float* alpha_sums = nullptr;   // [blocks]
  float* shift_sums = nullptr;   // [blocks]
  float* weight_sums = nullptr;  // [groups * span, channels]
  float* bias_sums = nullptr;    // [groups * span, channels]
  Layout layout;
};

// Adds up the rows of `partial`, which is [rows, columns].
struct Sum {
  const float* partial = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  Parameter total;
  int lane_bits = 0;
  int64_t blocks = 0;
};

struct SumParams {
  static constexpr int kCount = 4;
  Sum sums[kCount];
};

void launch_forward(const gpu::Call& call, DType dtype, const Params& params);
void launch_backward(const gpu::Call& call, DType dtype, const Params& params);
void launch_sums(const gpu::Call& call, DType dtype, const SumParams& params);

}  // namespace hopkern::dynamic_tanh
