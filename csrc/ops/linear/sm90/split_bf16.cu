#include "ops/linear/sm90/split.cuh"

namespace hopkern::gemm {

void launch_split_bf16(const gpu::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<gpu::BFloat16>(call, product, plan);
}

}  // namespace hopkern::gemm
