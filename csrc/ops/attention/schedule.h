// Which block does what. Host and device share this arithmetic, so it is tested without a GPU.
//
// The query heads of one KV head are packed together: row r of a sequence is head r % group of
// token r / group. A *tile* is some rows, and a *step* is one tile against one tile of keys. A
// *job* is a tile or, under a causal mask, a long tile with a short one, so that a sequence's jobs
// cost about the same. Jobs either go to the blocks whole, round-robin, or are laid end to end and
// cut into equal lengths, one for each block (stream-K). A block then gets a *split* of some tiles'
// keys (split-KV), and a second kernel combines the splits.
#pragma once

#include <climits>
#include <cstdint>

#include "core/arithmetic.h"

namespace hopkern::attn {

// Limits that keep every sum of positions and window bounds inside an int.
inline constexpr int kMaxLength = 1 << 28;
inline constexpr int kUnbounded = 1 << 30;

// Loading the queries and storing the output cost about as much as this many steps.
inline constexpr int kTileOverhead = 1;

struct TileShape {
  int rows;
  int keys;
};

struct Sequence {
  // The start of keys whose extent does not fit their tensor. There are then none of that kind.
  static constexpr int kInvalid = -1;

  int q_start = 0;
  int queries = 0;
  int cache_start = 0;
  int cached = 0;
  int k_start = 0;
  int new_keys = 0;

  // Of the first query.
  [[nodiscard]] HOPKERN_HOST_DEVICE int position() const { return cached + new_keys - queries; }
  [[nodiscard]] HOPKERN_HOST_DEVICE bool is_invalid() const { return (cache_start | k_start) < 0; }
};

// What is the same for all sequences.
struct Geometry {
  int batch = 0;
  Divisor kv_heads;
  Divisor group;
  int left = kUnbounded;
  int right = kUnbounded;
  bool skip_cached = false;
  bool skip_new = false;
  bool paired = false;  // jobs have two tiles
};

// Keys are numbered by position: the cached ones, then the new ones. No step mixes the two.
struct KeyRange {
  int first_cached = 0;
  int cached_steps = 0;
  int first_new = 0;
  int steps = 0;  // of both kinds

