#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/linear/sm90/swapped.cuh"

namespace hopkern::gemm {

void launch_swapped_fp8(const gpu::Call& call, const Product& product, const Plan& plan) {
  if (plan.groups == 1) return persistent::launch_swapped<true, 1, 1>(call, product, plan);
  if (plan.groups == 2) return persistent::launch_swapped<true, 2, 1>(call, product, plan);
  persistent::launch_swapped<true, 3, 1>(call, product, plan);
}

}  // namespace hopkern::gemm
