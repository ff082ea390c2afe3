#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/fp8_linear/sm90/split.cuh"

namespace hopkern::fp8 {

void launch_split_fp8(const gpu::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<gpu::Float8>(call, product, plan);
}

}  // namespace hopkern::fp8
