#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/linear/sm90/swapped.cuh"

namespace hopkern::gemm {

void launch_swapped_16_bit(const gpu::Call& call, const Product& product, const Plan& plan) {
  if (persistent::takes_three_warpgroups(call, product, plan))
    return persistent::launch_swapped<false, 3, 1>(call, product, plan);
  if (plan.passes() == 2) return persistent::launch_swapped<false, 2, 2>(call, product, plan);
  persistent::launch_swapped<false, 2, 1>(call, product, plan);
}

}  // namespace hopkern::gemm
