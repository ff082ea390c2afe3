#include "ops/linear/sm90/split.cuh"

namespace hopkern::gemm {

void launch_split_fp16(const gpu::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<gpu::Half>(call, product, plan);
}

}  // namespace hopkern::gemm
