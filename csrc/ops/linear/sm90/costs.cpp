// A launch is a start, the steps of its busiest SM, and the epilogues that nothing hides. A step is
// one block of K, and takes as long as the slowest of the units that it passes through.
#include "ops/linear/sm90/costs.h"

#include <algorithm>
#include <cmath>

namespace hopkern::gemm {
namespace {

// The fit does not time coarse products, which hide less of an epilogue than 16-bit ones. This much
// more for each tile ranked their plans best inside a vision block.
constexpr double kCoarseTile = 500;

// The fit times a kernel after itself. After another, its code is cold, and a block that has to
// wait for its SM fetches that code behind the other blocks' operands. These ranked plans best
// inside vision blocks of several widths.
constexpr double kChainedFullGpu = 1500;  // times the share of the SMs in use
constexpr double kChainedRequest = 0.2;   // the same, for each row of a tile that L2 is asked for
constexpr double kChainedPingPong = 400;
constexpr double kChainedSplit = 700;    // twice in FP8, where the others do not promote
constexpr double kChainedCluster = 500;  // of more than two tiles
// Where x or the result has fewer elements than this, those terms ranked plans worse than none.
constexpr double kLeastChained = 130'000;
constexpr double kLeastChainedFp8 = 40'000;

// The longest of times that run side by side, and a little more if others come near it.
template <class... Times>
double slowest(Times... times) {
  return std::sqrt(std::sqrt((... + (times * times * times * times))));
}

class Model {
 public:
  Model(const Problem& problem, const Plan& plan, const Capacity& capacity, const Costs& costs)
      : problem_(problem),
        plan_(plan),
        costs_(costs),
        blocks_(static_cast<double>(count_blocks(problem, plan))),
        tiles_(std::ceil(blocks_ / sms_for(capacity, plan.cluster))),
        busy_(blocks_ / tiles_ / capacity[0]),
        load_(blocks_ / capacity[0]),
        resident_(is_split() && !plan.exclusive ? resident_blocks(plan.groups, plan.width) : 1),
        waves_(std::ceil(tiles_ / resident_)),
        steps_(ceil_div(problem.blocks(), plan.cluster.split)),
        rows_(plan.fused ? 0 : std::min(plan.tile_rows, problem.rows)) {}

  [[nodiscard]] double time() const {
    const double units = (tiles_ + doubled()) * slowest(products(), into_sm(), from_l2());
    const double step = slowest(units, waves_ * loop(), waves_ * refill(), waves_ * issue());
    return start() + making_x() + slowest(steps_ * step, dram()) + ends() + chained();
  }

 private:
  [[nodiscard]] bool is_split() const { return plan_.kernel == Kernel::kSplit; }
  [[nodiscard]] bool promotes() const { return problem_.fp8 && !plan_.coarse; }

  [[nodiscard]] bool multicasts() const { return !plan_.fused && plan_.cluster.tiles() > 1; }

  // The share of half-SM blocks that start only as the previous launch's end.
  [[nodiscard]] double staggered() const {
    return resident_ > 1 ? std::clamp(2 - 2 / load_, 0.0, 1.0) : 0;
  }

  // Where the previous launch has left some SMs idle, those may take two blocks of half an SM.
  [[nodiscard]] double doubled() const {
    return resident_ > 1 && load_ > 0.5 && load_ <= 1 ? costs_.doubling : 0;
  }

  // ---- One step of one tile

  // The rows that this block asks L2 for.
  [[nodiscard]] double own_requests() const {
    return rows_ / plan_.cluster.channels + 1.0 * plan_.tile_channels / plan_.cluster.rows;
  }

  [[nodiscard]] double products() const {
    const double column = !promotes()          ? costs_.column_16_bit
                          : problem_.swappable ? costs_.column_fp8
                                               : costs_.column_scaled;
    const double bare =
        plan_.groups *
        (costs_.group + (column + (is_split() ? costs_.split_column : 0)) * plan_.width);
    // A long launch meets the power limit, where each request's energy slows the products too.
    const double work = 1.0 * problem_.rows * problem_.channels * problem_.blocks();
    const double heat = work / (work + costs_.heating * 1e9);
    return bare * (1 + costs_.throttling * busy_) + heat * costs_.request_energy * own_requests();
  }

  [[nodiscard]] double into_sm() const { return costs_.into_sm * (rows_ + plan_.tile_channels); }

  // Neighbouring SMs share a path from L2, and the busy ones are not spread evenly.
  [[nodiscard]] double from_l2() const {
    const int64_t bytes = problem_.row_bytes();
    const double request = bytes % 128 == 0  ? costs_.whole_line
                           : bytes % 32 == 0 ? costs_.whole_sectors
                                             : costs_.cut_sectors;
    // `readers` clusters need these rows, and `sharers` blocks of each get them by one multicast.
    const auto requests = [&](double rows, int readers, int sharers, double merged) {
      const double first = bytes % 128 == 0 && sharers == 1 ? 1.0 / readers : 1.0;
      return rows / sharers * (first + (1 - first) * merged);
    };
    const Cluster& cluster = plan_.cluster;
    // Tiles go down the rows first, so neighbours have the same weight, and x only if that is one
    // tile.
    const double x_merged = row_clusters(problem_, plan_) == 1 ? costs_.merged : costs_.merged_afar;
    return (busy_ + (1 - busy_) * costs_.crowding) * request *
           (requests(rows_, channel_clusters(problem_, plan_), cluster.channels, x_merged) +
            requests(plan_.tile_channels, row_clusters(problem_, plan_), cluster.rows,
                     costs_.merged));
  }

