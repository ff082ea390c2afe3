// Copies matrices, in whatever form they are stored, into parts of 16-bit ones.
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

// `to` gets `from`, times the scales, from `first_row` on. The rest of it gets zeros.
struct Piece {
  StoredWeight from;
  Tensor to;
  int64_t first_row = 0;
  double scale = 1;
  std::optional<Tensor> row_scale;  // fp32, one for each row of `from`
};

// All go to one dtype, and none to another's source.
struct PackArgs {
  std::vector<Piece> pieces;
};

// For a `weight` that is `width` wide, and is to be read into `out`.
void check_stored(const StoredWeight& weight, int64_t width, const Tensor& out);

// One weight as it stands. Blocks, which lay out their own pieces, call `run`.
HOPKERN_API void pack(const Context& context, const StoredWeight& weight, const Tensor& out);
void run(gpu::Target target, const Context& context, const PackArgs& args);
std::string obstacle(gpu::Target target, const PackArgs& args);

}  // namespace hopkern
