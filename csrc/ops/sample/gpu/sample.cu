// One SM would take tens of microseconds to read a row, so a block takes a slice of it, and each
// sum over the row is a launch. Greedy decoding takes two.
//
// Top-k and top-p both look for the first level up to which the weights, 1 or a mass, reach some
// sum. A radix select finds it: a pass adds up a histogram of one more byte of the levels.
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"
#include "ops/sample/entries.h"
#include "ops/sample/rule.h"

namespace hopkern {
namespace {

using namespace gpu;
using namespace sampling;

constexpr int kThreads = 256;  // one for each value of a byte
constexpr int kWarps = kThreads / kWarp;
constexpr int kEach = 16;
constexpr int kSlice = kThreads * kEach;
constexpr int kLevelBytes = kLevelBits / 8;
// Shared memory adds 32 bits at a time, so a mass is added in two halves.
constexpr int kHalfBits = kMassBits / 2;
static_assert(int64_t{kSlice} << kHalfBits < int64_t{1} << 32);

struct Search {
  Cut cut;      // the last finished search's result
  int prefix;   // this one's bytes so far
  Mass wanted;  // of the weight of the levels that begin so
};

struct Pass {
  Search search;
  Mass histogram[kThreads];
};

struct Params {
  Rule rule;
  Bid* peaks;    // [rows, slices]
  Pass* passes;  // [rows, pass_count]
  Cut* cuts;     // [rows]
  Masses* sums;  // [rows, slices]
  int slices;
  int top_k_passes, pass_count;
  int pass;  // that this launch makes
};

// Where the draw has fallen so far.
struct Found {
  int slice;
  Masses before;
};

struct Shared {
  Bid bids[kWarps];
  Masses sums[kWarps];
  Search search;
  Found found;
  uint32_t halves[2][kThreads];
};

struct Slice {
  int64_t row;
  int first;  // this thread's token
  float scores[kEach];

  HOPKERN_DEVICE explicit Slice(const Params& p)
      : row(blockIdx.x), first(static_cast<int>(blockIdx.y * kSlice + threadIdx.x)) {
    wait_for_previous_grid();
    release_next_grid();
    p.rule.read(scores, row, first, kThreads);
  }

