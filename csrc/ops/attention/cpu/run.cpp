// Cuts a call into jobs: whole tiles or, where there are few, splits of their keys (split-KV).
#include "ops/attention/entries.h"

#include <algorithm>
#include <vector>

#include "hopkern/invariance.h"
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
  const bool is_invariant = is_batch_invariant();
  const int64_t tiles = all_tiles(kLeastRows);
  const auto most_splits = [&](const Sequence& sequence) {
    const int own =
        count_tiles(geometry, sequence, {kLeastRows, kStepKeys}) * geometry.kv_heads.value;
    return static_cast<int>(ceil_div(kEnoughSplits, is_invariant ? own : tiles));
  };
  // A tile converts its keys once for all its rows, so it is as tall as leaves each thread enough
  // jobs. That changes no bit, as long as every tile's steps start from the first key.
  int& rows = plan.shape.rows;
  if (!is_invariant && tiles >= kEnoughSplits && geometry.left == kUnbounded) {
    while (rows < kMostRows && all_tiles(2 * rows) >= kJobsPerThread * threads) rows *= 2;
  }
  rows = std::min(rows, most_rows);

  for (int b = 0; b < geometry.batch; ++b) {
    for (int kv_head = 0; kv_head < geometry.kv_heads.value; ++kv_head) {
      // Under a causal mask the last tile is the longest, and the shortest jobs should end a call.
      for (int index = count_tiles(geometry, sequences[b], plan.shape) - 1; index >= 0; --index) {
        const Tile tile = make_tile(geometry, sequences[b], index, plan.shape);
        plan.add({b, kv_head, sequences[b]}, tile,
                 clamp(tile.keys.steps / kLeastSplitSteps, 1, most_splits(sequences[b])));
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
  const AttentionArgs& args = problem.args;
  problem.for_each_unused_row(call, args.out, &Sequence::q_start, &Sequence::queries,
                              [&](int64_t row) {
                                write_zeros(nth_row(args.out, row));
                                if (args.lse) nth_number(*args.lse, row) = -kInfinity;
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
  for_each_row(Call(context), args.merged.lse.numel(), [&](int64_t row) {
    const Part parts[]{{nth_row(args.a.out, row), nth_number(args.a.lse, row)},
                       {nth_row(args.b.out, row), nth_number(args.b.lse, row)}};
    nth_number(args.merged.lse, row) =
        combine(nth_row(args.merged.out, row), 2, [&](int i) { return parts[i]; });
  });
}

// With shares w, and d = dO . (out_a - out_b):
//   d out_a = w_a dO,   d lse_a = w_a (dLSE + w_b d),   and for b, with -d.
template <>
void run(ThisTarget /*target*/, const Context& context, const MergeBackward& args) {
  const MergeGradients& gradients = args.gradients;
  for_each_row(Call(context), args.a.lse.numel(), [&](int64_t row) {
    const float lse_a = nth_number(args.a.lse, row);
    const float lse_b = nth_number(args.b.lse, row);
    const auto share = [](float own, float other) {
      return own == -kInfinity ? 0 : 1 / (1 + std::exp(other - own));
    };
    const float share_a = share(lse_a, lse_b);
    const float share_b = share(lse_b, lse_a);
    // A part with no share may hold anything, and so may the gradients of a row with no key.
    const auto times = [](float factor, float value) { return factor == 0 ? 0 : factor * value; };
    float difference = 0;
    for (int64_t first = 0; first < args.a.out.size(-1); first += kColumns) {
      const int64_t columns = std::min(kColumns, args.a.out.size(-1) - first);
      const auto some = [&](const Tensor& x) { return nth_row(x, row).slice(first, columns); };
      float given[kColumns], a[kColumns], b[kColumns];
      read(given, some(gradients.merged.out));
      read(a, some(args.a.out));
      read(b, some(args.b.out));
      add_scaled(a, b, -1, columns);
      difference += dot(given, a, columns);
      share_a == 0 ? write_zeros(some(gradients.a.out))
                   : write(some(gradients.a.out), given, share_a);
      share_b == 0 ? write_zeros(some(gradients.b.out))
                   : write(some(gradients.b.out), given, share_b);
    }
    const float given = nth_number(gradients.merged.lse, row);
    nth_number(gradients.a.lse, row) = times(share_a, given + times(share_b, difference));
    nth_number(gradients.b.lse, row) = times(share_b, given - times(share_a, difference));
  });
}

}  // namespace hopkern::attn
