// Gated linear units.
// Only Python calls it, so it is not among the installed headers.
//
// With `grad_out` it runs backward, and writes x's gradient to `out`.
// Tensors without a shape beside them have x's. An output may be the same view as an input.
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
  std::optional<Tensor> product;    // written beside the gradients: the forward pass's result
};

HOPKERN_API void glu(const Context& context, const GluArgs& args);
void run(gpu::Target target, const Context& context, const GluArgs& args);
std::string obstacle(gpu::Target target, const GluArgs& args);

// The backward pass of SwiGLU, where [gate value] = x weight^T + bias. Only blocks call it, with
// checked arguments: 16-bit matrices with aligned rows, and D a multiple of 8.
struct SwigluRecomputeArgs {
  Tensor x;                    // [rows, K]
  Tensor weight;               // [2 D, K]
  std::optional<Tensor> bias;  // [2 D], fp32
  Tensor grad_out;             // [rows, D]. It gives way to the forward pass's result
  Tensor grads;                // [rows, 2 D], written: the gate's, then the value's
};

void run(sm90::Target target, const Context& context, const SwigluRecomputeArgs& args);

}  // namespace hopkern
