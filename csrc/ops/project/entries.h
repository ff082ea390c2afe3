// Several linear layers of one input, with their LoRA adapters, for the few rows of a step of
// generation. Each weight is read where it lies.
// Only Python calls it, so it is not among the installed headers.
//
//   h      = norm(x) * activation(gate)
//   y_part = h * weight^T + bias + lora_scale * low_part * lora_b^T
//   out    = [y_first, y_second, ...] + residual, or silu(y_first) * y_second + residual
//
// All is in fp32 and rounded once. An FP8 weight is widened, and h is not quantized.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

struct ProjectArgs {
  static constexpr int kMostParts = 4;
  static constexpr int kScaleBlock = 128;

  struct Part {
    int64_t channels = 0;  // N
    // [N, K], in x's dtype, float32 or FP8. If no part has one, x is their products side by side.
    std::optional<Tensor> weight;
    std::optional<Tensor> scale;   // an FP8 weight's: [1, N or ceil(N / 128); 1 or ceil(K / 128)]
    std::optional<Tensor> bias;    // [N]
    std::optional<Tensor> lora_b;  // [N, rank]
    double lora_scale = 1;
  };

  Tensor x;  // [rows, K], or [rows, heads, K / heads]
  // For an RMS norm over x's last dimension, which scales by offset + weight.
  std::optional<Tensor> norm_weight;
  double norm_offset = 0;
  double eps = 0;
  std::optional<Tensor> gate;  // x's shape
  bool is_silu = false;        // or else the gate goes through a sigmoid
  std::vector<Part> parts;
  std::optional<Tensor> low;  // [rows, the sum of the ranks], float32: h * lora_a^T of each part
  bool is_swiglu = false;
  std::optional<Tensor> residual;  // out's shape, in x's dtype
  Tensor out;                      // [rows, width], in x's dtype or float32

  [[nodiscard]] int64_t depth() const { return x.size(1) * (x.rank == 3 ? x.size(2) : 1); }
};

HOPKERN_API void project(const Context& context, const ProjectArgs& args);
void run(gpu::Target target, const Context& context, const ProjectArgs& args);
std::string obstacle(gpu::Target target, const ProjectArgs& args);

}  // namespace hopkern
