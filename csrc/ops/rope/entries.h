// A norm over each head of the queries and keys, and rotary embeddings.
// Only Python and blocks call them, so they are not among the installed headers.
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
  bool centered = true;          // a LayerNorm. Else an RMS norm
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

// x = x * cos + partner(x) * sin, in place. A pair (a, b) has the partners (-b, a).
struct RotateArgs {
  Tensor q;                  // [B, N, H, D]
  Tensor k;                  // the same
  Tensor cos;                // the same, or 1 in any dimension but the last. bf16, fp16 or fp32
  Tensor sin;                // as `cos`
  bool interleaved = false;  // a pair is channels 2i and 2i + 1. Else i and i + D/2
};

void rotate(const Context& context, const RotateArgs& args);
template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const RotateArgs& args);
void run(gpu::Target target, const Context& context, const RotateArgs& args);
std::string obstacle(gpu::Target target, const RotateArgs& args);

}  // namespace hopkern
