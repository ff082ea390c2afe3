// The loss from the product that gives the logits, which never reach memory.
//
// Its epilogue stores exp(logit - shift), and each tile's sum and maximum. bf16 has the range to do
// so with a shift of 0, before the row's maximum is known, unless that is unusually far from 0.
// Then both launches run again with it for the shift. Otherwise the second pair ends at once.
#include "arch/sm90/staged_product.cuh"
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "ops/cross_entropy/entries.h"

namespace hopkern {
namespace {

using namespace sm90;
using namespace staged;
using T = BFloat16;

// fp32 and bf16 are normal from e^-87 to e^88. A row's largest term must leave room below it for
// probabilities of e^-40, and above it for a sum of e^14 terms times weights of e^9.
constexpr float kLeastShifted = -45, kMostShifted = 65;
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int kTile = 2 * kHalf;
constexpr int kLanes = 8;
constexpr int kRuns = kTile / kLanes / kChannels;  // of a row, in a lane
constexpr int kTotalThreads = 256;

struct Part {
  float sum, most;
};

struct Exponentials {
  Rows out;
  Indices labels;
  Part* parts;          // [rows, tiles]
  float* label_logits;  // [rows], like the shifts
  float* shifts;
  int* must_repeat;
  int rows, classes, tiles;
  bool is_repeat;

  HOPKERN_DEVICE bool is_needed() const { return !is_repeat || *must_repeat != 0; }
  HOPKERN_DEVICE float shift(int row) const { return is_repeat ? shifts[row] : 0; }

  // Eight lanes share a row, and store a line at a time. In a whole tile nothing branches, so that
  // a helper's loads and exponentials overlap.
  template <bool kIsWhole>
  HOPKERN_DEVICE void exponentiate(StagedTile<T>& logits, int own, int top, int tile) const {
    const int lane = helper_index() % kLanes, left = tile * kTile;
    const int row = lesser(top + own, rows - 1), end = top + own < rows ? classes - left : 0;
    const float by = shift(row);
    uint4 bits[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      bits[i] = load_bits(logits.at(own, (i * kLanes + lane) * kChannels));
    Part part{0, kLowest};
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int column = (i * kLanes + lane) * kChannels;
      if (!kIsWhole && column >= end) continue;
      Channels x = widen<T>(bits[i]);
      Part run{0, kLowest};
#pragma unroll
      for (float& value : x.at) {
        run.most = fmaxf(run.most, value);
        value = exponential(value - by);
        run.sum += value;
      }
      part = {part.sum + run.sum, fmaxf(part.most, run.most)};
      store(out.at<T>(row, 0, left + column), x);
    }
    part = {lane_sum<kLanes>(part.sum), lane_max<kLanes>(part.most)};
    if (lane == 0 && end > 0) parts[int64_t{row} * tiles + tile] = part;
  }

