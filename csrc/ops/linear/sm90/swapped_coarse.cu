#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/linear/sm90/swapped.cuh"

namespace hopkern::gemm {

void launch_swapped_coarse(const gpu::Call& call, const Product& product, const Plan& plan) {
  using persistent::launch_swapped;
  if (persistent::takes_three_warpgroups(call, product, plan))
    return launch_swapped<true, 3, 1, true>(call, product, plan);
  if (plan.passes() == 2) return launch_swapped<true, 2, 2, true>(call, product, plan);
  launch_swapped<true, 2, 1, true>(call, product, plan);
}

}  // namespace hopkern::gemm
