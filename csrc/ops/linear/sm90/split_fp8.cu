#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/linear/sm90/split.cuh"

namespace hopkern::gemm {

void launch_split_fp8(const gpu::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<gpu::Float8>(call, product, plan);
}

}  // namespace hopkern::gemm
