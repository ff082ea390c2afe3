#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/linear/sm90/persistent.cuh"

namespace hopkern::gemm {
namespace {

using namespace persistent;

template <int kGroups, int kWidth>
void launch_for(const Call& call, const Product& product, const Plan& plan) {
  if (product.out.dtype == DType::kFloat16) {
    launch_tiles<Config<Half, kGroups, kWidth, false>>(call, product, plan);
  } else {
    launch_tiles<Config<BFloat16, kGroups, kWidth, false>>(call, product, plan);
  }
}

}  // namespace

void launch_persistent(const Call& call, const Product& product, const Plan& plan) {
  if (plan.groups == 2) return launch_for<2, 128>(call, product, plan);
  if (plan.groups == 3) return launch_for<3, 128>(call, product, plan);
  if (plan.width == 80) return launch_for<4, 80>(call, product, plan);
  if (plan.width == 96) return launch_for<4, 96>(call, product, plan);
  return launch_for<4, 112>(call, product, plan);
}

}  // namespace hopkern::gemm
