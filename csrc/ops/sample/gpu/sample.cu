// One SM would take tens of microseconds to read a row, so a block takes a slice of it, and each
// sum over the row is a launch. Greedy decoding takes two.
//
// Top-k and top-p both look for the highest key from which the weights, 1 or a mass, reach some
// sum. A radix select finds it: a pass adds up a histogram of one more byte of the keys.
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"
#include "ops/sample/entries.h"
#include "ops/sample/rule.h"

namespace hopkern {
namespace {

using namespace gpu;
using namespace sampling;
using Count = unsigned long long;  // as atomicAdd spells it

constexpr int kThreads = 256;  // one for each value of a byte
constexpr int kWarps = kThreads / kWarp;
constexpr int kEach = 8;
constexpr int kSlice = kThreads * kEach;
constexpr int kScoreBytes = 4;  // all that top-k reads, so it keeps ties
constexpr int kKeyBytes = kScoreBytes + kTokenBits / 8;
// Shared memory adds 32 bits at a time, so a mass is added in two halves.
constexpr int kHalfBits = kMassBits / 2;
static_assert(int64_t{kSlice} << kHalfBits < int64_t{1} << 32);

struct Search {
  Key floor;     // the last finished search's result
  Key prefix;    // this one's bytes so far
  Count wanted;  // of the weight of the keys that begin so
};

struct Pass {
  Search search;
  Count histogram[kThreads];
};

struct Params {
  Rule rule;
  Key* peaks;    // [rows, slices]: the highest bids before the noise
  Key* winners;  // the same after it, or `peaks` if there is no draw
  Pass* passes;  // [rows, pass_count]
  int slices;
  int top_k_passes, pass_count;
  int pass;  // that this launch makes
};

struct Shared {
  Key keys[kWarps];
  Count sums[kWarps];
  Search search;
  uint32_t halves[2][kThreads];
};

struct Slice {
  int64_t row;
  int first;  // this thread's token
  float scores[kEach];

  HOPKERN_DEVICE explicit Slice(const Params& p)
      : row(blockIdx.x / p.slices),
        first(static_cast<int>(blockIdx.x % p.slices * kSlice + threadIdx.x)) {
    wait_for_previous_grid();
    release_next_grid();
    p.rule.read(scores, row, first, kThreads);
  }

  template <class Visit>
  HOPKERN_DEVICE void for_each(const Params& p, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i * kThreads < p.rule.classes) visit(scores[i], first + i * kThreads);
    }
  }
};

HOPKERN_DEVICE Key warp_max(Key key) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    key = greater<Key>(key, __shfl_xor_sync(kAllLanes, key, step));
  }
  return key;
}

HOPKERN_DEVICE Key row_max(const Params& p, const Key* keys, int64_t row) {
  Key best = 0;
#pragma unroll 4
  for (int i = lane_index(); i < p.slices; i += kWarp) {
    best = greater(best, keys[row * p.slices + i]);
  }
  return warp_max(best);
}

HOPKERN_DEVICE void store_block_max(Key* keys, Key own) {
  Shared& shared = dynamic_shared<Shared>();
  own = warp_max(own);
  if (lane_index() == 0) shared.keys[threadIdx.x / kWarp] = own;
  __syncthreads();
  own = warp_max(shared.keys[lane_index() % kWarps]);
  if (threadIdx.x == 0) keys[blockIdx.x] = own;
}

// Where the byte that a pass counts begins in a key.
HOPKERN_DEVICE int shift_of(const Params& p, int pass) {
  return 8 * (kKeyBytes - 1 - (pass < p.top_k_passes ? pass : pass - p.top_k_passes));
}

// The search as it stands before `pass`. Every block works that out from the previous histogram.
HOPKERN_DEVICE Search resume(const Params& p, int64_t row, int pass) {
  if (pass == 0) return {};
  Shared& shared = dynamic_shared<Shared>();
  const Pass& previous = p.passes[row * p.pass_count + pass - 1];
  Search search = previous.search;
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const Key byte = kThreads - 1 - threadIdx.x;
  const Count own = previous.histogram[byte];
  Count above = lane_prefix_sum(own) - own, total = 0;
  if (lane_index() == kWarp - 1) shared.sums[warp] = above + own;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kWarps; ++i) {
    if (i < warp) above += shared.sums[i];
    total += shared.sums[i];
  }
  if (pass - 1 == p.top_k_passes) {
    search.wanted = p.rule.nucleus(total);
  } else if (pass == 1) {
    search.wanted = p.rule.top_k;
  }
  if (above < search.wanted && search.wanted <= above + own) {
    const Key prefix = search.prefix | byte << shift_of(p, pass - 1);
    const bool is_found = pass == p.top_k_passes || pass == p.pass_count;
    shared.search =
        is_found ? Search{prefix, 0, 0} : Search{search.floor, prefix, search.wanted - above};
  }
  __syncthreads();
  return shared.search;
}