  template <class Wait>
  HOPKERN_DEVICE void finish(StagedTile<T>& logits, int top, int tile, Wait wait) const {
    const int helper = helper_index();
    if (!is_repeat && top == 0 && tile == 0 && helper == 0) *must_repeat = 0;
    const bool has_row = helper < kOwnRows && top + helper < rows;
    const int64_t label = has_row ? labels[top + helper] - tile * kTile : -1;
    wait();
    const bool is_whole = top + kOwnRows <= rows && (tile + 1) * kTile <= classes;
#pragma unroll 1
    for (int own = helper / kLanes; own < kOwnRows; own += kHelpers / kLanes) {
      is_whole ? exponentiate<true>(logits, own, top, tile)
               : exponentiate<false>(logits, own, top, tile);
    }
    if (label >= 0 && label < kTile) {
      label_logits[top + helper] = static_cast<float>(*logits.at(helper, static_cast<int>(label)));
    }
  }
};

struct TotalParams {
  Exponentials rows;
  int64_t ignored;
  float *losses, *factors;
};

using WarpParts = Part[kTotalThreads / kWarp];

// A block adds up a row's tiles.
__global__ void __launch_bounds__(kTotalThreads)
    total_exponentials_kernel(const __grid_constant__ TotalParams p) {
  const Exponentials& e = p.rows;
  const int row = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
  wait_for_previous_grid();
  release_next_grid();
  if (!e.is_needed()) return;

  const int64_t label = e.labels[row];
  if (label == p.ignored || label < 0 || label >= e.classes) {
    for (int first = thread * kChannels; first < e.classes; first += kTotalThreads * kChannels) {
      store(e.out.at<T>(row, 0, first), Channels{});
    }
    const float loss = label == p.ignored ? 0 : std::numeric_limits<float>::quiet_NaN();
    if (thread == 0) p.losses[row] = p.factors[row] = loss, e.shifts[row] = 0;
    return;
  }
  Part all{0, kLowest};
  const auto add = [&](Part part) { all = {all.sum + part.sum, fmaxf(all.most, part.most)}; };
  for (int i = thread; i < e.tiles; i += kTotalThreads) add(e.parts[int64_t{row} * e.tiles + i]);
  auto& warps = dynamic_shared<WarpParts>();
  all = {lane_sum(all.sum), lane_max(all.most)};
  if (lane_index() == 0) warps[thread / kWarp] = all;
  __syncthreads();
  if (thread > 0) return;
  for (int warp = 1; warp < kTotalThreads / kWarp; ++warp) add(warps[warp]);

  const float by = e.shift(row), logit = e.label_logits[row];
  // Kept apart from the largest logit, whose rounding would swamp a small loss.
  p.losses[row] = logf(all.sum / exponential(all.most - by)) + (all.most - logit);
  p.factors[row] = 1 / all.sum;
  *e.out.at<T>(row, 0, static_cast<int>(label)) = static_cast<T>(exponential(logit - by) - all.sum);
  if (e.is_repeat) return;
  const bool is_in_range = all.most >= kLeastShifted && all.most <= kMostShifted;
  e.shifts[row] = is_in_range ? 0 : all.most;
  if (!is_in_range) *e.must_repeat = 1;
}

}  // namespace

std::string obstacle(sm90::Target /*target*/, const LinearCrossEntropyArgs& args) {
  const int64_t rows = args.x.size(0), classes = args.weight.size(0);
  if (args.x.dtype != DType::kBFloat16)
    return text("the kernel takes bfloat16, not ", args.x.dtype);
  if (classes % kChannels != 0 || args.weight.numel() == 0) {
    return text("the kernel takes multiples of 8 classes, not ", classes);
  }
  return rows < 1 << 20 && classes <= 1 << 20 ? "" : "the kernel takes up to 2^20 rows and classes";
}

void run(sm90::Target /*target*/, const Context& context, const LinearCrossEntropyArgs& args) {
  const auto rows = static_cast<int>(args.x.size(0));
  const auto classes = static_cast<int>(args.weight.size(0));
  if (rows == 0) return;
  Call call(context, args.x.device);
  const Tensor x = call.aligned(args.x), weight = call.aligned(args.weight);
  const int tiles = ceil_div(classes, kTile);
  auto* parts = call.scratch<Part>(int64_t{rows} * (tiles + 1) + 1);
  auto* scalars = reinterpret_cast<float*>(parts + int64_t{rows} * tiles);
  TotalParams p{{.out = rows_of(call.aligned_output(args.gradient)),
                 .labels = Indices(args.labels),
                 .parts = parts,
                 .label_logits = scalars,
                 .shifts = scalars + rows,
                 .must_repeat = reinterpret_cast<int*>(scalars + 2 * rows),
                 .rows = rows,
                 .classes = classes,
                 .tiles = tiles},
                args.ignored,
                static_cast<float*>(call.contiguous_output(args.losses).data),
                static_cast<float*>(call.contiguous_output(args.factors).data)};
  for (const bool is_repeat : {false, true}) {
    p.rows.is_repeat = is_repeat;
    launch_product<T>(call, x, weight, {.tiles = tiles, .step = kTile, .gap = kHalf}, p.rows);
    launch<total_exponentials_kernel, sizeof(WarpParts)>(
        call, {.grid = {rows}, .threads = kTotalThreads, .dependent_launch = true}, p);
  }
  call.finish();
}

}  // namespace hopkern
