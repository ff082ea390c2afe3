// The RMS norm.
// Only Python calls it, so it is not among the installed headers.
//
// With `grad_out` it runs backward, and writes x's gradient to `out`.
// Tensors without a shape beside them have x's. All but the weight have the result's dtype, except
// that x may be fp32, as a model's residual stream is under autocast. Then so are its gradients.
// Without a rotation or the weight's gradient, an output may be the same view as x or `grad_out`.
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
  Tensor x;                      // [rows, D] or [rows, heads, D]
  std::optional<Tensor> weight;  // [D]. Without it, x is only gated or turned
  double offset = 0;
  double eps = 0;
  std::optional<Tensor> gate;  // multiplies by silu(gate)
  std::optional<Tensor> cos;   // [rows, P]: channels i and i + P turn together, for i < P
  std::optional<Tensor> sin;   // [rows, P]
  std::optional<Tensor> mask;  // [rows], fp32: multiplies the result
  Tensor out;
  std::optional<Tensor> grad_out;
  std::optional<Tensor> grad_gate;      // written
  std::optional<Tensor> grad_residual;  // added to x's gradient
  std::optional<Tensor> grad_weight;    // [D], fp32, written

  // A tensor of the result's dtype.
  [[nodiscard]] const Tensor& result() const { return grad_out ? *grad_out : out; }
};

HOPKERN_API void rms_norm(const Context& context, const RmsNormArgs& args);
void run(gpu::Target target, const Context& context, const RmsNormArgs& args);
std::string obstacle(gpu::Target target, const RmsNormArgs& args);

}  // namespace hopkern
