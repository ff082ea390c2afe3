// How to split and order the jobs. The host plans from shapes alone, so graphs can replay.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/attention/sm90/backward/schedule.h"

namespace hopkern::attn::backward {

struct Workload {
  Geometry geometry;
  Sequence typical;
  TileShape shape;
  int multiprocessors;
  bool has_query_kernel;
  bool lengths_are_known;
};

inline bool is_causal(const Workload& workload) {
  return workload.geometry.right < workload.typical.new_keys;
}

// A reversed job reads its rows some steps after the job before it did. More than two steps of all
// blocks do not stay in the L2 cache.
inline bool can_reverse(const Workload& workload, Splits splits) {
  return workload.geometry.group.value / splits.heads * workload.shape.keys <=
         2 * workload.shape.rows;
}

// In steps. Loading a job's keys and storing its gradients cost about one, and so does reading a
// split's 16-bit gradients again. Another launch costs about two. Causal jobs that are not reversed
// wait for dQ for about a twelfth of their time.
inline double forecast(const Workload& workload, int64_t kv_heads, Splits splits) {
  const auto& [geometry, sequence, shape, multiprocessors, has_query_kernel, _] = workload;
  const int tiles = ceil_div(sequence.new_keys, shape.keys);
  const auto steps_of = [&](int tile) {
    return query_tiles(geometry, sequence, tile, shape).count();
  };
  const double heads = static_cast<double>(geometry.group.value) / splits.heads;
  const int split_tiles = ceil_div(ceil_div(sequence.queries, shape.rows), splits.rows);
  const int first = steps_of(0);
  const int middle = steps_of(tiles / 2);
  const int last = steps_of(tiles - 1);
  const double longest = heads * std::min(std::max({first, middle, last}), split_tiles) + 1;
  const double mean = heads * (first + 2.0 * middle + last) / 4 / splits.rows + 1;
  const double waves = static_cast<double>(kv_heads) * splits.count() * tiles / multiprocessors;
  // Jobs that are alike go in whole waves. Where they differ, the short ones fill the gaps, and so
  // does the queries' kernel, with three products to these four.
  const double products = has_query_kernel         ? std::max(1.75 * waves * mean, longest)
                          : 4 * mean > 3 * longest ? std::ceil(waves) * mean
                                                   : std::max(waves * mean, longest);
  const bool waits = !has_query_kernel && is_causal(workload) && !can_reverse(workload, splits);
  const double sums = splits.count() == 1 ? 0 : (splits.are_wide() ? 2 : 1) * waves + 2;
  return products + (waits ? products / 12 : 0) + sums;
}

inline Splits choose_splits(const Workload& workload, int64_t kv_heads) {
  const int group = workload.geometry.group.value;
  const int query_tiles = ceil_div(workload.typical.queries, workload.shape.rows);
  Splits best;
  if (kv_heads == 0 || query_tiles == 0 || workload.typical.new_keys == 0) return best;
  double best_steps = forecast(workload, kv_heads, best);
  const auto consider = [&](Splits splits) {
    const double steps = forecast(workload, kv_heads, splits);
    if (steps >= 0.97 * best_steps) return;  // a small gain is not worth the memory
    best = splits;
    best_steps = steps;
  };
  for (int heads = 2; heads <= group; ++heads) {
    if (group % heads == 0) consider({heads, 1});
  }
  for (int rows = 2; rows <= std::min(query_tiles, workload.multiprocessors);
       rows += (rows + 1) / 2) {
    consider({group, rows});
  }
  return best;
}

// KV heads count through the batch. The first are whole, and a second launch splits the others.
struct Plan {
  int whole_heads = 0;
  Splits splits;
};

// Where jobs are alike, it is enough to split those of the last, partial wave.
inline Plan choose_plan(const Workload& workload) {
  const int64_t heads = int64_t{workload.geometry.batch} * workload.geometry.kv_heads.value;
  const Plan all{0, choose_splits(workload, heads)};
  if (!workload.lengths_are_known || workload.has_query_kernel || is_causal(workload)) return all;
  const int blocks = workload.multiprocessors;
  const int tiles = std::max(ceil_div(workload.typical.new_keys, workload.shape.keys), 1);
  const int whole = static_cast<int>(heads * tiles / blocks * blocks / tiles);
  if (whole == 0) return all;
  const Plan last{whole, choose_splits(workload, heads - whole)};
  if (last.splits.count() == 1) return all;
  // The second launch takes the blocks that the first one's last wave leaves.
  const double waves = 1.0 * whole * tiles / blocks;
  const double steps = forecast(workload, whole, {}) * waves / std::ceil(waves) +
                       forecast(workload, heads - whole, last.splits) + 2;
  return steps < 0.97 * forecast(workload, heads, all.splits) ? last : all;
}

// A band is as many jobs as there are blocks, or more if their rows are narrower or split. Their
// Q, dO and dQ then take 17 MB of the L2 cache, of which each half of the chip has 25. Where jobs
// differ, the last band needs twice as many jobs as blocks to end evenly.
inline Order choose_order(const Workload& workload, Splits splits) {
  const int blocks = workload.multiprocessors;
  if (workload.has_query_kernel) return {2 * blocks, 2 * blocks};
  const bool causal = is_causal(workload);
  return {blocks * workload.shape.rows / 64 * splits.rows, causal ? 2 * blocks : 0,
          causal && can_reverse(workload, splits)};
}

}  // namespace hopkern::attn::backward
