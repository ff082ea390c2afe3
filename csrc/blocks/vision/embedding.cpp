#include "blocks/vision/embedding.h"

#include <algorithm>
#include <concepts>

#include "blocks/vision/declining.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "gpu/call.h"
#include "hopkern/linear.h"
#include "ops/patches/entries.h"

namespace hopkern::vision {
namespace {

struct Embedding {
  const Tensor& images;
  const Tensor& weight;
  DType dtype;
  std::optional<Tensor> bias;
  const Tensor& out;  // with a row for each of cut_patches()
  const Frame* frame;
};

// From [B, N, H, W] to [B, H, W, N].
Tensor by_patch(Tensor tensor) {
  std::rotate(&tensor.shape[1], &tensor.shape[2], &tensor.shape[4]);
  std::rotate(&tensor.strides[1], &tensor.strides[2], &tensor.strides[4]);
  return tensor;
}

Embedding embedding_of(const TokensArgs& args) {
  return {args.images, args.weight, args.dtype, std::nullopt, args.frame.tokens, &args.frame};
}

void embed_in(Workspace& workspace, const Context* context, const Embedding& args) {
  const Tensor &weight = args.weight, &out = args.out;
  const int64_t depth = round_up(weight.size(1) * weight.size(2) * weight.size(3), 8);
  const PatchesArgs patches{
      {{{args.images, workspace.matrix(out.numel() / out.size(-1), depth, args.dtype)},
        {weight, workspace.matrix(weight.size(0), depth, args.dtype)}}},
      weight.size(2),
      weight.size(3),
      args.frame};
  if (context == nullptr) return;
  cut_patches(*context, patches);
  Tensor like = out;
  like.shape[like.rank - 1] = depth;
  like.dtype = args.dtype;
  linear(*context, packed_like(like, patches.each[0].rows.data, depth),
         {.weight = patches.each[1].rows, .bias = args.bias}, out,
         {.residual = args.frame != nullptr ? std::optional(out) : std::nullopt});
}

template <std::derived_from<gpu::Target> Machine>
void run(Machine /*machine*/, const Context& context, const Embedding& args) {
  Workspace sizes(args.out.device, nullptr);
  embed_in(sizes, nullptr, args);
  gpu::Call call(context, args.images.device);
  Workspace workspace(args.images.device, call.scratch<char>(sizes.peak()));
  embed_in(workspace, &context, args);
}

void check_convolution(const Tensor& images, const Tensor& weight) {
  check_rank("images", images, 4);
  check_rank("weight", weight, 4);
  HOPKERN_REQUIRE(weight.numel() > 0, "weight must have elements, got shape ", shape_of(weight));
  HOPKERN_REQUIRE(images.size(2) >= weight.size(2) && images.size(3) >= weight.size(3),
                  "images must hold a patch, got shape ", shape_of(images));
}

void embed(const Context& context, const Embedding& args) {
  run_or_decline(context, [&](const Context& own) { dispatch(own, args.images, args); });
}

}  // namespace

void embed_patches(const Context& context, const EmbeddingArgs& args) {
  const auto& [images, weight, bias, out] = args;
  check_convolution(images, weight);
  check_tensor("out", out, {DType::kBFloat16, DType::kFloat16},
               {images.size(0), weight.size(0), images.size(2) / weight.size(2),
                images.size(3) / weight.size(3)},
               images.device);
  embed(context, {images, weight, out.dtype, bias, by_patch(out), nullptr});
}

void check_tokens(const TokensArgs& args) {
  const auto& [images, weight, frame, dtype] = args;
  check_convolution(images, weight);
  check_tensor("out", frame.tokens, {dtype, DType::kFloat32},
               {images.size(0), kAnySize, weight.size(0)}, images.device);
}

void embed_tokens_in(Workspace& workspace, const Context* context, const TokensArgs& args) {
  embed_in(workspace, context, embedding_of(args));
}

void embed_tokens(const Context& context, const TokensArgs& args) {
  check_tokens(args);
  embed(context, embedding_of(args));
}

}  // namespace hopkern::vision
