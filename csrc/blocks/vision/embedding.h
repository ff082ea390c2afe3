// A vision transformer's first layer: a convolution whose stride is its kernel, as a linear layer.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <optional>

#include "blocks/vision/workspace.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"
#include "ops/patches/entries.h"

namespace hopkern::vision {

// The images and the weight are rounded to out's dtype.
struct EmbeddingArgs {
  Tensor images;               // [B, C, H, W]
  Tensor weight;               // [N, C, height, width]
  std::optional<Tensor> bias;  // [N]
  Tensor out;                  // [B, N, H / height, W / width], bf16 or fp16, best channels last
};

HOPKERN_API void embed_patches(const Context& context, const EmbeddingArgs& args);

// The same, added to the frame's tokens of patches.
struct TokensArgs {
  Tensor images;
  Tensor weight;
  Frame frame;                     // Its tokens have `dtype`, or are fp32.
  DType dtype = DType::kBFloat16;  // of the product
};

HOPKERN_API void embed_tokens(const Context& context, const TokensArgs& args);

// Its two steps, for a longer sequence on a GPU. With no context, the second only lays out scratch.
void check_tokens(const TokensArgs& args);
void embed_tokens_in(Workspace& workspace, const Context* context, const TokensArgs& args);

}  // namespace hopkern::vision
