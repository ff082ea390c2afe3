#include "ops/fp8_linear/split.cuh"

namespace hopkern::fp8 {

void launch_split_fp16(const sm90::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<sm90::Half>(call, product, plan);
}

}  // namespace hopkern::fp8
