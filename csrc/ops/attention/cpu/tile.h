// A tile of queries against its keys, with an online softmax.
//
// The scores are kept transposed, [keys, queries]. Each lane is then a query, so the softmax needs
// no sum across lanes, and only the queries have to be transposed, once for all steps.
#pragma once

#include "arch/cpu/simd/functions.h"
#include "ops/attention/cpu/scores.h"

namespace hopkern::attn {
inline namespace HOPKERN_ISA {

// A thread's scratch.
class TileWorker {
 public:
  TileWorker(Call& call, const Problem& problem, TileShape shape)
      : problem_(problem),
        shape_(shape),
        queries_(new_matrix(call, kPanel, problem.args.q.size(-1))),
        panels_(new_matrix(call, ceil_div(shape.rows, kPanel) * queries_.columns, kPanel)),
        keys_(new_matrix(call, shape.keys, queries_.columns)),
        values_(new_matrix(call, shape.keys, problem.args.out.size(-1))),
        scores_(new_matrix(call, shape.keys, kPanel)),
        out_(new_matrix(call, shape.rows, values_.columns)),
        max_(call.scratch<float>(padded(shape.rows))),
        sum_(call.scratch<float>(padded(shape.rows))),
        temperatures_(call.scratch<float>(padded(shape.rows))),
        positions_(call.scratch<int32_t>(padded(shape.rows))) {}

  void attend(const Place& place, const Tile& tile, bool with_sinks) {
    place_ = place;
    tile_ = tile;
    load_queries(with_sinks);
    for (int step = 0; step < tile.keys.steps; ++step) {
      const Span loaded = load_keys(step);
      for (int row = 0; row < tile.rows; row += kPanel) {
        const Span rows{row, std::min(row + kPanel, tile.rows)};
        const Queries queries{
            place, {tile.first_row + rows.begin, tile.first_row + rows.end}, positions_ + row};
        const Span keys = within_window(problem_.geometry, queries, loaded);
        if (keys.size() <= 0) continue;
        const int skipped = keys.begin - loaded.begin;
        const Matrix scores = scores_.top(keys.size()).left(rows.size());
        find_scores(problem_, place, scores, keys_.some_rows(skipped, keys.size()), queries_,
                    panel(rows));
        if (problem_.args.softcap) cap(scores, rows, static_cast<float>(*problem_.args.softcap));
        apply_masks(problem_, queries, keys, scores);
        float rescale[kPanel];
        online_softmax(scores, rows, rescale);
        // O = rescale O + P V    [queries, keys] x [keys, value size]
        multiply(out_.some_rows(row, rows.size()), transposed(scores),
                 values_.some_rows(skipped, keys.size()), {rescale});
      }
    }
  }

  // Writes a row of the tile's result, and returns its LSE.
  [[nodiscard]] float finish(int row, const Row& to) const {
    write(to, out_[row], sum_[row] == 0 ? 0 : 1 / sum_[row]);
    return max_[row] + std::log(sum_[row]);
  }

 private:
  // [head size, queries]
  [[nodiscard]] Matrix panel(Span rows) const {
    const int64_t size = queries_.columns;
    return panels_.some_rows(rows.begin / kPanel * size, size).left(rows.size());
  }

  void load_queries(bool with_sinks) {
    const AttentionArgs& args = problem_.args;
    for (int i = 0; i < padded(tile_.rows); ++i) {
      const int row = tile_.first_row + std::min(i, tile_.rows - 1);
      positions_[i] = place_.sequence.position() + problem_.token(row);
      temperatures_[i] = problem_.temperature(positions_[i]);
      // A sink is a key that has been seen already, and whose value is zero.
      max_[i] = with_sinks && args.sinks ? read_one(row_at(*args.sinks), problem_.head(place_, row))
                                         : -kInfinity;
      sum_[i] = 1;
    }
    for (int first = 0; first < tile_.rows; first += kPanel) {
      const Span rows{first, std::min(first + kPanel, tile_.rows)};
      for (int i = first; i < rows.end; ++i) {
        if (i + kAhead < tile_.rows) query(i + kAhead).prefetch();
        read(queries_[i - first], query(i), problem_.scale * (args.softcap ? 1 : temperatures_[i]));
      }
      if (!is_narrow(problem_, place_)) transpose(panel(rows), queries_.top(rows.size()));
    }
    clear(out_.top(tile_.rows));
  }

  [[nodiscard]] Row query(int row) const {
    return problem_.query_row(problem_.args.q, place_, tile_.first_row + row);
  }

  Span load_keys(int step) {
    const Sequence& sequence = place_.sequence;
    const bool is_cached = step < tile_.keys.cached_steps;
    const int begin = tile_.keys.first_key(step, shape_);
    const int limit = std::min(sequence.cached + (is_cached ? 0 : sequence.new_keys),
                               tile_.last_position + problem_.geometry.right + 1);
    const Span keys{begin, std::min(begin + shape_.keys, limit)};
    KeyRows coming[kAhead];
    for (int i = -kAhead; i < keys.size(); ++i) {
      KeyRows& rows = coming[(i + kAhead) % kAhead];
      if (i >= 0) {
        read(keys_[i], rows.k, is_cached ? problem_.k_scale : 1);
        read(values_[i], rows.v, is_cached ? problem_.v_scale : 1);
      }
      if (begin + i + kAhead >= limit) continue;
      rows = problem_.key_rows(place_, begin + i + kAhead);
      rows.k.prefetch();
      rows.v.prefetch();
    }
    return keys;
  }

  void cap(Matrix scores, Span rows, float softcap) const {
    for (int i = 0; i < rows.size(); i += kLanes) {
      const Floats temperature = load(temperatures_ + rows.begin + i);
      for (int64_t key = 0; key < scores.rows; ++key) {
        const Floats bent = cpu::tanh(load(scores[key] + i) * (1 / softcap)).value;
        store(scores[key] + i, bent * softcap * temperature);
      }
    }
  }

  // P = exp(S - running max), in place. What has been summed so far must be multiplied by
  // `rescale`.
  void online_softmax(Matrix scores, Span rows, float* rescale) const {
    for (int i = 0; i < rows.size(); i += kLanes) {
      float* const row_max = max_ + rows.begin + i;
      float* const row_sum = sum_ + rows.begin + i;
      Floats even = load(row_max);
      Floats odd = load(scores[scores.rows - 1] + i);
      for (int64_t key = 0; key + 1 < scores.rows; key += 2) {
        even = max(even, load(scores[key] + i));
        odd = max(odd, load(scores[key + 1] + i));
      }
      const Floats top = max(even, odd);
      const Floats base = top == -kInfinity ? Floats{} : top;
      Floats total{};
      for (int64_t key = 0; key < scores.rows; ++key) {
        const Floats weight = cpu::exp(load(scores[key] + i) - base, kLeastWeight);
        store(scores[key] + i, weight);
        total += weight;
      }
      const Floats factor = cpu::exp(load(row_max) - base);
      store(rescale + i, factor);
      store(row_sum, load(row_sum) * factor + total);
      store(row_max, top);
    }
  }

  const Problem& problem_;
  TileShape shape_;
  Place place_{};
  Tile tile_{};
  Matrix queries_;  // one panel's, scaled
  Matrix panels_;   // the same transposed, one panel below another
  Matrix keys_;
  Matrix values_;
  Matrix scores_;  // [keys, one panel's queries]
  Matrix out_;     // not yet divided by sum_
  float* max_;     // these four have an entry for each query
  float* sum_;
  float* temperatures_;
  int32_t* positions_;
};

}  // namespace HOPKERN_ISA
}  // namespace hopkern::attn
