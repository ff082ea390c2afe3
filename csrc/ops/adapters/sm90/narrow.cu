// t = drop(x) a^T. A block takes 64 rows of one job, and streams their whole length.
#include "ops/adapters/sm90/tiles.cuh"

namespace hopkern::adapters {
namespace {

// Three stages of x in flight cover memory's latency, at a multiprocessor's share of its rate.
constexpr int kStages = 4;
constexpr int kDepth = 128;

template <class T, int kRanks>
struct Shared {
  SharedTile<T, kRows, kDepth> x[kStages];
  SharedTile<T, kRanks, kDepth> a[kStages];
};

template <class T, int kRanks>
__global__ void __launch_bounds__(kWarpgroup)
    narrow_kernel(const __grid_constant__ NarrowParams p) {
  auto& shared = dynamic_shared<Shared<T, kRanks>>();
  // Jobs that read the same rows run together.
  const Job& job = p.jobs.each[blockIdx.x % p.jobs.count];
  const int top = static_cast<int>(blockIdx.x / p.jobs.count) * kRows;
  const auto x_at = [&](int step) {
    return Region{top, p.jobs.rows, step * kDepth, job.end_column};
  };
  wait_for_previous_grid();
  release_next_grid();

  const uint64_t seed = seed_of(p.jobs);
  Accumulator<kRanks> t;
  t.fill(0);
  run_pipeline<kStages>(
      ceil_div(job.end_column, kDepth),
      [&](int step) {
        start_load(shared.x[step % kStages], p.x, x_at(step));
        start_load(shared.a[step % kStages], p.a,
                   {job.first_rank, job.first_rank + job.ranks, step * kDepth, job.end_column});
      },
      [&](int step) { drop(shared.x[step % kStages], x_at(step), job.mask, seed); },
      [&](int step) {
        begin_products(t);
        // t += x aᵀ    [64 rows, 128] x [128, ranks]
        multiply<kDepth>(t, shared.x[step % kStages].operand(), shared.a[step % kStages].operand(),
                         true);
        wgmma_commit();
        finish_products(t);
      });

  for_pairs(t, job.ranks, [&](int row, int rank, float2 pair) {
    if (top + row >= p.jobs.rows) return;
    const auto store_in = [&](const Matrix& to) {
      *reinterpret_cast<uint32_t*>(to.data + (top + row) * to.stride + job.first_rank + rank) =
          pack<T>(pair.x * job.mask.scale, pair.y * job.mask.scale);
    };
    store_in(p.t);
    if (p.copy.data != nullptr) store_in(p.copy);
  });
}

}  // namespace

void launch_narrow(const Call& call, DType dtype, int ranks, const NarrowParams& params) {
  const LaunchShape shape{.grid = {int64_t{ceil_div(params.jobs.rows, kRows)} * params.jobs.count},
                          .threads = kWarpgroup,
                          .dependent_launch = true};
  with_width(dtype, ranks, [&]<class T, class Ranks>(T, Ranks) {
    launch<narrow_kernel<T, Ranks::value>, sizeof(Shared<T, Ranks::value>)>(call, shape, params);
  });
}

}  // namespace hopkern::adapters
