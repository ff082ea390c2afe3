// Cuts the backward pass into jobs. One job takes a whole sequence and KV head, with five products
// a step. Where that would leave threads idle, its tiles' dQ and its keys' dK and dV become jobs of
// their own, which takes seven.
#include "ops/attention/entries.h"

#include <algorithm>
#include <vector>

#include "core/layout.h"
#include "ops/attention/cpu/backward_tile.h"

namespace hopkern::attn {
namespace {

// Enough to hide the loading of each tile of queries.
constexpr int kJobKeys = 3 * kBackwardTile.keys;

double cost(const BackwardJob& job) {
  return static_cast<double>(job.rows.size()) * job.keys.size();
}

std::vector<BackwardJob> plan_jobs(const Problem& problem, int threads) {
  const Geometry& geometry = problem.geometry;
  std::vector<BackwardJob> wholes;
  double total = 0;
  for (int b = 0; b < geometry.batch; ++b) {
    const Sequence sequence = problem.sequence(b);
    const Span rows{0, sequence.queries * geometry.group.value};
    for (int kv_head = 0; kv_head < geometry.kv_heads.value; ++kv_head) {
      wholes.push_back({{b, kv_head, sequence}, rows, {0, sequence.new_keys}, true, true});
      total += cost(wholes.back());
    }
  }
  std::vector<BackwardJob> jobs;
  for (const BackwardJob& whole : wholes) {
    if (cost(whole) * threads <= total) {
      jobs.push_back(whole);
      continue;
    }
    for (int key = 0; key < whole.keys.end; key += kJobKeys) {
      const Span keys{key, std::min(key + kJobKeys, whole.keys.end)};
      jobs.push_back({whole.place, whole.rows, keys, false, true});
    }
    for (int row = 0; row < whole.rows.end; row += kBackwardTile.rows) {
      const Span rows{row, std::min(row + kBackwardTile.rows, whole.rows.end)};
      jobs.push_back({whole.place, rows, whole.keys, true, false});
    }
  }
  std::ranges::sort(jobs, std::greater{}, cost);  // the shortest should end a call
  return jobs;
}

// delta = dO . O - dLSE, for every row.
Tensor find_deltas(Call& call, const Backward& backward, const Tensor& lse) {
  const Tensor& out = backward.args.out;
  const AttentionGradients& gradients = backward.gradients;
  auto* deltas = call.scratch<float>(lse.numel());
  for_each_row(call, lse.numel(), [&](int64_t row) {
    float delta = 0;
    for (int64_t first = 0; first < out.size(-1); first += kColumns) {
      const int64_t columns = std::min(kColumns, out.size(-1) - first);
      float given[kColumns], values[kColumns];
      read(given, nth_row(gradients.out, row).slice(first, columns));
      read(values, nth_row(out, row).slice(first, columns));
      delta += dot(given, values, columns);
    }
    deltas[row] = gradients.lse ? delta - nth_number(*gradients.lse, row) : delta;
  });
  return packed_like(lse, deltas, lse.size(-1));
}

void find_residuals(Call& call, const BackwardCall& backward,
                    const std::vector<BackwardJob>& jobs) {
  call.for_each(
      std::ssize(jobs), [&] { return BackwardWorker(call, backward, /*most_keys=*/0); },
      [&](BackwardWorker& worker, int64_t index) {
        const BackwardJob& job = jobs[index];
        for (int row = job.rows.begin; job.finds_queries && row < job.rows.end;
             row += kBackwardTile.rows) {
          worker.find_residuals(job.place, {row, std::min(row + kBackwardTile.rows, job.rows.end)});
        }
      });
}

// A sink is a key whose value is zero, so its dS is -P delta.
void differentiate_sinks(const Call& call, const BackwardCall& backward, const Tensor& sinks,
                         const Tensor& to) {
  const Problem& problem = backward.problem;
  const int group = problem.geometry.group.value;
  call.for_each(sinks.size(0), [&](int64_t head) {
    const float sink = read_one(row_at(sinks), head);
    double total = 0;
    for (int b = 0; b < problem.geometry.batch && sink != -kInfinity; ++b) {
      const Place place{b, static_cast<int>(head / group), problem.sequence(b)};
      for (int token = 0; token < place.sequence.queries; ++token) {
        const auto number = [&](const Tensor& tensor) {
          const int row = token * group + static_cast<int>(head % group);
          return problem.query_row(tensor, place, row).at<float>(0);
        };
        total -= std::exp(sink - number(backward.lse) - number(backward.residuals)) *
                 number(backward.deltas);
      }
    }
    row_at(to).at<float>(head) = static_cast<float>(total);
  });
}

void clear_all(const Call& call, const Tensor& tensor) {
  for_each_row(call, count_rows(tensor), [&](int64_t row) { write_zeros(nth_row(tensor, row)); });
}

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const Backward& backward) {
  const AttentionArgs& args = backward.args;
  const AttentionGradients& gradients = backward.gradients;
  Call call(context);
  if (args.q.numel() == 0 || !args.lse) {
    clear_all(call, gradients.k);
    clear_all(call, gradients.v);
    if (gradients.sinks) clear_all(call, *gradients.sinks);
    return;
  }
  const Problem problem(args);
  const std::vector<BackwardJob> jobs = plan_jobs(problem, call.threads());
  const auto clear_unused = [&](const Tensor& tensor, int Sequence::* start,
                                int Sequence::* count) {
    problem.for_each_unused_row(call, tensor, start, count,
                                [&](int64_t row) { write_zeros(nth_row(tensor, row)); });
  };
  clear_unused(gradients.q, &Sequence::q_start, &Sequence::queries);
  clear_unused(gradients.k, &Sequence::k_start, &Sequence::new_keys);
  clear_unused(gradients.v, &Sequence::k_start, &Sequence::new_keys);

  const Tensor deltas = find_deltas(call, backward, *args.lse);
  const Tensor residuals =
      packed_like(deltas, call.scratch<float>(deltas.numel()), deltas.size(-1));
  clear_all(call, residuals);
  const BackwardCall shared{problem, gradients, *args.lse, deltas, residuals};
  if (args.q.dtype == DType::kFloat32) find_residuals(call, shared, jobs);
  if (args.sinks && gradients.sinks)
    differentiate_sinks(call, shared, *args.sinks, *gradients.sinks);
  int most_keys = 0;
  for (const BackwardJob& job : jobs) {
    if (job.finds_keys) most_keys = std::max(most_keys, job.keys.size());
  }
  call.for_each(
      std::ssize(jobs), [&] { return BackwardWorker(call, shared, most_keys); },
      [&](BackwardWorker& worker, int64_t index) { worker.run(jobs[index]); });
}

}  // namespace hopkern::attn
