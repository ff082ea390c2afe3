// The layers of a decoder's training step. Their weights are frozen, so they get no gradients.
// Only the Python modules call them, so they are not among the installed headers.
//
// A layer that is given `grad_out` runs backward, and then writes the input's gradient to `out`.
// Tensors without a shape beside them have the input's. Any strides work.
#pragma once

#include <optional>
#include <vector>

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

// x * silu(gate), which is SwiGLU, or x * sigmoid(gate).
struct GluArgs {
  Tensor x;  // [rows, D] or [rows, heads, D]
  Tensor gate;
  bool is_silu = true;
  Tensor out;
  std::optional<Tensor> grad_out;
  std::optional<Tensor> grad_gate;  // written
};

// silu of a depthwise causal convolution, which stops at the start of each sequence.
struct CausalConvArgs {
  Tensor x;                         // [tokens, D], sequence after sequence
  Tensor weight;                    // [D, taps]. The last tap is the token's own
  int64_t length = 0;               // of every sequence, unless there are positions
  std::optional<Tensor> positions;  // [tokens]: each token's place in its sequence
  Tensor out;
  std::optional<Tensor> grad_out;
};

// The same for one new token of each sequence, which also enters its history.
struct CausalConvStepArgs {
  Tensor x;        // [sequences, D]
  Tensor weight;   // [D, taps]
  Tensor history;  // [sequences, D, taps]: the latest inputs, the oldest first
  Tensor out;
};

// Gives each row's loss, and replaces its logits with that loss's gradient. Both are zero where
// the label is `ignored`. On a GPU, a label that is out of range gives NaN.
struct CrossEntropyArgs {
  Tensor logits;  // [rows, classes]
  Tensor labels;  // [rows]
  int64_t ignored = -100;
  Tensor losses;  // [rows], float32
};

// x -> x * (weight + scale * b * a)^T.
struct AdaptedLinear {
  Tensor weight;            // [N, K]
  std::optional<Tensor> a;  // [rank, K]
  std::optional<Tensor> b;  // [N, rank]
  double scale = 1;
};

inline constexpr int kMostPackedLinears = 4;

// Lays out layers that share their input as one matrix, with R at least the sum of the ranks:
//   [ the weights, stacked   each scale * b, along a diagonal ]   sum of N rows
//   [ each a, stacked        0                                ]   R rows
struct PackLinearsArgs {
  std::vector<AdaptedLinear> linears;
  Tensor out;  // [sum of N + R, K + R]
};

HOPKERN_API void rms_norm(const Context& context, const RmsNormArgs& args);
HOPKERN_API void glu(const Context& context, const GluArgs& args);
HOPKERN_API void causal_conv(const Context& context, const CausalConvArgs& args);
HOPKERN_API void causal_conv_step(const Context& context, const CausalConvStepArgs& args);
HOPKERN_API void cross_entropy(const Context& context, const CrossEntropyArgs& args);
HOPKERN_API void pack_linears(const Context& context, const PackLinearsArgs& args);

namespace layers {
void run_hopper(const Context& context, const RmsNormArgs& args);
void run_hopper(const Context& context, const GluArgs& args);
void run_hopper(const Context& context, const CausalConvArgs& args);
void run_hopper(const Context& context, const CausalConvStepArgs& args);
void run_hopper(const Context& context, const CrossEntropyArgs& args);
void run_hopper(const Context& context, const PackLinearsArgs& args);
}  // namespace layers

}  // namespace hopkern
