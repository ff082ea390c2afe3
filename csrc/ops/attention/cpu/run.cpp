// Cuts a call into jobs: whole tiles or, where there are few, splits of their keys (split-KV).
#include "ops/attention/entries.h"

#include <algorithm>
#include <vector>

#include "core/layout.h"
#include "ops/attention/cpu/tile.h"

namespace hopkern::attn {
namespace {

constexpr int kStepKeys = 96;  // a panel's scores and the step's values fit the first two caches
constexpr int kMostRows = 256;
constexpr int kLeastRows = 64;
constexpr int kJobsPerThread = 6;
constexpr int kEnoughSplits = 32;
constexpr int kLeastSplitSteps = 8;

struct Job {
  Place place;
  Tile tile;
  int split = 0;
  int splits = 1;
  int64_t first_partial = 0;  // a tile's splits follow each other
};

struct Plan {
  TileShape shape{kLeastRows, kStepKeys};
  std::vector<Job> jobs;
  int64_t partial_rows = 0;

  void add(const Place& place, const Tile& tile, int splits) {
    for (int split = 0; split < splits; ++split) {
      const auto step = [&](int64_t at) { return static_cast<int>(at * tile.keys.steps / splits); };
      jobs.push_back({place, tile, split, splits, partial_rows});
      jobs.back().tile.keys = tile.keys.slice(step(split), step(split + 1), shape);
      if (splits > 1) partial_rows += tile.rows;
    }
  }
};

Plan plan_jobs(const Problem& problem, int threads) {
  const Geometry& geometry = problem.geometry;
  std::vector<Sequence> sequences(geometry.batch);
  int most_rows = 0;
  for (int b = 0; b < geometry.batch; ++b) {
    sequences[b] = problem.sequence(b);
    most_rows = std::max(most_rows, sequences[b].queries * geometry.group.value);
  }
  Plan plan;
  if (most_rows == 0) return plan;
  const auto all_tiles = [&](int rows) {
    int64_t tiles = 0;
    for (const Sequence& sequence : sequences)
      tiles += count_tiles(geometry, sequence, {rows, kStepKeys});
    return tiles * geometry.kv_heads.value;
  };
  const auto most_splits = static_cast<int>(ceil_div(kEnoughSplits, all_tiles(kLeastRows)));
  // A tile converts its keys once for all its rows, so it is as tall as leaves each thread enough
  // jobs. That changes no bit, as long as every tile's steps start from the first key.
  int& rows = plan.shape.rows;
  if (most_splits == 1 && geometry.left == kUnbounded) {
    while (rows < kMostRows && all_tiles(2 * rows) >= kJobsPerThread * threads) rows *= 2;
  }
  rows = std::min(rows, most_rows);

  for (int b = 0; b < geometry.batch; ++b) {
    for (int kv_head = 0; kv_head < geometry.kv_heads.value; ++kv_head) {
      // Under a causal mask the last tile is the longest, and the shortest jobs should end a call.
      for (int index = count_tiles(geometry, sequences[b], plan.shape) - 1; index >= 0; --index) {
        const Tile tile = make_tile(geometry, sequences[b], index, plan.shape);
        plan.add({b, kv_head, sequences[b]}, tile,
                 clamp(tile.keys.steps / kLeastSplitSteps, 1, most_splits));
      }
    }
  }
  return plan;
}

// Attention over some of one query's keys.
struct Part {
  Row out;
  float lse;
};

// Writes the result for the keys of all `count` parts, and returns its LSE. `to` may be a part's.
template <class Parts>
float combine(const Row& to, int count, Parts part) {
  float top = -kInfinity;
  for (int i = 0; i < count; ++i) {
    if (!(part(i).lse <= top) && !std::isnan(top)) top = part(i).lse;
  }
  float total = 0;
  for (int i = 0; i < count && top != -kInfinity; ++i) total += std::exp(part(i).lse - top);

  constexpr int64_t kColumns = 128;
  for (int64_t first = 0; first < to.size; first += kColumns) {
    const int64_t columns = std::min(kColumns, to.size - first);
    float combined[kColumns]{};
    float values[kColumns];
    for (int i = 0; i < count; ++i) {
      const auto [out, lse] = part(i);
      if (lse == -kInfinity) continue;  // it saw no key, and may hold anything
      read(values, out.slice(first, columns));
      add_scaled(combined, values, std::exp(lse - top) / total, columns);
    }
    write(to.slice(first, columns), combined);
  }
  return top + std::log(total);
}

// Gives the packed rows of no sequence zeros, and an LSE of -inf.
void clear_unused_rows(const Call& call, const Problem& problem) {
  constexpr int64_t kJobTokens = 64;
  const AttentionArgs& args = problem.args;
  const int64_t tokens = args.q.size(0);
  std::vector<uint8_t> used(tokens);
  for (int b = 0; b < problem.geometry.batch; ++b) {
    const Sequence sequence = problem.sequence(b);
    std::fill_n(used.begin() + sequence.q_start, sequence.queries, 1);
  }
  if (std::ranges::find(used, 0) == used.end()) return;
  call.for_each(ceil_div(tokens, kJobTokens), [&](int64_t job) {
    const int64_t end = std::min((job + 1) * kJobTokens, tokens);
    for (int64_t token = job * kJobTokens; token < end; ++token) {
      if (used[token] != 0) continue;
      for (int64_t head = 0; head < args.q.size(1); ++head) {
        write_zeros(row_at(args.out, {token, head}));
        if (args.lse) row_at(*args.lse, {token}).at<float>(head) = -kInfinity;
      }
    }
  });
}

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const Forward& forward) {
  const auto& [args] = forward;
  if (args.q.numel() == 0) return;
  const Problem problem(args);
  Call call(context);
  if (args.clear_unused_rows && args.q.rank == 3) clear_unused_rows(call, problem);
  const Plan plan = plan_jobs(problem, call.threads());
  const Matrix partials = new_matrix(call, plan.partial_rows, args.out.size(-1));
  auto* partial_lse = call.scratch<float>(plan.partial_rows);
  const auto partial = [&](int64_t row) { return as_row(partials[row], partials.columns); };
  // produce(i, to) writes row i of the job's tile, and returns its LSE.
  const auto write_tile = [&](const Job& job, auto produce) {
    for (int i = 0; i < job.tile.rows; ++i) {
      const int row = job.tile.first_row + i;
      if (i + 4 < job.tile.rows) problem.query_row(args.out, job.place, row + 4).prefetch();
      const float lse = produce(i, problem.query_row(args.out, job.place, row));
      if (args.lse) problem.query_row(*args.lse, job.place, row).at<float>(0) = lse;
    }
  };

  const auto new_worker = [&] { return TileWorker(call, problem, plan.shape); };
  call.for_each(std::ssize(plan.jobs), new_worker, [&](TileWorker& worker, int64_t index) {
    const Job& job = plan.jobs[index];
    worker.attend(job.place, job.tile, /*with_sinks=*/job.split == 0);
    if (job.splits == 1) {
      return write_tile(job, [&](int i, const Row& to) { return worker.finish(i, to); });
    }
    for (int i = 0; i < job.tile.rows; ++i) {
      partial_lse[job.first_partial + i] = worker.finish(i, partial(job.first_partial + i));
    }
  });

  if (plan.partial_rows == 0) return;
  call.for_each(std::ssize(plan.jobs), [&](int64_t index) {
    const Job& job = plan.jobs[index];
    if (job.splits == 1 || job.split > 0) return;
    write_tile(job, [&](int i, const Row& to) {
      return combine(to, job.splits, [&](int split) {
        const int64_t row = job.first_partial + split * job.tile.rows + i;
        return Part{partial(row), partial_lse[row]};
      });
    });
  });
}

template <>
void run(ThisTarget /*target*/, const Context& context, const Merge& args) {
  const auto& [a, b, merged] = args;
  constexpr int64_t kJobRows = 256;
  const auto as_column = [](const Tensor& lse) { return unsqueeze(lse, lse.rank); };
  const Tensor lse_a = as_column(a.lse);
  const Tensor lse_b = as_column(b.lse);
  const Tensor lse = as_column(merged.lse);
  const int64_t rows = lse.numel();
  Call(context).for_each(ceil_div(rows, kJobRows), [&](int64_t job) {
    for (int64_t row = job * kJobRows; row < std::min((job + 1) * kJobRows, rows); ++row) {
      const Part parts[]{{nth_row(a.out, row), nth_row(lse_a, row).at<float>(0)},
                         {nth_row(b.out, row), nth_row(lse_b, row).at<float>(0)}};
      nth_row(lse, row).at<float>(0) =
          combine(nth_row(merged.out, row), 2, [&](int i) { return parts[i]; });
    }
  });
}

}  // namespace hopkern::attn
