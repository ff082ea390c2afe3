#include "ops/fp8_linear/sm90/split.cuh"

namespace hopkern::fp8 {

void launch_split_bf16(const gpu::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<gpu::BFloat16>(call, product, plan);
}

}  // namespace hopkern::fp8
