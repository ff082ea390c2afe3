// The short causal convolution before the delta rule.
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

// silu of a depthwise causal convolution, which stops at the start of each sequence.
struct CausalConvArgs {
  Tensor x;                         // [tokens, D], sequence after sequence
  Tensor weight;                    // [D, taps]. The last tap is the token's own
  int64_t length = 0;               // of every sequence, unless there are positions
  std::optional<Tensor> positions;  // [tokens]: each token's place in its sequence
  Tensor out;
  std::optional<Tensor> grad_out;
  std::optional<Tensor> grad_weight;  // [D, taps], fp32, written
};

// The same for one new token of each sequence, which also enters its history.
struct CausalConvStepArgs {
  Tensor x;        // [sequences, D]
  Tensor weight;   // [D, taps]
  Tensor history;  // [sequences, D, taps]: the latest inputs, the oldest first
  Tensor out;
};

HOPKERN_API void causal_conv(const Context& context, const CausalConvArgs& args);
void run(gpu::Target target, const Context& context, const CausalConvArgs& args);
std::string obstacle(gpu::Target target, const CausalConvArgs& args);

HOPKERN_API void causal_conv_step(const Context& context, const CausalConvStepArgs& args);
void run(gpu::Target target, const Context& context, const CausalConvStepArgs& args);
std::string obstacle(gpu::Target target, const CausalConvStepArgs& args);

}  // namespace hopkern