  [[nodiscard]] HOPKERN_HOST_DEVICE int first_key(int step, TileShape shape) const {
    return step < cached_steps ? first_cached + step * shape.keys
                               : first_new + (step - cached_steps) * shape.keys;
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE KeyRange slice(int begin, int end, TileShape shape) const {
    return {first_cached + begin * shape.keys, clamp(cached_steps - begin, 0, end - begin),
            first_new + greater(begin - cached_steps, 0) * shape.keys, end - begin};
  }
};

struct Tile {
  int first_row;
  int rows;
  int first_position;  // of its queries
  int last_position;
  KeyRange keys;  // all that any of its rows can see
};

HOPKERN_HOST_DEVICE int count_tiles(const Geometry& geometry, const Sequence& sequence,
                                    TileShape shape) {
  return ceil_div(sequence.queries * geometry.group.value, shape.rows);
}

// For one KV head.
HOPKERN_HOST_DEVICE int count_jobs(const Geometry& geometry, const Sequence& sequence,
                                   TileShape shape) {
  const int tiles = count_tiles(geometry, sequence, shape);
  return geometry.paired ? (tiles + 1) / 2 : tiles;
}

HOPKERN_HOST_DEVICE Tile make_tile(const Geometry& geometry, const Sequence& sequence, int index,
                                   TileShape shape) {
  Tile tile{};
  tile.first_row = index * shape.rows;
  tile.rows = lesser(shape.rows, sequence.queries * geometry.group.value - tile.first_row);
  tile.first_position = sequence.position() + geometry.group.quotient(tile.first_row);
  tile.last_position =
      sequence.position() + geometry.group.quotient(tile.first_row + tile.rows - 1);
  const int begin = greater(tile.first_position - geometry.left, 0);
  const int end =
      lesser(tile.last_position + geometry.right + 1, sequence.cached + sequence.new_keys);
  const auto steps = [&](int from, int to, bool skip) {
    return skip ? 0 : ceil_div(greater(to - from, 0), shape.keys);
  };
  KeyRange& keys = tile.keys;
  keys.first_cached = begin;
  keys.cached_steps = steps(begin, lesser(end, sequence.cached), geometry.skip_cached);
  keys.first_new = greater(begin, sequence.cached);
  keys.steps = keys.cached_steps + steps(keys.first_new, end, geometry.skip_new);
  return tile;
}

// The first job's cost stands for all of the sequence's. An error costs balance, and nothing else.
HOPKERN_HOST_DEVICE int job_cost(const Geometry& geometry, const Sequence& sequence,
                                 TileShape shape) {
  const int tiles = count_tiles(geometry, sequence, shape);
  if (tiles == 0) return 1;
  int cost = kTileOverhead + make_tile(geometry, sequence, tiles - 1, shape).keys.steps;
  if (geometry.paired && tiles > 1) {
    cost += kTileOverhead + make_tile(geometry, sequence, 0, shape).keys.steps;
  }
  return cost;
}

// A job's place among all jobs' steps, seen by one block. The defaults describe a whole job.
struct StreamK {
  int position = 0;
  int cost = 1;
  int block_steps = INT_MAX;
  int block = 0;
};

// The consecutive blocks that have a split of one tile.
struct Sharing {
  int first_block = 0;
  int blocks = 0;
};

// Calls visit(tile, sharing) for each split of the job that falls to cut.block. tile.keys is the
// split's. Steps beyond the job's nominal cost stay with the block that has its end.
template <class Visit>
HOPKERN_HOST_DEVICE void for_each_split(const Geometry& geometry, const Sequence& sequence, int job,
                                        TileShape shape, StreamK cut, Visit visit) {
  const auto owner = [&](int offset) {
    return cut.block_steps == INT_MAX
               ? 0
               : (cut.position + lesser(offset, cut.cost - 1)) / cut.block_steps;
  };
  int index = count_tiles(geometry, sequence, shape) - 1 - job;
  for (int offset = kTileOverhead;; index = job) {
    Tile tile = make_tile(geometry, sequence, index, shape);
    const int steps = tile.keys.steps;
    const int first = owner(offset);
    const int last = owner(offset + greater(steps, 1) - 1);
    if (first <= cut.block && cut.block <= last) {
      const int step_at_cut = cut.block * cut.block_steps - cut.position - offset;
      tile.keys = tile.keys.slice(cut.block == first ? 0 : step_at_cut,
                                  cut.block == last ? steps : step_at_cut + cut.block_steps, shape);
      visit(tile, Sharing{first, last - first + 1});
    }
    if (!geometry.paired || index == job) return;
    offset += steps + kTileOverhead;
  }
}

// A block's jobs of one sequence, or of all sequences if they are alike.
struct JobRun {
  int first = 0;
  int count = 0;
  int cost = 0;      // of each, if they are cut. They are then consecutive, else `blocks` apart
  int position = 0;  // job 0's, among all steps

  // A cut run's first job comes last: it alone starts in the middle of its keys, and blocks that
  // move through the keys in step share them in the L2 cache.
  [[nodiscard]] HOPKERN_HOST_DEVICE int job(int i, int blocks) const {
    return first + (cost == 0 ? i * blocks : i + 1 == count ? 0 : i + 1);
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE StreamK cut(int job, int block_steps, int block) const {
    return cost == 0 ? StreamK{} : StreamK{position + job * cost, cost, block_steps, block};
  }
};

// Of `jobs` jobs, every blocks-th from `first` on.
HOPKERN_HOST_DEVICE JobRun round_robin_jobs(int jobs, int first, Divisor blocks) {
  return {first, first < jobs ? blocks.quotient(jobs - first - 1) + 1 : 0};
}

// Of `jobs` jobs from cut.position on, those that reach into cut.block's steps.
HOPKERN_HOST_DEVICE JobRun stream_k_jobs(int jobs, StreamK cut) {
  const int from = greater(cut.block * cut.block_steps - cut.position, 0);
  const int to = lesser((cut.block + 1) * cut.block_steps - cut.position, jobs * cut.cost);
  if (from >= to) return {};
  const int first = from / cut.cost;
  return {first, (to - 1) / cut.cost - first + 1, cut.cost, cut.position};
}

// A call with more steps does not use stream-K, so that positions fit an int.
inline constexpr int kMaxSteps = 1 << 30;

// A block has at most two splits of tiles: the end or middle of one, and the start of
// another.
HOPKERN_HOST_DEVICE int partial_slot(int block, Sharing sharing) {
  return 2 * block + (block == sharing.first_block ? 1 : 0);
}

}  // namespace hopkern::attn
