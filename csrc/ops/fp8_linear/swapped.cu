#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/fp8_linear/persistent.cuh"

namespace hopkern::fp8 {
namespace {

using namespace persistent;

template <int kGroups, int kWidth = kLeastSwappedWidth>
void launch_for(const Call& call, const Product& product, int width) {
  if constexpr (kWidth < kBlock) {
    if (width > kWidth) return launch_for<kGroups, kWidth + 8>(call, product, width);
  }
  launch_tiles<Config<BFloat16, false, kGroups, kWidth, true>>(call, product);
}

}  // namespace

void launch_swapped(const Call& call, const Product& product, const Plan& plan) {
  if (plan.groups == 3) return launch_for<3>(call, product, plan.width);
  return launch_for<4>(call, product, plan.width);
}

}  // namespace hopkern::fp8
