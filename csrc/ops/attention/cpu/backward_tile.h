// The gradients of some queries against some keys, a tile and a step at a time:
//   P = exp(S - LSE),   dP = dO Vᵀ,   dS = P (dP - delta),   where delta = dO . O - dLSE
//   dV += Pᵀ dO,        dK += dSᵀ Q,  dQ += dS K
// Tiles and steps begin at multiples of their sizes, and each sum takes them in rising order. So
// the bits do not depend on how a call is cut into jobs.
#pragma once

#include "arch/cpu/simd/functions.h"
#include "ops/attention/cpu/scores.h"

namespace hopkern::attn {
inline namespace HOPKERN_ISA {

// The five products then take twenty times as long as converting the step's keys and values.
inline constexpr TileShape kBackwardTile{.rows = 64, .keys = 96};

// It finds dQ only if it has all the keys, and dK and dV only if it has all the rows.
struct BackwardJob {
  Place place;
  Span rows;
  Span keys;
  bool finds_queries;
  bool finds_keys;
};

struct BackwardCall {
  const Problem& problem;
  const AttentionGradients& gradients;
  const Tensor& lse;
  const Tensor& deltas;     // these two have the LSE's shape
  const Tensor& residuals;  // what rounding took from the LSE, or zero
};

// A thread's scratch.
class BackwardWorker {
 public:
  BackwardWorker(Call& call, const BackwardCall& backward, int most_keys)
      : backward_(backward),
        problem_(backward.problem),
        queries_(new_matrix(call, kRows, problem_.args.q.size(-1))),
        grad_out_(new_matrix(call, kRows, problem_.args.out.size(-1))),
        query_panel_(new_matrix(call, queries_.columns, kRows)),
        grad_out_panel_(new_matrix(call, grad_out_.columns, kRows)),
        keys_(new_matrix(call, kKeys, queries_.columns)),
        values_(new_matrix(call, kKeys, grad_out_.columns)),
        weights_(new_matrix(call, kKeys, kRows)),
        slopes_(new_matrix(call, kKeys, kRows)),
        grad_scores_(new_matrix(call, kKeys, kRows)),
        grad_q_(new_matrix(call, kRows, queries_.columns)),
        grad_k_(new_matrix(call, most_keys, queries_.columns)),
        grad_v_(new_matrix(call, most_keys, grad_out_.columns)) {}

  void run(const BackwardJob& job) {
    const AttentionGradients& gradients = backward_.gradients;
    const int key_count = job.finds_keys ? job.keys.size() : 0;
    clear(grad_k_.top(key_count));
    clear(grad_v_.top(key_count));
    for (int row = job.rows.begin; row < job.rows.end; row += kRows) {
      run_tile(job, place_tile(job.place, {row, std::min(row + kRows, job.rows.end)}));
    }
    for (int i = 0; i < key_count; ++i) {
      write(problem_.key_row(gradients.k, job.place, job.keys.begin + i), grad_k_[i]);
      write(problem_.key_row(gradients.v, job.place, job.keys.begin + i), grad_v_[i]);
    }
  }

  // Rounding a large LSE scales all of a row's weights alike, by more than fp32 gradients can bear.
  // Their sum shows by how much. A larger difference is left, since the LSE may be of more keys.
  void find_residuals(const Place& place, Span rows) {
    constexpr float kLargeLse = 16;  // below it, half a unit in the last place is under 5e-7
    const auto number = [&](const Tensor& tensor, int i) -> float& {
      return problem_.query_row(tensor, place, rows.begin + i).at<float>(0);
    };
    bool is_needed = false;
    for (int i = 0; i < rows.size(); ++i)
      is_needed |= std::abs(number(backward_.lse, i)) > kLargeLse;
    if (!is_needed) return;
    const Queries tile = place_tile(place, rows);
    load_queries(tile);
    double totals[kRows]{};
    for_each_step(seen_keys(tile, {0, place.sequence.new_keys}), [&](Span keys) {
      const Matrix weights = weigh(tile, keys);
      for (int key = 0; key < keys.size(); ++key) {
        for (int i = 0; i < rows.size(); ++i) totals[i] += weights[key][i];
      }
    });
    for (int i = 0; i < rows.size(); ++i) {
      if (const auto& sinks = problem_.args.sinks) {
        totals[i] +=
            std::exp(read_one(row_at(*sinks), problem_.head(place, rows.begin + i)) - lse_[i]);
      }
      const auto residual = static_cast<float>(std::log(totals[i]));
      if (std::abs(residual) < 0x1p-22F * std::abs(lse_[i]))
        number(backward_.residuals, i) = residual;
    }
  }

 private:
  static constexpr int kRows = kBackwardTile.rows;
  static constexpr int kKeys = kBackwardTile.keys;

  Queries place_tile(const Place& place, Span rows) {
    for (int i = 0; i < padded(rows.size()); ++i) {
      const int token = problem_.token(std::min(rows.begin + i, rows.end - 1));
      positions_[i] = place.sequence.position() + token;
    }
    return {place, rows, positions_};
  }

  [[nodiscard]] Span seen_keys(const Queries& tile, Span keys) const {
    return problem_.geometry.skip_new ? Span{} : within_window(problem_.geometry, tile, keys);
  }

  template <class Step>
  static void for_each_step(Span keys, Step step) {
    for (int key = keys.begin; key < keys.end;) {
      const int end = std::min((key / kKeys + 1) * kKeys, keys.end);
      step(Span{key, end});
      key = end;
    }
  }

  void run_tile(const BackwardJob& job, const Queries& tile) {
    const int rows = tile.rows.size();
    const Span seen = seen_keys(tile, job.keys);
    if (seen.size() <= 0 && !job.finds_queries) return;
    load_queries(tile);
    clear(grad_q_.top(rows));
    for_each_step(seen, [&](Span keys) { run_step(job, tile, keys); });
    for (int i = 0; job.finds_queries && i < rows; ++i) {
      const Row to = problem_.query_row(backward_.gradients.q, job.place, tile.rows.begin + i);
      lse_[i] == kInfinity ? write_zeros(to) : write(to, grad_q_[i], factor(i));
    }
  }

  // What a query is multiplied by as it is loaded. A cap comes before the temperature.
  [[nodiscard]] float factor(int i) const {
    return problem_.scale * (problem_.args.softcap ? 1 : temperatures_[i]);
  }

  void load_queries(const Queries& tile) {
    const int rows = tile.rows.size();
    const auto row = [&](const Tensor& tensor, int i) {
      return problem_.query_row(tensor, tile.place, tile.rows.begin + i);
    };
    for (int i = 0; i < rows; ++i) {
      if (i + kAhead < rows) {
        row(problem_.args.q, i + kAhead).prefetch();
        row(backward_.gradients.out, i + kAhead).prefetch();
      }
      temperatures_[i] = problem_.temperature(positions_[i]);
      lse_[i] = row(backward_.lse, i).at<float>(0);
      residuals_[i] = row(backward_.residuals, i).at<float>(0);
      deltas_[i] = row(backward_.deltas, i).at<float>(0);
      read(queries_[i], row(problem_.args.q, i), factor(i));
      read(grad_out_[i], row(backward_.gradients.out, i));
      if (lse_[i] != -kInfinity) continue;
      // It saw no key. Its weights must be zeros, and nothing of it may reach dK or dV.
      lse_[i] = kInfinity;
      deltas_[i] = 0;
      clear(queries_.some_rows(i, 1));
      clear(grad_out_.some_rows(i, 1));
    }
    transpose(query_panel_, queries_.top(rows));
    transpose(grad_out_panel_, grad_out_.top(rows));
  }

  void load_keys(const Place& place, Span keys) {
    for (int key = keys.begin; key < keys.end; ++key) {
      if (key + kAhead < place.sequence.new_keys) {
        const KeyRows coming = problem_.key_rows(place, key + kAhead);
        coming.k.prefetch();
        coming.v.prefetch();
      }
      const KeyRows rows = problem_.key_rows(place, key);
      read(keys_[key - keys.begin], rows.k);
      read(values_[key - keys.begin], rows.v);
    }
  }

  // Loads the keys, and returns Pᵀ.
  Matrix weigh(const Queries& tile, Span keys) {
    load_keys(tile.place, keys);
    const int rows = tile.rows.size();
    const Matrix scores = weights_.top(keys.size()).left(rows);
    find_scores(problem_, tile.place, scores, keys_.top(keys.size()), queries_,
                query_panel_.left(rows));
    if (problem_.args.softcap) cap(scores, static_cast<float>(*problem_.args.softcap));
    apply_masks(problem_, tile, keys, scores);
    for (int i = 0; i < rows; i += kLanes) {
      const Floats lse = load(lse_ + i);
      const Floats residual = load(residuals_ + i);
      for (int64_t key = 0; key < scores.rows; ++key) {
        // With another kernel's LSE, a huge score may round to more than it, by enough to overflow.
        const Floats exponent = min(splat(1), load(scores[key] + i) - lse - residual);
        store(scores[key] + i, cpu::exp(exponent, kLeastWeight));
      }
    }
    return scores;
  }

  void run_step(const BackwardJob& job, const Queries& tile, Span keys) {
    const int rows = tile.rows.size();
    const Matrix weights = weigh(tile, keys);
    const Matrix k = keys_.top(keys.size());
    const Matrix grad_scores = grad_scores_.top(keys.size()).left(rows);  // dPᵀ, then dSᵀ
    multiply_heads(grad_scores, values_.top(keys.size()), grad_out_panel_.left(rows),
                   problem_.args.q.dtype);
    differentiate_softmax(weights, grad_scores);

    if (job.finds_queries) multiply(grad_q_, transposed(grad_scores), k, kAdd);
    if (!job.finds_keys) return;
    const int first = keys.begin - job.keys.begin;
    multiply(grad_v_.some_rows(first, keys.size()), weights, grad_out_.top(rows), kAdd);
    multiply(grad_k_.some_rows(first, keys.size()), grad_scores, queries_.top(rows), kAdd);
  }

  void cap(Matrix scores, float softcap) const {
    for (int64_t i = 0; i < scores.columns; i += kLanes) {
      const Floats temperature = load(temperatures_ + i);
      for (int64_t key = 0; key < scores.rows; ++key) {
        const Curve bent = cpu::tanh(load(scores[key] + i) * (1 / softcap));
        store(scores[key] + i, bent.value * softcap * temperature);
        store(slopes_[key] + i, bent.slope * temperature);
      }
    }
  }

  void differentiate_softmax(Matrix weights, Matrix grad_scores) const {
    const bool is_capped = problem_.args.softcap.has_value();
    for (int64_t i = 0; i < weights.columns; i += kLanes) {
      const Floats delta = load(deltas_ + i);
      for (int64_t key = 0; key < weights.rows; ++key) {
        const Floats grad = load(weights[key] + i) * (load(grad_scores[key] + i) - delta);
        store(grad_scores[key] + i, is_capped ? grad * load(slopes_[key] + i) : grad);
      }
    }
  }

  const BackwardCall& backward_;
  const Problem& problem_;
  Matrix queries_;  // scaled
  Matrix grad_out_;
  Matrix query_panel_;  // those two transposed
  Matrix grad_out_panel_;
  Matrix keys_;
  Matrix values_;
  Matrix weights_;  // these three are [keys, queries]
  Matrix slopes_;   // of the cap
  Matrix grad_scores_;
  Matrix grad_q_;
  Matrix grad_k_;  // these two hold all of a job's keys
  Matrix grad_v_;
  float lse_[kRows]{};  // +inf for a row that saw no key
  float residuals_[kRows]{};
  float deltas_[kRows]{};
  float temperatures_[kRows]{};
  int32_t positions_[kRows]{};
};

}  // namespace HOPKERN_ISA
}  // namespace hopkern::attn
