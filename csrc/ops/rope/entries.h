// A LayerNorm over each head of the queries and keys, then a 2D rotary embedding.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <optional>
#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// The queries, or the keys.
struct NormedHeads {
  Tensor in;                     // [B, N, H, D]
  Tensor out;                    // the same
  std::optional<double> eps;     // absent: no norm
  std::optional<Tensor> weight;  // [D]
  std::optional<Tensor> bias;    // [D]
};

// A head's first half turns with y and its second with x. Within a half, channels i and i + D/4
// turn by the angle position * base^(-4i/D).
struct QkNormRopeArgs {
  NormedHeads q;
  NormedHeads k;
  std::optional<Tensor> positions;  // [B, N, 2] or [1, N, 2] integers, (y, x). Absent: no rotation
  double base = 100;
};

HOPKERN_API void qk_norm_rope(const Context& context, const QkNormRopeArgs& args);
template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const QkNormRopeArgs& args);
void run(gpu::Target target, const Context& context, const QkNormRopeArgs& args);
std::string obstacle(gpu::Target target, const QkNormRopeArgs& args);

// What qk_norm_rope() checks of all but the outputs. The binding asks this for a call on PyTorch.
HOPKERN_API void check_qk_norm_rope_inputs(const QkNormRopeArgs& args);

}  // namespace hopkern
