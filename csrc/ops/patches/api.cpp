#include "core/arithmetic.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "ops/patches/entries.h"

namespace hopkern {

void cut_patches(const Context& context, const PatchesArgs& args) {
  using enum DType;
  const auto& [each, height, width] = args;
  HOPKERN_REQUIRE(height > 0 && width > 0, "a patch must have pixels, got ", height, " x ", width);
  const Tensor& first = each[0].images;
  for (const auto& [images, rows] : each) {
    check_rank("images", images, 4);
    check_tensor("images", images, {kBFloat16, kFloat16, kFloat32},
                 {kAnySize, first.size(1), kAnySize, kAnySize}, first.device);
    const int64_t count = images.size(0) * (images.size(2) / height) * (images.size(3) / width);
    check_tensor("rows", rows, {kBFloat16, kFloat16},
                 {count, round_up(images.size(1) * height * width, 8)}, first.device);
    check_writable({{"rows", rows}}, {first, each[1].images});
  }
  dispatch(context, first, args);
}

}  // namespace hopkern
