// drop(x)^T s, and x w^T from the same tiles of x. One sums over rows and the other over columns,
// so a block has only part of each, and a second launch adds the parts up.
#include "ops/adapters/sm90/tiles.cuh"

namespace hopkern::adapters {
namespace {

constexpr int kStages = 3;
constexpr int kPanels = kOuterColumns / kRows;

template <class T, int kRanks>
struct Shared {
  SharedTile<T, kRows, kOuterColumns> x[kStages];
  SharedTile<T, kRanks, kOuterColumns> w;
  SharedTile<T, kRows, kRanks> s[kStages];
};

template <class T, int kRanks>
__global__ void __launch_bounds__(kWarpgroup) outer_kernel(const __grid_constant__ OuterParams p) {
  auto& shared = dynamic_shared<Shared<T, kRanks>>();
  int index = 0, block = static_cast<int>(blockIdx.x);
  while (block >= p.partials[index].end_block) ++index;
  block -= index > 0 ? p.partials[index - 1].end_block : 0;
  const Job& job = p.jobs.each[index];
  const OuterParams::Partials& partials = p.partials[index];
  const int left = job.first_column + block * kOuterColumns, end_rank = job.first_rank + job.ranks;
  const int top = static_cast<int>(blockIdx.y) * p.span, rows = p.jobs.rows;
  const auto x_at = [&](int step) {
    return Region{top + step * kRows, rows, left, job.end_column};
  };
  wait_for_previous_grid();
  release_next_grid();

  const uint64_t seed = seed_of(p.jobs);
  const bool has_w = p.w.data != nullptr;
  if (has_w) start_load(shared.w, p.w, {job.first_rank, end_rank, left, job.end_column});
  Accumulator<kRanks> gradient[kPanels];
#pragma unroll
  for (auto& panel : gradient) panel.fill(0);
  run_pipeline<kStages>(
      ceil_div(lesser(p.span, rows - top), kRows),
      [&](int step) {
        start_load(shared.x[step % kStages], p.x, x_at(step));
        start_load(shared.s[step % kStages], p.s,
                   {top + step * kRows, rows, job.first_rank, end_rank});
      },
      [&](int step) { drop(shared.x[step % kStages], x_at(step), job.mask, seed); },
      [&](int step) {
        auto& x = shared.x[step % kStages];
        begin_products(gradient[0], gradient[1], gradient[2], gradient[3]);
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          // gradient += xᵀ s    [64 columns, 64 rows] x [64 rows, ranks]
          multiply<kRows>(gradient[i], x.transposed(0, i * kRows),
                          shared.s[step % kStages].transposed(), true);
        }
        wgmma_commit();
        finish_products(gradient[0], gradient[1], gradient[2], gradient[3]);
        if (!has_w) return;

        Accumulator<kRanks> t;
        begin_products();
        // t = x wᵀ    [64 rows, 256] x [256, ranks]
        multiply<kOuterColumns>(t, x.operand(), shared.w.operand(), false);
        wgmma_commit();
        finish_products(t);
        const int first = top + step * kRows;
        float* to = partials.t + (int64_t{block} * rows + first) * job.ranks;
        for_pairs(t, job.ranks, [&](int row, int rank, float2 pair) {
          if (first + row < rows) *reinterpret_cast<float2*>(to + row * job.ranks + rank) = pair;
        });
      });

