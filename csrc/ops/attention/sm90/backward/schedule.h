// Which block does what in the backward pass. Host and device share this arithmetic.
//
// A *step* is a tile of one head's queries against a tile of keys. A *job* keeps one of the two in
// shared memory, and streams the other past it. A *unit* is the jobs that stream the same rows.
// Blocks take the jobs in order from a counter, so every earlier job has a running block.
#pragma once

#include "ops/attention/schedule.h"

namespace hopkern::attn::backward {

// TMA can put zeros before a sequence's rows, but not after them (clipping_map). So a tile that is
// not full has its rows at its end. That is the last tile of keys, and the first of queries, which
// are padded in front to a multiple of this.
inline constexpr int kPaddedRows = 128;

HOPKERN_HOST_DEVICE int padding(const Sequence& sequence) {
  return -sequence.queries & (kPaddedRows - 1);
}

struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] HOPKERN_HOST_DEVICE int count() const { return greater(end - begin, 0); }
};

// The tiles of `size` that hold any of the rows [first, last], if `length` rows follow `padding`.
HOPKERN_HOST_DEVICE Range tiles_between(int first, int last, int length, int size,
                                        int padding = 0) {
  const int begin = greater(first, 0);
  const int end = lesser(last + 1, length);
  return begin < end ? Range{(begin + padding) / size, ceil_div(end + padding, size)} : Range{};
}

// The query tiles that see any key of a tile, and the reverse, for a tile that has a query. The two
// agree on every pair.
HOPKERN_HOST_DEVICE Range query_tiles(const Geometry& geometry, const Sequence& sequence,
                                      int key_tile, TileShape shape) {
  const int first = key_tile * shape.keys;
  const int last = lesser(first + shape.keys, sequence.new_keys) - 1;
  return tiles_between(first - geometry.right - sequence.position(),
                       last + geometry.left - sequence.position(), sequence.queries, shape.rows,
                       padding(sequence));
}

HOPKERN_HOST_DEVICE Range key_tiles(const Geometry& geometry, const Sequence& sequence,
                                    int query_tile, TileShape shape) {
  const int last = (query_tile + 1) * shape.rows - padding(sequence) - 1;
  const int first = greater(last + 1 - shape.rows, 0);
  return tiles_between(first + sequence.position() - geometry.left,
                       last + sequence.position() + geometry.right, sequence.new_keys, shape.keys);
}

// A key tile's steps can be split among several units, by query head and by row. Each then writes
// a dK and dV of its own, and another kernel adds them.
struct Splits {
  int heads = 1;  // divides the group
  int rows = 1;

  [[nodiscard]] HOPKERN_HOST_DEVICE int count() const { return heads * rows; }

  // The plain formula rounds each head's gradients too, but nothing less. So rows' are in fp32.
  [[nodiscard]] HOPKERN_HOST_DEVICE bool are_wide() const { return rows > 1; }
};

struct Job {
  int unit;
  int tile;
  bool is_reversed;  // the unit's tiles go from last to first
};

// Units go in bands, which share their rows in the L2 cache. A band goes tile by tile, which leaves
// some time between two jobs of one unit, the second of which adds to the first's dQ.
struct Order {
  int band_jobs = 0;
  int last_band_jobs = 0;  // at least
  // Under a causal mask, reversed jobs seldom wait: each begins on its own diagonal, behind the job
  // before it. But their longest come last, so the last band is never reversed.
  bool reverses = false;
};

HOPKERN_HOST_DEVICE Job job_at(int index, int units, int tiles, Order order) {
  constexpr int kFewestUnits = 4;
  const int band = greater(order.band_jobs / tiles, kFewestUnits);
  const int last_band = greater(units - greater(order.last_band_jobs / tiles, band), 0) / band;
  const int first_unit = lesser(index / tiles / band, last_band) * band;
  const bool is_last = first_unit == last_band * band;
  const int width = is_last ? units - first_unit : band;
  const int rest = index - first_unit * tiles;
  const bool is_reversed = order.reverses && !is_last;
  return {first_unit + rest % width, is_reversed ? tiles - 1 - rest / width : rest / width,
          is_reversed};
}

}  // namespace hopkern::attn::backward
