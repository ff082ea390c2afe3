// Reads the index tensors. Whatever they hold, the rows that they name are inside their tensors.
#pragma once

#include "gpu/elements.cuh"
#include "ops/attention/sm90/params.h"

namespace hopkern::attn {

// An index as it was loaded. Nothing waits for the load until at_most().
struct RawIndex {
  int low;
  int high;

  HOPKERN_DEVICE int at_most(int limit) const { return high == 0 ? clamp(low, 0, limit) : 0; }
};

HOPKERN_DEVICE RawIndex read_index(const Indices& indices, int64_t i, int absent = 0) {
  const int* words = static_cast<const int*>(indices.data) + (i * indices.stride << indices.wide);
  return {indices ? words[0] : absent, indices.wide ? words[1] : 0};
}

// All six loads come before the first use.
HOPKERN_DEVICE Sequence read_sequence(const Params& p, int batch) {
  const Extents* const extents[] = {&p.q_extents, &p.cache_extents, &p.k_extents};
  RawIndex starts[3];
  RawIndex ends[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    starts[i] = read_index(extents[i]->starts, batch);
    ends[i] = read_index(extents[i]->ends, batch, extents[i]->limit);
  }
  const auto start = [&](int i) { return starts[i].at_most(extents[i]->limit); };
  const auto length = [&](int i) {
    const int limit = extents[i]->limit;
    return clamp(ends[i].at_most(limit) - (extents[i]->ends_are_lengths ? 0 : start(i)), 0,
                 limit - start(i));
  };
  return {start(0), length(0), start(1), length(1), start(2), length(2)};
}

// The slot or page of a sequence's cached key.
HOPKERN_DEVICE RawIndex read_entry(const Cache& cache, int batch, const Sequence& sequence,
                                   int key) {
  Indices indices = cache.indices;
  indices.data =
      static_cast<const int*>(indices.data) + (batch * cache.table_stride << indices.wide);
  return read_index(indices,
                    cache.is_table ? cache.page_size.quotient(key) : sequence.cache_start + key);
}

// Where a key is in the cache.
struct Slot {
  uint32_t page;
  uint32_t token;

  // `rows` is the cache's k or v. Unsigned factors take fewer instructions.
  HOPKERN_DEVICE const char* in(const Rows& rows, uint32_t head) const {
    return rows.data + page * rows.batch_stride + token * rows.token_stride +
           head * rows.head_stride;
  }
};

HOPKERN_DEVICE Slot find_slot(const Cache& cache, RawIndex raw, int key) {
  const int entry = raw.at_most(cache.last_index);
  const int position = cache.is_table ? key : entry;
  const int page = cache.page_size.quotient(position);
  return {static_cast<uint32_t>(cache.is_table ? entry : page),
          static_cast<uint32_t>(position - page * cache.page_size.value)};
}

}  // namespace hopkern::attn
