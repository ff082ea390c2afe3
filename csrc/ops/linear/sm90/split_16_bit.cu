#include "ops/linear/sm90/split.cuh"

namespace hopkern::gemm {

void launch_split_16_bit(const gpu::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<false>(call, product, plan);
}

}  // namespace hopkern::gemm
