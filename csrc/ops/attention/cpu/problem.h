// Where the CPU kernel finds a call's rows. Keys are numbered by position, as in schedule.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "arch/cpu/call.h"
#include "arch/cpu/simd/convert.h"
#include "core/indices.h"
#include "ops/attention/geometry.h"

namespace hopkern::attn {
inline namespace HOPKERN_ISA {

// Of a row, that are held on the stack at once.
inline constexpr int64_t kColumns = 128;

struct Span {
  int begin;
  int end;

  [[nodiscard]] int size() const { return end - begin; }
};

// One sequence and one KV head.
struct Place {
  int batch;
  int kv_head;
  Sequence sequence;
};

// One query's mask.
struct MaskRow {
  const uint8_t* data;
  int64_t stride;
  int first_key;  // it hides no earlier key
};

struct KeyRows {
  cpu::Row k;
  cpu::Row v;
};

// Element `index` of an fp32 tensor, in row-major order.
inline float& nth_number(const Tensor& tensor, int64_t index) {
  const int64_t size = tensor.rank == 0 ? 1 : tensor.size(-1);
  return cpu::nth_row(tensor, index / size).at<float>(index % size);
}

// Calls body(row) for each row in [0, rows), which take little time each.
template <class Body>
void for_each_row(const cpu::Call& call, int64_t rows, Body body) {
  constexpr int64_t kJobRows = 256;
  call.for_each(ceil_div(rows, kJobRows), [&](int64_t job) {
    for (int64_t row = job * kJobRows; row < std::min((job + 1) * kJobRows, rows); ++row) body(row);
  });
}

class Problem {
 public:
  explicit Problem(const AttentionArgs& args)
      : args(args),
        geometry(geometry_of(args)),
        scale(static_cast<float>(args.scale.value_or(1 / std::sqrt(args.q.size(-1))))),
        k_scale(args.cache ? value_of(args.cache->k_scale) : 1),
        v_scale(args.cache ? value_of(args.cache->v_scale) : 1) {}

  [[nodiscard]] Sequence sequence(int b) const {
    Sequence sequence;
    const auto find = [b](const char* what, const Sequences& rows, int64_t all, int& start) {
      const Indices starts(rows.starts);
      start = starts ? bounded(what, starts[b], INT_MAX - kMaxLength) : 0;
      const int64_t count = rows.lengths ? Indices(rows.lengths)[b]
                            : starts     ? starts[b + 1] - start
                                         : all;
      return bounded(what, count, kMaxLength);
    };
    sequence.queries = find("query tokens", args.q_rows, args.q.size(-3), sequence.q_start);
    if (args.k)
      sequence.new_keys = find("new keys", args.k_rows, args.k->size(-3), sequence.k_start);
    if (args.cache)
      sequence.cached = find("cached keys", args.cache->rows, 0, sequence.cache_start);
    return sequence;
  }

  // `row` counts the sequence's tokens times the KV head's query heads.
  [[nodiscard]] int token(int row) const { return geometry.group.quotient(row); }
  [[nodiscard]] int head(const Place& place, int row) const {
    return place.kv_head * geometry.group.value + geometry.group.remainder(row);
  }

  // Of q or the output. Of the LSE, a row that begins with the wanted element.
  [[nodiscard]] cpu::Row query_row(const Tensor& tensor, const Place& place, int row) const {
    return row_of(tensor, place.batch, place.sequence.q_start + token(row), head(place, row));
  }

  // Of k or v, for a new key.
  [[nodiscard]] cpu::Row key_row(const Tensor& tensor, const Place& place, int key) const {
    const int token = place.sequence.k_start + key - place.sequence.cached;
    return row_of(tensor, place.batch, token, place.kv_head);
  }

  [[nodiscard]] KeyRows key_rows(const Place& place, int key) const {
    const Sequence& sequence = place.sequence;
    if (args.cache && key < sequence.cached) return cached_rows(*args.cache, place, key);
    if (!args.k || !args.v) return {};
    return {key_row(*args.k, place, key), key_row(*args.v, place, key)};
  }

  // The factor by which the temperature multiplies a query's scores.
  [[nodiscard]] float temperature(int position) const {
    const int64_t length = args.temperature_length.value_or(INT64_MAX);
    return position > length ? static_cast<float>(std::log(position) / std::log(length)) : 1;
  }

  // Calls visit(MaskRow) for each mask of the call.
  template <class Visit>
  void for_each_mask(const Place& place, int row, Visit visit) const {
    if (const auto& mask = args.mask) {
      const auto stride = [&](int back) {
        return back > mask->rank || mask->size(-back) == 1 ? 0 : mask->stride(-back);
      };
      const int64_t offset =
          place.batch * stride(4) + head(place, row) * stride(3) + token(row) * stride(2);
      visit(MaskRow{static_cast<const uint8_t*>(mask->data) + offset, stride(1), 0});
    }
    if (const auto& mask = args.packed_mask) {
      const Sequence& sequence = place.sequence;
      const int64_t skipped = mask->offsets ? Indices(mask->offsets)[place.batch] : 0;
      const int64_t width = skipped + sequence.cached + sequence.new_keys;
      const int64_t first = Indices(mask->starts)[place.batch] + token(row) * width + skipped;
      const int64_t stride = mask->values.stride(0);
      visit(MaskRow{static_cast<const uint8_t*>(mask->values.data) + first * stride, stride,
                    mask->ignore_cached ? sequence.cached : 0});
    }
  }

  // Calls clear(row) for each row of `tensor`, as nth_row() counts them, that is in no sequence.
  // `start` and `count` say which tokens are.
  template <class Clear>
  void for_each_unused_row(const cpu::Call& call, const Tensor& tensor, int Sequence::* start,
                           int Sequence::* count, Clear clear) const {
    const int64_t pitch = tensor.rank == 4 ? tensor.size(1) : 0;
    const int64_t tokens = tensor.size(0) * (tensor.rank == 4 ? pitch : 1);
    const int64_t heads = tensor.size(-2);
    std::vector<uint8_t> used(tokens);
    for (int b = 0; b < geometry.batch; ++b) {
      const Sequence found = sequence(b);
      std::fill_n(used.begin() + b * pitch + found.*start, found.*count, 1);
    }
    if (std::ranges::find(used, 0) == used.end()) return;
    for_each_row(call, tokens * heads, [&](int64_t row) {
      if (used[row / heads] == 0) clear(row);
    });
  }

  const AttentionArgs& args;
  const Geometry geometry;
  const float scale;
  const float k_scale;  // of the cache
  const float v_scale;

 private:
  static float value_of(const CacheScale& scale) {
    const float factor = scale.tensor ? *static_cast<const float*>(scale.tensor->data) : 1;
    return static_cast<float>(scale.value * factor);
  }

  [[nodiscard]] cpu::Row row_of(const Tensor& tensor, int batch, int token, int head) const {
    return args.q.rank == 4 ? cpu::row_at(tensor, {batch, token, head})
                            : cpu::row_at(tensor, {token, head});
  }

  static KeyRows cached_rows(const KvCache& cache, const Place& place, int key) {
    const int64_t page_size = cache.k.rank == 4 ? cache.k.size(1) : 1;
    Indices indices(cache.indices);
    int64_t slot = 0;
    if (cache.indices.rank == 2) {
      indices.data = cpu::row_at(cache.indices, {place.batch}).data;
      slot = indices[key / page_size] * page_size + key % page_size;
    } else {
      slot = indices[place.sequence.cache_start + key];
    }
    const auto row = [&](const Tensor& tensor) {
      return tensor.rank == 4
                 ? cpu::row_at(tensor, {slot / page_size, slot % page_size, place.kv_head})
                 : cpu::row_at(tensor, {slot, place.kv_head});
    };
    return {row(cache.k), row(cache.v)};
  }
};

}  // namespace HOPKERN_ISA
}  // namespace hopkern::attn
