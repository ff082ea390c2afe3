#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/fp8_linear/split.cuh"

namespace hopkern::fp8 {

void launch_split_fp8(const sm90::Call& call, const Product& product, const Plan& plan) {
  split::launch_for<sm90::Float8>(call, product, plan);
}

}  // namespace hopkern::fp8
