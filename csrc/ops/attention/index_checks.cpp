// The checks of index data that checks.h declares.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"
#include "gpu/device.h"
#include "ops/attention/checks.h"
#include "ops/attention/geometry.h"

namespace hopkern::attn {
namespace {

using Values = std::vector<int64_t>;

struct Span {
  int64_t start = 0;
  int64_t length = 0;
};
using Spans = std::vector<Span>;  // one for each sequence

Values read(const Context& context, const Tensor& tensor) {
  return gpu::indices_to_check(context, tensor).value_or(Values{});
}

void check_between(const char* name, int64_t index, int64_t value, int64_t low, int64_t high) {
  HOPKERN_REQUIRE(low <= value && value <= high, name, " must be between ", low, " and ", high,
                  " at index ", index, ", got ", value);
}

// Sequences within `limit` rows. Dense ones each have their own rows, and start at 0.
Spans checked_spans(const Context& context, const char* starts_name, const char* lengths_name,
                    const Sequences& rows, int64_t batch, int64_t limit) {
  const Values starts = rows.starts ? read(context, *rows.starts) : Values(batch, 0);
  const Values lengths = rows.lengths ? read(context, *rows.lengths) : Values(batch, limit);
  Spans spans;
  for (int64_t b = 0; b < batch; ++b) {
    check_between(starts_name, b, starts[b], 0, limit);
    if (rows.starts && !rows.lengths) {
      check_between(starts_name, b + 1, starts[b + 1], starts[b], limit);
      spans.push_back({starts[b], starts[b + 1] - starts[b]});
    } else {
      check_between(lengths_name, b, lengths[b], 0, limit - starts[b]);
      spans.push_back({starts[b], lengths[b]});
    }
  }
  return spans;
}

// Two sequences would write the same row.
void check_disjoint(const char* name, Spans spans) {
  std::erase_if(spans, [](const Span& span) { return span.length == 0; });
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.start < b.start; });
  for (size_t i = 1; i < spans.size(); ++i) {
    HOPKERN_REQUIRE(spans[i - 1].start + spans[i - 1].length <= spans[i].start, name,
                    " must keep the sequences apart, got two that share row ", spans[i].start);
  }
}

// Entries of the indices that no sequence uses may hold anything.
Spans checked_cache(const Context& context, const KvCache& cache, int64_t batch, bool is_read) {
  const int64_t page_size = cache.k.rank == 4 ? cache.k.size(1) : 1;
  const bool is_table = cache.indices.rank == 2;
  const int64_t width = cache.indices.size(-1);
  Spans spans = checked_spans(context, "cache.rows.starts", "cache.rows.lengths", cache.rows, batch,
                              is_table ? width * page_size : width);
  if (!is_read) return spans;

  const Values indices = read(context, cache.indices);
  const int64_t choices = cache.k.size(0) * (is_table ? 1 : page_size);
  for (int64_t b = 0; b < batch; ++b) {
    const auto [start, length] = spans[b];
    const int64_t first = is_table ? b * width : start;
    const int64_t count = is_table && length > 0 ? ceil_div(length, page_size) : length;
    for (int64_t i = first; i < first + count; ++i) {
      check_between("cache.indices", i, indices[i], 0, choices - 1);
    }
  }
  return spans;
}

void check_mask_extents(const Context& context, const PackedMask& mask, const Spans& queries,
                        const Values& key_counts) {
  const Values starts = read(context, mask.starts);
  const Values offsets = mask.offsets ? read(context, *mask.offsets) : Values(queries.size(), 0);
  const int64_t size = mask.values.size(0);
  for (int64_t b = 0; std::cmp_less(b, queries.size()); ++b) {
    const int64_t rows = queries[b].length;
    if (rows == 0) continue;
    check_between("packed_mask.starts", b, starts[b], 0, size);
    check_between("packed_mask.offsets", b, offsets[b], 0, size);
    const int64_t columns = offsets[b] + key_counts[b];
    HOPKERN_REQUIRE(columns <= (size - starts[b]) / rows, "packed_mask.values must hold ", rows,
                    " rows of ", columns, " for sequence ", b, " from element ", starts[b],
                    ", got ", size, " elements in all");
  }
}

// Any one of the call's index tensors, or null.
const Tensor* some_index_tensor(const AttentionArgs& args) {
  if (args.q_rows.starts) return &*args.q_rows.starts;
  if (args.k && args.k_rows.lengths) return &*args.k_rows.lengths;
  if (args.cache) return &args.cache->indices;
  return args.packed_mask ? &args.packed_mask->starts : nullptr;
}

}  // namespace

void check_index_data(const Context& context, const AttentionArgs& args) {
  const Tensor* probe = some_index_tensor(args);
  if (probe == nullptr || !gpu::indices_to_check(context, *probe)) return;

  const int64_t batch = count_sequences(args);
  const Spans queries = checked_spans(context, "q_rows.starts", "q_rows.lengths", args.q_rows,
                                      batch, args.q.size(-3));
  if (args.q_rows.lengths) check_disjoint("q_rows.starts", queries);

  Values key_counts(batch, 0);
  const auto count = [&](const Spans& keys) {
    for (int64_t b = 0; b < batch; ++b) key_counts[b] += keys[b].length;
  };
  if (args.k) {
    count(checked_spans(context, "k_rows.starts", "k_rows.lengths", args.k_rows, batch,
                        args.k->size(-3)));
  }
  if (args.cache) count(checked_cache(context, *args.cache, batch, !args.skip_cached));
  if (args.packed_mask) check_mask_extents(context, *args.packed_mask, queries, key_counts);
}

void check_keys_apart(const Context& context, const AttentionArgs& args) {
  const Sequences& rows = args.k_rows;
  if (!args.k || !rows.starts || !rows.lengths || !gpu::indices_to_check(context, *rows.starts)) {
    return;
  }
  check_disjoint("k_rows.starts", checked_spans(context, "k_rows.starts", "k_rows.lengths", rows,
                                                count_sequences(args), args.k->size(0)));
}

}  // namespace hopkern::attn
