#include "blocks/vision/embedding.h"

#include <algorithm>
#include <concepts>

#include "blocks/vision/declining.h"
#include "blocks/vision/workspace.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "gpu/call.h"
#include "hopkern/linear.h"
#include "ops/patches/entries.h"

namespace hopkern::vision {
namespace {

struct Embedding {
  const EmbeddingArgs& args;
};

// From [B, N, H, W] to [B, H, W, N].
Tensor by_patch(Tensor tensor) {
  std::rotate(&tensor.shape[1], &tensor.shape[2], &tensor.shape[4]);
  std::rotate(&tensor.strides[1], &tensor.strides[2], &tensor.strides[4]);
  return tensor;
}

template <std::derived_from<gpu::Target> Machine>
void run(Machine /*machine*/, const Context& context, const Embedding& embedding) {
  const auto& [images, weight, bias, channels_first] = embedding.args;
  const Tensor out = by_patch(channels_first);
  const int64_t depth = round_up(weight.size(1) * weight.size(2) * weight.size(3), 8);
  const auto cut = [&](Workspace& workspace) {
    return PatchesArgs{
        {{{images, workspace.matrix(out.size(0) * out.size(1) * out.size(2), depth, out.dtype)},
          {weight, workspace.matrix(weight.size(0), depth, out.dtype)}}},
        weight.size(2),
        weight.size(3)};
  };
  Workspace sizes(images.device, nullptr);
  cut(sizes);
  gpu::Call call(context, images.device);
  Workspace workspace(images.device, call.scratch<char>(sizes.peak()));
  const PatchesArgs patches = cut(workspace);
  cut_patches(context, patches);
  const Tensor x = Tensor::contiguous(patches.each[0].rows.data, out.dtype, out.device,
                                      {out.size(0), out.size(1), out.size(2), depth});
  linear(context, x, {.weight = patches.each[1].rows, .bias = bias}, out);
}

}  // namespace

void embed_patches(const Context& context, const EmbeddingArgs& args) {
  const auto& [images, weight, bias, out] = args;
  check_rank("images", images, 4);
  check_rank("weight", weight, 4);
  HOPKERN_REQUIRE(weight.numel() > 0, "weight must have elements, got shape ", shape_of(weight));
  HOPKERN_REQUIRE(images.size(2) >= weight.size(2) && images.size(3) >= weight.size(3),
                  "images must hold a patch, got shape ", shape_of(images));
  check_tensor("out", out, {DType::kBFloat16, DType::kFloat16},
               {images.size(0), weight.size(0), images.size(2) / weight.size(2),
                images.size(3) / weight.size(3)},
               images.device);
  run_or_decline(context, [&](const Context& own) { dispatch(own, args.images, Embedding{args}); });
}

}  // namespace hopkern::vision
