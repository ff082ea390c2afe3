#include "ops/linear/sm90/split.cuh"

namespace hopkern::gemm {

using namespace split;

void launch_split_fp8(const Call& call, const Product& product, const Plan& plan) {
  launch_for<true>(call, product, plan);
}

// Any kernel whose blocks take a whole SM would give the same answer.
Capacity capacity_of(const Call& call) {
  using C = Config<true, 2, 128>;
  Capacity capacity{call.multiprocessors()};
  for (int i = 1; i < std::ssize(capacity); ++i) {
    const LaunchShape shape{
        .threads = C::kThreads, .shared_bytes = kMaxSharedBytes, .cluster = 1 << i};
    capacity[i] = max_active_clusters<linear_split<C>, kMaxSharedBytes>(call, shape) << i;
  }
  return capacity;
}

}  // namespace hopkern::gemm
