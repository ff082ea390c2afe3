// Linear layers and their LoRA adapters, copied into one matrix.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// A 4-bit code stands for levels[code] * scale, where `block` consecutive codes share a scale.
// With `scale_levels` the scales are uint8 codes too, for level * scale_scale + scale_offset.
struct FourBits {
  Tensor levels;  // [16], fp32 like the tensors below
  int64_t block = 0;
  std::optional<Tensor> scale_levels;  // [256]
  std::optional<Tensor> scale_scale;   // one for each `scale_block` scales
  int64_t scale_block = 0;
  std::optional<Tensor> scale_offset;  // one element
};

// An [N, K] matrix as it is stored.
struct StoredWeight {
  Tensor values;  // in 16 or 32 bits; FP8; or uint8 [N, K / 2], the high four bits first
  std::optional<Tensor> scale;  // an FP8 weight's, as in hopkern/linear.h, or the 4-bit codes'
  std::optional<FourBits> four_bits;

  [[nodiscard]] int64_t width() const { return values.size(1) * (four_bits ? 2 : 1); }
};

inline constexpr int kFp8Block = 128;

// x -> x * (weight + scale * b * a)^T.
struct AdaptedLinear {
  StoredWeight weight;
  std::optional<Tensor> a;  // [rank, K]
  std::optional<Tensor> b;  // [N, rank]
  double scale = 1;
};

inline constexpr int kMostPackedLinears = 4;

// Lays out layers that share their input as one matrix of `out`'s dtype, with R at least the sum of
// the ranks:
//   [ the weights, stacked   each scale * b, along a diagonal ]   sum of N rows
//   [ each a, stacked        0                                ]   R rows
struct PackLinearsArgs {
  std::vector<AdaptedLinear> linears;
  Tensor out;  // [sum of N + R, K + R]
};

HOPKERN_API void pack_linears(const Context& context, const PackLinearsArgs& args);
void run(gpu::Target target, const Context& context, const PackLinearsArgs& args);
std::string obstacle(gpu::Target target, const PackLinearsArgs& args);

}  // namespace hopkern