  const int columns = job.end_column - job.first_column;
  float* to = partials.gradient + int64_t{blockIdx.y} * columns * job.ranks;
#pragma unroll
  for (int i = 0; i < kPanels; ++i) {
    for_pairs(gradient[i], job.ranks, [&](int row, int rank, float2 pair) {
      const int column = block * kOuterColumns + i * kRows + row;
      if (column < columns) *reinterpret_cast<float2*>(to + column * job.ranks + rank) = pair;
    });
  }
}

// Four lanes, eight apart, share the parts of four ranks.
constexpr int kSumThreads = 256;
constexpr int kSharers = 4;
constexpr int kQuadsInWarp = kWarp / kSharers;
constexpr int kQuadsInBlock = kSumThreads / kSharers;

struct SumParams {
  int ends[kMostSums];  // of each sum's blocks
  Sum sums[kMostSums];
};

HOPKERN_DEVICE void store_element(const Sum& sum, int64_t place, float value) {
  if (sum.dtype == DType::kFloat32) {
    static_cast<float*>(sum.to)[place] = value;
  } else if (sum.dtype == DType::kFloat16) {
    static_cast<Half*>(sum.to)[place] = static_cast<Half>(value);
  } else {
    static_cast<BFloat16*>(sum.to)[place] = static_cast<BFloat16>(value);
  }
}

__global__ void __launch_bounds__(kSumThreads)
    sum_parts_kernel(const __grid_constant__ SumParams p) {
  int index = 0, block = static_cast<int>(blockIdx.x);
  while (block >= p.ends[index]) ++index;
  block -= index > 0 ? p.ends[index - 1] : 0;
  const Sum& sum = p.sums[index];
  const int quad = block * kQuadsInBlock + static_cast<int>(threadIdx.x / kWarp) * kQuadsInWarp +
                   lane_index() % kQuadsInWarp;
  const int quads = ceil_div(sum.ranks, 4), row = quad / quads, first = quad % quads * 4;
  const int sharer = lane_index() / kQuadsInWarp, parts = row < sum.rows ? sum.parts : 0;
  wait_for_previous_grid();
  release_next_grid();

  float total[4] = {};
  const float* from = sum.partial + int64_t{row} * sum.row_stride + first;
#pragma unroll 8
  for (int part = sharer; part < parts; part += kSharers) {
    const float4 x = *reinterpret_cast<const float4*>(from + part * sum.part_stride);
    total[0] += x.x, total[1] += x.y, total[2] += x.z, total[3] += x.w;
  }
  float own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    total[i] += __shfl_xor_sync(kAllLanes, total[i], kQuadsInWarp);
    total[i] += __shfl_xor_sync(kAllLanes, total[i], 2 * kQuadsInWarp);
    if (i == sharer) own = total[i];
  }
  if (row >= sum.rows || first + sharer >= sum.ranks) return;
  own *= sum.scale * (sum.row_scale == nullptr ? 1 : sum.row_scale[row]);
  store_element(sum, row * sum.to_row_stride + (first + sharer) * sum.to_rank_stride, own);
}

}  // namespace

void launch_outer(const Call& call, DType dtype, int ranks, const OuterParams& params) {
  const LaunchShape shape{.grid = {params.partials[params.jobs.count - 1].end_block,
                                   ceil_div(params.jobs.rows, params.span)},
                          .threads = kWarpgroup,
                          .dependent_launch = true};
  with_width(dtype, ranks, [&]<class T, class Ranks>(T, Ranks) {
    constexpr int kBytes = sizeof(Shared<T, Ranks::value>);
    static_assert(outer_occupancy(Ranks::value) == kMaxSharedBytes / kBytes);
    launch<outer_kernel<T, Ranks::value>, kBytes>(call, shape, params);
  });
}

void launch_sums(const Call& call, std::span<const Sum> sums) {
  while (!sums.empty()) {
    const size_t count = lesser<size_t>(sums.size(), kMostSums);
    SumParams params{};
    int64_t blocks = 0;
    for (size_t i = 0; i < count; ++i) {
      blocks += ceil_div(int64_t{sums[i].rows} * ceil_div(sums[i].ranks, 4), kQuadsInBlock);
      params.ends[i] = static_cast<int>(blocks);
      params.sums[i] = sums[i];
    }
    launch<sum_parts_kernel>(
        call, {.grid = {blocks}, .threads = kSumThreads, .dependent_launch = true}, params);
    sums = sums.subspan(count);
  }
}

}  // namespace hopkern::adapters
