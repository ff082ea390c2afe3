// What both passes do to a block of scores. It is transposed, [keys, queries]: a lane is a query.
#pragma once

#include "arch/cpu/simd/matrix.h"
#include "ops/attention/cpu/problem.h"

namespace hopkern::attn {
inline namespace HOPKERN_ISA {

using namespace cpu;

// Rows lie far apart, where the hardware does not foresee them. This many are asked for early.
inline constexpr int kAhead = 8;
// As a logarithm. Smaller ones give subnormal products, which some CPUs take 100 cycles for.
inline constexpr float kLeastWeight = -64;

// Some consecutive rows of one place.
struct Queries {
  const Place& place;
  Span rows;
  const int32_t* positions;  // padded
};

// [keys, head size] x [head size, queries]
inline void multiply_heads(const Matrix& scores, const Matrix& keys, const Matrix& queries,
                           DType dtype) {
  // A score's terms are summed this many at a time. The error of one long sum shows in fp32.
  constexpr int64_t kRun = 64;
  const int64_t run = dtype == DType::kFloat32 ? kRun : keys.columns;
  int64_t first = 0;
  do {
    const int64_t count = std::min(run, keys.columns - first);
    multiply(scores, keys.some_columns(first, count), queries.some_rows(first, count),
             first == 0 ? Keep{} : kAdd);
    first += run;
  } while (first < keys.columns);
}

// With so few queries, lanes are better spent along the head.
inline bool is_narrow(const Problem& problem, const Place& place) {
  return place.sequence.queries * problem.geometry.group.value <= kLanes / 4;
}

// Sᵀ = K Qᵀ, from `queries` if the place is narrow, and else from `panel`, their transpose. The
// backward pass must round as the forward pass did, or its weights would not sum to one.
inline void find_scores(const Problem& problem, const Place& place, const Matrix& scores,
                        const Matrix& keys, const Matrix& queries, const Matrix& panel) {
  if (!is_narrow(problem, place)) return multiply_heads(scores, keys, panel, problem.args.q.dtype);
  for (int64_t key = 0; key < keys.rows; ++key) {
    store(scores[key], Floats{});
    for (int64_t i = 0; i < scores.columns; ++i) {
      scores[key][i] = dot(keys[key], queries[i], keys.columns);
    }
  }
}

// Those of `keys` that any of the queries can see.
inline Span within_window(const Geometry& geometry, const Queries& queries, Span keys) {
  return {std::max(keys.begin, queries.positions[0] - geometry.left),
          std::min(keys.end, queries.positions[queries.rows.size() - 1] + geometry.right + 1)};
}

// Hidden scores become -inf.
inline void apply_masks(const Problem& problem, const Queries& queries, Span keys, Matrix scores) {
  const int left = problem.geometry.left;
  const int right = problem.geometry.right;
  const int rows = queries.rows.size();
  const bool is_edge = keys.begin < queries.positions[rows - 1] - left ||
                       keys.end > queries.positions[0] + right + 1;
  for (int i = 0; is_edge && i < rows; i += kLanes) {
    const auto positions = load<Ints>(queries.positions + i);
    for (int key = keys.begin; key < keys.end; ++key) {
      float* at = scores[key - keys.begin] + i;
      const Ints visible = (positions <= key + left) & (positions >= key - right);
      store(at, visible ? load(at) : splat(-kInfinity));
    }
  }
  if (!problem.args.mask && !problem.args.packed_mask) return;
  for (int i = 0; i < rows; ++i) {
    problem.for_each_mask(queries.place, queries.rows.begin + i, [&](MaskRow mask) {
      for (int key = std::max(keys.begin, mask.first_key); key < keys.end; ++key) {
        float& score = scores[key - keys.begin][i];
        const float choices[]{-kInfinity, score};  // a branch would often be mispredicted
        score = choices[mask.data[key * mask.stride] != 0];
      }
    });
  }
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::attn
