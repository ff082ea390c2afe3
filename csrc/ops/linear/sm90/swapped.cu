#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/linear/sm90/persistent.cuh"

namespace hopkern::gemm {
namespace {

using namespace persistent;

template <int kGroups, int kWidth = kLeastSwappedWidth>
void launch_for(const Call& call, const Product& product, const Plan& plan) {
  if constexpr (kWidth < most_swapped_width(kGroups)) {
    if (plan.width > kWidth) return launch_for<kGroups, kWidth + 8>(call, product, plan);
  }
  launch_tiles<Config<BFloat16, kGroups, kWidth, true>>(call, product, plan);
}

}  // namespace

void launch_swapped(const Call& call, const Product& product, const Plan& plan) {
  if (plan.groups == 1) return launch_for<1>(call, product, plan);
  if (plan.groups == 2) return launch_for<2>(call, product, plan);
  return launch_for<3>(call, product, plan);
}

}  // namespace hopkern::gemm
