// The RMS norm.
// Only Python calls it, so it is not among the installed headers.
//
// With `grad_out` it runs backward, and writes x's gradient to `out`. Its weight gets no gradient.
// Tensors without a shape beside them have x's.
#pragma once

#include <optional>
#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// x / sqrt(mean(x^2) + eps) * (offset + weight), and then a gate or a rotation, or neither.
struct RmsNormArgs {
  Tensor x;       // [rows, D] or [rows, heads, D]
  Tensor weight;  // [D]
  double offset = 0;
  double eps = 0;
  std::optional<Tensor> gate;  // multiplies by silu(gate)
  std::optional<Tensor> cos;   // [rows, P]: channels i and i + P turn together, for i < P
  std::optional<Tensor> sin;   // [rows, P]
  Tensor out;
  std::optional<Tensor> grad_out;
  std::optional<Tensor> grad_gate;      // written
  std::optional<Tensor> grad_residual;  // added to x's gradient
};

HOPKERN_API void rms_norm(const Context& context, const RmsNormArgs& args);
void run(gpu::Target target, const Context& context, const RmsNormArgs& args);
std::string obstacle(gpu::Target target, const RmsNormArgs& args);

}  // namespace hopkern
