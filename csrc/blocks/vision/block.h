// Blocks of a vision transformer, for inference. Each is
//
//   y   = x + scale * out(inner_norm(attention(rope(q_norm(q)), rope(k_norm(k)), v)))
//   out = y + scale * down(inner_norm(activation(up(norm(y)))))
//
// where q, k and v are projections of norm(x). Only Python calls it, so it is not among the
// installed headers.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "blocks/vision/embedding.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/linear.h"
#include "ops/linear_input/entries.h"

namespace hopkern::vision {

struct Layer {
  Projection projection;              // A weight that is not FP8 is rounded to BlockArgs::dtype.
  std::optional<Tensor> input_scale;  // an FP8 layer's, if it is static
};

// Layers that read the same input.
struct Layers {
  std::array<Layer, 3> each;
  size_t count = 0;

  [[nodiscard]] std::span<const Layer> all() const { return {each.data(), count}; }
};

// What the two halves of a block share.
struct Branch {
  RowNorm norm;
  Layers inputs;
  std::optional<RowNorm> inner_norm;
  Layer output;
  std::optional<Tensor> scale;  // [C]
};

struct Attention {
  Branch branch;  // The inputs are q, k and v, or one layer with their rows in that order.
  int64_t heads = 0;
  std::optional<double> scale;  // of the scores. D^-1/2 if absent
  std::optional<RowNorm> q_norm;
  std::optional<RowNorm> k_norm;
  std::optional<std::array<Tensor, 3>> biases;  // q's, k's and v's, in place of the inputs'
};

struct Mlp {
  Branch branch;  // One input, or for SwiGLU that or the gate and the value.
  Activation activation = Activation::kGelu;
  float sharpness = 1;  // s, for activation(s * y) / s. QuickGELU is SiLU with 1.702
};

// RoPE from each token's (y, x), as in qk_norm_rope.
struct Grid {
  Tensor positions;
  double base = 100;
};

// RoPE from tables, as in rotate(). They broadcast to [B, H, N - skipped, D].
struct Tables {
  Tensor cos;
  Tensor sin;
  int64_t skipped = 0;  // leading tokens that do not turn
  bool interleaved = false;
};

struct Parts {
  Attention attention;
  Mlp mlp;
  std::optional<Grid> grid;
  std::optional<Tables> tables;
  std::optional<Tensor> starts;  // [sequences + 1]
  std::optional<Tensor> mask;    // bool, broadcasts to [B, H, N, N]
  bool causal = false;
};

struct BlockArgs {
  Tensor x;    // [B, N, C], or with `starts`, [tokens, C]. It has `dtype`, or is fp32
  Tensor out;  // as x
  // Of the products: bf16 or fp16. With FP8 weights alone it may be fp32.
  DType dtype = DType::kBFloat16;
  bool casts = false;                   // whether weights may have another dtype, as under autocast
  std::span<const Parts> blocks;        // one after another
  std::optional<TokensArgs> embedding;  // on a GPU. It runs first, and its tokens are x
};

// Each operator checks its own arguments, so an error may come after some launches. Those have
// written only scratch and `out`.
HOPKERN_API void block(const Context& context, const BlockArgs& args);

}  // namespace hopkern::vision
