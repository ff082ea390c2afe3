// Gated linear units.
// Only Python calls it, so it is not among the installed headers.
//
// With `grad_out` it runs backward, and writes x's gradient to `out`.
// Tensors without a shape beside them have x's.
#pragma once

#include <optional>
#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// x * silu(gate), which is SwiGLU, or x * sigmoid(gate).
struct GluArgs {
  Tensor x;  // [rows, D] or [rows, heads, D]
  Tensor gate;
  bool is_silu = true;
  Tensor out;
  std::optional<Tensor> grad_out;
  std::optional<Tensor> grad_gate;  // written
};

HOPKERN_API void glu(const Context& context, const GluArgs& args);
void run(gpu::Target target, const Context& context, const GluArgs& args);
std::string obstacle(gpu::Target target, const GluArgs& args);

}  // namespace hopkern