  // One warpgroup's pace, however idle the rest of the SM is.
  [[nodiscard]] double loop() const {
    const int columns = plan_.width * (is_split() ? 1 : plan_.passes());
    if (!promotes()) return costs_.loop + costs_.loop_column * columns;
    const bool overlaps = promotes_under_products(problem_, plan_);
    return costs_.fp8_loop + (overlaps ? costs_.hidden_promotion : costs_.promotion) * columns;
  }

  [[nodiscard]] double refill() const {
    const int stages =
        is_split() ? SplitLayout(problem_, plan_).stages : SharedLayout(plan_).stages;
    return (costs_.round_trip + (multicasts() ? costs_.shared_trip : 0)) / (stages - 1);
  }

  // A split block's one thread asks for both operands.
  [[nodiscard]] double issue() const {
    return !is_split() ? 0 : multicasts() || problem_.gated ? costs_.choosy_issue : costs_.issue;
  }

  // ---- The whole launch

  [[nodiscard]] double dram() const {
    const double bytes =
        (1.0 * problem_.rows + problem_.channels) * static_cast<double>(problem_.row_bytes());
    // With more blocks than SMs, the next launch's start one by one as these end, and their loads
    // keep DRAM busy in between.
    const double slack = (1 - busy_) * costs_.idle_dram + (1 - staggered()) * costs_.dram_gap +
                         (plan_.prepared ? costs_.unsettled : 0);
    return bytes / costs_.dram * (1 + slack);
  }

  [[nodiscard]] double start() const {
    const double late = (is_split() ? costs_.late_start : costs_.persistent_start) +
                        (plan_.cluster.size() > 1 ? costs_.late_cluster : 0);
    return costs_.launch + (plan_.overlaps ? 0 : costs_.no_overlap) + costs_.full_launch * busy_ +
           (tiles_ < resident_ ? 0 : late) +
           (multicasts() && !is_split() ? costs_.shared_start : 0) +
           staggered() * costs_.staggered_start +
           (is_split() ? (waves_ - 1) * costs_.next_wave : 0);
  }

  [[nodiscard]] double chained() const {
    const double elements = 1.0 * problem_.rows * std::min(problem_.channels, problem_.depth);
    if (!problem_.chained || elements < (problem_.fp8 ? kLeastChainedFp8 : kLeastChained)) return 0;
    return std::min(load_, 1.0) * (kChainedFullGpu + kChainedRequest * steps_ * own_requests()) +
           (plan_.ping_pong ? kChainedPingPong : 0) +
           (is_split() ? kChainedSplit * (problem_.coarse ? 2 : 1) : 0) +
           (plan_.cluster.tiles() > 2 ? kChainedCluster : 0);
  }

  [[nodiscard]] double making_x() const {
    if (!plan_.fused) return plan_.prepared ? preparing_time(problem_, costs_) : 0;
    const double own = 1.0 / plan_.cluster.channels;
    const double row = own * costs_.quantize + (1 - own) * costs_.receive;
    return tiles_ * steps_ * plan_.tile_rows * row + costs_.fused;
  }

  [[nodiscard]] double ends() const {
    const int split = plan_.cluster.split;
    const double own = 1.0 * plan_.width / split;  // columns
    // A warp with no rows of the output does not store.
    const double groups = is_split() ? ceil_div(plan_.tile_rows, 16) / 4.0 : plan_.groups;
    const bool shares_slots = plan_.passes() > 1 && !plan_.ping_pong;
    const double store = is_split()     ? costs_.direct_store
                         : shares_slots ? costs_.shared_slot
                                        : costs_.staged_store;
    const double epilogue =
        groups * own * (store + (problem_.activated ? costs_.activation : 0)) +
        (is_split() ? own : plan_.width * plan_.passes()) * costs_.thread_column;
    const double exchange = (split - 1) * own * groups * costs_.partial_sum;
    // In ping-pong, all but the last run under the other warpgroup's products.
    return (plan_.ping_pong ? 1 + (tiles_ - 1) * costs_.unhidden : tiles_) * (epilogue + exchange) +
           (plan_.coarse ? (tiles_ - 1) * kCoarseTile * (plan_.ping_pong ? 1 : 4) : 0) +
           (is_split() ? 0 : tiles_ * costs_.next_tile) + std::log2(split) * costs_.meeting;
  }

  const Problem& problem_;
  const Plan& plan_;
  const Costs& costs_;
  double blocks_;
  double tiles_;     // that the busiest SM takes
  double busy_;      // the share of the SMs' time in which they have a tile
  double load_;      // blocks for each SM
  double resident_;  // tiles that an SM runs at once
  double waves_;
  double steps_;
  double rows_;  // of x in a stage
};

}  // namespace

double estimate(const Problem& problem, const Plan& plan, const Capacity& capacity,
                const Costs& costs) {
  return Model(problem, plan, capacity, costs).time();
}

}  // namespace hopkern::gemm