  [[nodiscard]] HOPKERN_DEVICE int64_t index(const Params& p) const {
    return row * p.slices + blockIdx.y;
  }
};

HOPKERN_DEVICE Bid warp_max(Bid bid) {
  const auto high = static_cast<unsigned>(bid >> 32), highest = __reduce_max_sync(kAllLanes, high);
  return Bid{highest} << 32 |
         __reduce_max_sync(kAllLanes, high == highest ? static_cast<unsigned>(bid) : 0);
}

HOPKERN_DEVICE Bid row_max(const Params& p, int64_t row) {
  Bid best = 0;
#pragma unroll 2
  for (int i = lane_index(); i < p.slices; i += kWarp)
    best = greater(best, p.peaks[row * p.slices + i]);
  return warp_max(best);
}

struct Scan {
  Masses before, total;
};

// Over the block's threads.
template <bool kWithTies = true>
HOPKERN_DEVICE Scan scan(const Masses& own) {
  auto& sums = dynamic_shared<Shared>().sums;
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const Masses through{lane_prefix_sum(own.all), kWithTies ? lane_prefix_sum(own.tied) : 0};
  __syncthreads();
  if (lane_index() == kWarp - 1) sums[warp] = through;
  __syncthreads();
  Scan result{{through.all - own.all, through.tied - own.tied}, {}};
#pragma unroll
  for (int i = 0; i < kWarps; ++i) {
    if (i < warp) result.before = result.before + sums[i];
    result.total = result.total + sums[i];
  }
  return result;
}

// Where the byte that a pass counts begins in a level.
HOPKERN_DEVICE int shift_of(int pass) { return 8 * (kLevelBytes - 1 - pass % kLevelBytes); }

// NaN for a row that has ended.
HOPKERN_DEVICE float peak_to_draw_from(const Params& p, int64_t row) {
  const bool is_running = p.rule.is_running(row);
  const float peak = score_of(row_max(p, row));
  return is_running ? peak : NAN;
}

// What the pass before `pass` left, with this thread's entry of its histogram.
struct Progress {
  Search search;
  Mass own;
};

HOPKERN_DEVICE Progress read_progress(const Params& p, int64_t row, int pass) {
  if (pass == 0) return {{{kLastLevel, 0}, 0, 0}, 0};
  const Pass& previous = p.passes[row * p.pass_count + pass - 1];
  return {previous.search, previous.histogram[threadIdx.x]};
}

// The search as it stands before `pass`, which every block works out.
HOPKERN_DEVICE Search resume(const Params& p, const Progress& previous, int pass) {
  if (pass == 0) return previous.search;
  Shared& shared = dynamic_shared<Shared>();
  Search search = previous.search;
  const Mass own = previous.own;
  const Scan sums = scan</*kWithTies=*/false>({own, 0});
  const Mass before = sums.before.all, total = sums.total.all;
  const bool is_top_k = pass <= p.top_k_passes;
  if (pass % kLevelBytes == 1) {
    search.wanted = is_top_k ? lesser<Mass>(p.rule.top_k, total) : p.rule.nucleus(total);
  }
  if (before < search.wanted && search.wanted <= before + own) {
    const int prefix = search.prefix | static_cast<int>(threadIdx.x) << shift_of(pass - 1);
    const Mass wanted = search.wanted - before;
    if (pass % kLevelBytes != 0) {
      shared.search = {search.cut, prefix, wanted};
    } else {
      const Cut cut = is_top_k ? Cut{prefix, 0} : Cut::within(prefix, own, wanted);
      shared.search = {cut, 0, 0};
    }
  }
  __syncthreads();
  return shared.search;
}

__global__ void __launch_bounds__(kThreads) sample_peak_kernel(const __grid_constant__ Params p) {
  const Slice slice(p);
  float highest = slice.scores[0];
  int place = 0;
#pragma unroll
  for (int i = 1; i < kEach; ++i) {
    if (!(slice.scores[i] <= highest) && !isnan(highest)) highest = slice.scores[i], place = i;
  }
  auto& bids = dynamic_shared<Shared>().bids;
  const Bid own = warp_max(bid_of(highest, slice.first + place * kThreads));
  if (lane_index() == 0) bids[threadIdx.x / kWarp] = own;
  __syncthreads();
  const Bid best = warp_max(bids[lane_index() % kWarps]);
  if (threadIdx.x == 0) p.peaks[slice.index(p)] = best;
  if (blockIdx.y > 0) return;
#pragma unroll 1
  for (int pass = 0; pass < p.pass_count; ++pass) {
    p.passes[slice.row * p.pass_count + pass].histogram[threadIdx.x] = 0;
  }
}

__global__ void __launch_bounds__(kThreads) sample_count_kernel(const __grid_constant__ Params p) {
  const Slice slice(p);
  const Progress previous = read_progress(p, slice.row, p.pass);
  const float peak = peak_to_draw_from(p, slice.row);
  if (!is_finite(peak)) return;
  auto& halves = dynamic_shared<Shared>().halves;
  halves[0][threadIdx.x] = halves[1][threadIdx.x] = 0;
  const Search search = resume(p, previous, p.pass);
  __syncthreads();
  const int shift = shift_of(p.pass);
#pragma unroll
  for (const float score : slice.scores) {
    const int level = p.rule.level_of(score, peak), byte = (level ^ search.prefix) >> shift;
    if (level > search.cut.level || byte >= kThreads) continue;
    const Mass weight = p.pass < p.top_k_passes ? 1 : mass_of(level);
    const auto high = static_cast<uint32_t>(weight >> kHalfBits);
    atomicAdd(&halves[0][byte], static_cast<uint32_t>(weight & ((1 << kHalfBits) - 1)));
    if (high != 0) atomicAdd(&halves[1][byte], high);
  }
  __syncthreads();
  Pass& pass = p.passes[slice.row * p.pass_count + p.pass];
  const Mass sum = halves[0][threadIdx.x] + (Mass{halves[1][threadIdx.x]} << kHalfBits);
  if (sum != 0) atomicAdd(&pass.histogram[threadIdx.x], sum);
  if (slice.first == 0) pass.search = search;
}

HOPKERN_DEVICE Masses add_masses(const Rule& rule, const Cut& cut, const float (&scores)[kEach],
                                 float peak) {
  Masses sum{};
#pragma unroll
  for (const float score : scores) sum = sum + cut.masses(rule.level_of(score, peak));
  return sum;
}

__global__ void __launch_bounds__(kThreads) sample_sum_kernel(const __grid_constant__ Params p) {
  const Slice slice(p);
  const Progress previous = read_progress(p, slice.row, p.pass_count);
  const float peak = peak_to_draw_from(p, slice.row);
  if (!is_finite(peak)) return;
  const Cut cut = p.rule.after_min_p(resume(p, previous, p.pass_count).cut);
  const Masses total = scan(add_masses(p.rule, cut, slice.scores, peak)).total;
  if (threadIdx.x == 0) p.sums[slice.index(p)] = total;
  if (slice.first == 0) p.cuts[slice.row] = cut;
}

// A block finds the slice in which its row's draw falls, and then the token.
__global__ void __launch_bounds__(kThreads) sample_draw_kernel(const __grid_constant__ Params p) {
  wait_for_previous_grid();
  release_next_grid();
  const Rule& rule = p.rule;
  const int64_t row = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const float peak = peak_to_draw_from(p, row);
  if (__syncthreads_or(!is_finite(peak))) {
    if (thread == 0) rule.finish(row, -1);
    return;
  }
  const Cut cut = p.cuts[row];
  const Masses* const sums = p.sums + row * p.slices;
  const int each = ceil_div(p.slices, kThreads), end = lesser((thread + 1) * each, p.slices);
  Masses own{};
#pragma unroll 1
  for (int slice = thread * each; slice < end; ++slice) own = own + sums[slice];
  const Scan slices = scan(own);
  Masses before = slices.before;
  const Mass place = rule.draw(row, cut.kept(slices.total));
  const auto holds = [&](const Masses& first, const Masses& more) {
    return cut.kept(first) <= place && place < cut.kept(first + more);
  };
  Found& found = dynamic_shared<Shared>().found;
#pragma unroll 1
  for (int slice = thread * each; slice < end; before = before + sums[slice++]) {
    if (holds(before, sums[slice])) found = {slice, before};
  }
  __syncthreads();

  const int first = found.slice * kSlice + thread * kEach;
  float scores[kEach];
  rule.read(scores, row, first, 1);
  own = add_masses(rule, cut, scores, peak);
  before = found.before + scan(own).before;
  if (!holds(before, own)) return;
  int token = first;
#pragma unroll
  for (const float score : scores) {
    before = before + cut.masses(rule.level_of(score, peak));
    token += cut.kept(before) <= place;
  }
  rule.finish(row, token);
}

__global__ void __launch_bounds__(kWarp) sample_greedy_kernel(const __grid_constant__ Params p) {
  wait_for_previous_grid();
  release_next_grid();
  const Bid best = row_max(p, blockIdx.x);
  if (threadIdx.x == 0) p.rule.finish(blockIdx.x, token_of(best));
}

}  // namespace

void run(gpu::Target /*target*/, const Context& context, const SampleArgs& args) {
  const int64_t rows = args.logits.size(0);
  if (rows == 0) return;
  Call call(context, args.logits.device);
  Params p{.rule = Rule(args)};
  p.slices = ceil_div(p.rule.classes, kSlice);
  p.peaks = call.scratch<Bid>(rows * p.slices);
  if (args.seed) {
    p.top_k_passes = p.rule.top_k > 0 ? kLevelBytes : 0;
    p.pass_count = p.top_k_passes + (args.top_p < 1 ? kLevelBytes : 0);
    p.passes = call.scratch<Pass>(rows * p.pass_count);
    p.cuts = call.scratch<Cut>(rows);
    p.sums = call.scratch<Masses>(rows * p.slices);
  }
  const LaunchShape slices{.grid = {rows, p.slices}, .threads = kThreads, .dependent_launch = true};
  launch<sample_peak_kernel, sizeof(Shared)>(call, slices, p);
  if (args.seed) {
    for (; p.pass < p.pass_count; ++p.pass) {
      launch<sample_count_kernel, sizeof(Shared)>(call, slices, p);
    }
    launch<sample_sum_kernel, sizeof(Shared)>(call, slices, p);
    launch<sample_draw_kernel, sizeof(Shared)>(
        call, {.grid = {rows}, .threads = kThreads, .dependent_launch = true}, p);
  } else {
    launch<sample_greedy_kernel>(call, {.grid = {rows}, .threads = kWarp, .dependent_launch = true},
                                 p);
  }
  call.finish();
}

}  // namespace hopkern