__global__ void __launch_bounds__(kThreads) sample_peak_kernel(const __grid_constant__ Params p) {
  const Slice slice(p);
  Key best = 0;
  slice.for_each(p, [&](float score, int token) { best = greater(best, bid_of(score, token)); });
  store_block_max(p.peaks, best);
  if (slice.first >= kThreads) return;
  for (int pass = 0; pass < p.pass_count; ++pass) {
    p.passes[slice.row * p.pass_count + pass].histogram[threadIdx.x] = 0;
  }
}

__global__ void __launch_bounds__(kThreads) sample_count_kernel(const __grid_constant__ Params p) {
  const Slice slice(p);
  const float peak = score_of(row_max(p, p.peaks, slice.row));
  if (!is_finite(peak) || !p.rule.is_running(slice.row)) return;
  auto& halves = dynamic_shared<Shared>().halves;
  halves[0][threadIdx.x] = halves[1][threadIdx.x] = 0;
  const Search search = resume(p, slice.row, p.pass);
  __syncthreads();
  const int shift = shift_of(p, p.pass);
  slice.for_each(p, [&](float score, int token) {
    const Key key = key_of(score, token);
    if (key < search.floor || (key ^ search.prefix) >> shift >= kThreads) return;
    const uint64_t weight = p.pass < p.top_k_passes ? 1 : mass_of(score, peak);
    const auto high = static_cast<uint32_t>(weight >> kHalfBits);
    const auto low = static_cast<uint32_t>(weight & ((1 << kHalfBits) - 1));
    if (low != 0) atomicAdd(&halves[0][key >> shift & (kThreads - 1)], low);
    if (high != 0) atomicAdd(&halves[1][key >> shift & (kThreads - 1)], high);
  });
  __syncthreads();
  Pass& pass = p.passes[slice.row * p.pass_count + p.pass];
  const Count sum = halves[0][threadIdx.x] + (Count{halves[1][threadIdx.x]} << kHalfBits);
  if (sum != 0) atomicAdd(&pass.histogram[threadIdx.x], sum);
  if (slice.first == 0) pass.search = search;
}

__global__ void __launch_bounds__(kThreads) sample_draw_kernel(const __grid_constant__ Params p) {
  const Slice slice(p);
  const float peak = score_of(row_max(p, p.peaks, slice.row));
  Key best = 0;
  if (is_finite(peak) && p.rule.is_running(slice.row)) {
    const Key floor = resume(p, slice.row, p.pass_count).floor;
    const Noise noise = p.rule.noise(slice.row);
    slice.for_each(p, [&](float score, int token) {
      best = greater(best, p.rule.draw(score, token, peak, floor, noise));
    });
  }
  store_block_max(p.winners, best);
}

__global__ void __launch_bounds__(kWarp) sample_finish_kernel(const __grid_constant__ Params p) {
  wait_for_previous_grid();
  release_next_grid();
  const Key best = row_max(p, p.winners, blockIdx.x);
  if (threadIdx.x == 0) p.rule.finish(blockIdx.x, best);
}

}  // namespace

void run(gpu::Target /*target*/, const Context& context, const SampleArgs& args) {
  const int64_t rows = args.logits.size(0);
  if (rows == 0) return;
  Call call(context, args.logits.device);
  Params p{.rule = Rule(args)};
  p.slices = ceil_div(p.rule.classes, kSlice);
  p.peaks = p.winners = call.scratch<Key>(rows * p.slices);
  if (args.seed) {
    p.top_k_passes = p.rule.top_k > 0 ? kScoreBytes : 0;
    p.pass_count = p.top_k_passes + (args.top_p < 1 ? kKeyBytes : 0);
    p.passes = call.scratch<Pass>(rows * p.pass_count);
    p.winners = call.scratch<Key>(rows * p.slices);
  }
  const LaunchShape slices{
      .grid = {rows * p.slices}, .threads = kThreads, .dependent_launch = true};
  launch<sample_peak_kernel, sizeof(Shared)>(call, slices, p);
  for (; p.pass < p.pass_count; ++p.pass)
    launch<sample_count_kernel, sizeof(Shared)>(call, slices, p);
  if (args.seed) launch<sample_draw_kernel, sizeof(Shared)>(call, slices, p);
  launch<sample_finish_kernel>(call, {.grid = {rows}, .threads = kWarp, .dependent_launch = true},
                               p);
  call.finish();
}

}  // namespace hopkern
