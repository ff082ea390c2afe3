#include "ops/attention/checks.h"

#include <array>
#include <cmath>
#include <limits>

#include "core/check.h"

namespace hopkern::attn {
namespace {

void check_matches(const char* name, const Tensor& tensor, const Tensor& like) {
  check_dtype(name, tensor, {like.dtype});
  check_device(name, tensor, like.device);
}

// `tensor`, as a description of a shape with another last dimension.
Tensor with_last_size(Tensor tensor, int64_t size) {
  tensor.shape[tensor.rank - 1] = size;
  return tensor;
}

void check_lse(const char* name, const Tensor& lse, Tensor out) {
  check_dtype(name, lse, {DType::kFloat32});
  check_device(name, lse, out.device);
  --out.rank;
  check_same_shape(name, lse, out);
}

void check_index_tensor(const char* name, const Tensor& tensor, int rank, Device device) {
  check_indices(name, tensor, device);
  check_rank(name, tensor, rank);
}

// One entry for each sequence, or one more where `extra` allows it.
void check_per_sequence(const char* name, const Tensor& tensor, int64_t batch, Device device,
                        bool extra = false) {
  check_index_tensor(name, tensor, 1, device);
  if (!extra || tensor.size(0) != batch + 1) check_shape(name, tensor, {batch});
}

void check_offsets(const char* name, const Tensor& tensor, int64_t batch, Device device) {
  check_per_sequence(name, tensor, batch + 1, device);
}

void check_packed_rows(const char* starts, const char* lengths, const Sequences& rows,
                       int64_t batch, Device device) {
  if (!rows.starts) fail<ValueError>(starts, " must be given for packed tensors, got none");
  if (rows.lengths) {
    check_per_sequence(lengths, *rows.lengths, batch, device);
    check_per_sequence(starts, *rows.starts, batch, device, /*extra=*/true);
  } else {
    check_offsets(starts, *rows.starts, batch, device);
  }
}

// Returns the number of sequences.
int64_t check_queries(const AttentionArgs& args) {
  const Tensor& q = args.q;
  const Sequences& rows = args.q_rows;
  check_floating("q", q, q.device);
  const bool packed = rows.starts || rows.lengths;
  HOPKERN_REQUIRE(q.rank == (packed ? 3 : 4), "q must have shape [",
                  packed ? "tokens" : "batch, tokens", ", heads, head size], got ", shape_of(q));
  HOPKERN_REQUIRE(q.size(-1) > 0, "q must have a head size of at least 1, got shape ", shape_of(q));
  if (!packed) return q.size(0);

  const char* counted = rows.lengths ? "q_rows.lengths" : "q_rows.starts";
  const Tensor counts = rows.lengths.value_or(rows.starts.value_or(q));
  check_index_tensor(counted, counts, 1, q.device);
  const int64_t batch = counts.size(0) - (rows.lengths ? 0 : 1);
  HOPKERN_REQUIRE(batch >= 0, counted, " must have at least one entry, got none");
  check_packed_rows("q_rows.starts", "q_rows.lengths", rows, batch, q.device);
  return batch;
}

void check_kv_heads(const char* name, const Tensor& keys, const Tensor& q) {
  const int64_t heads = q.size(-2);
  const int64_t kv_heads = keys.size(-2);
  HOPKERN_REQUIRE(kv_heads > 0 ? heads % kv_heads == 0 : heads == 0, name,
                  " must have a number of heads that divides the ", heads, " query heads, got ",
                  kv_heads);
  HOPKERN_REQUIRE(keys.size(-1) == q.size(-1), name, " must have the queries' head size, ",
                  q.size(-1), ", got ", keys.size(-1));
}

void check_new_keys(const AttentionArgs& args, const Tensor& k, const Tensor& v, int64_t batch) {
  const Tensor& q = args.q;
  check_matches("k", k, q);
  check_matches("v", v, q);
  if (q.rank == 4) {
    check_shape("k", k, {batch, kAnySize, kAnySize, kAnySize});
    HOPKERN_REQUIRE(!args.k_rows.starts, "k_rows.starts must be absent for dense tensors");
    if (args.k_rows.lengths) {
      check_per_sequence("k_rows.lengths", *args.k_rows.lengths, batch, q.device);
    }
  } else {
    check_rank("k", k, 3);
    check_packed_rows("k_rows.starts", "k_rows.lengths", args.k_rows, batch, q.device);
  }
  check_kv_heads("k", k, q);
  check_same_shape("v", v, with_last_size(k, kAnySize));
}

void check_finite(const char* name, double value) {
  HOPKERN_REQUIRE(std::abs(value) <= std::numeric_limits<float>::max(), name,
                  " must be finite in float32, got ", value);
}

void check_cache_scale(const char* name, const CacheScale& scale, Device device) {
  check_finite(name, scale.value);
  if (!scale.tensor) return;
  check_dtype(name, *scale.tensor, {DType::kFloat32});
  check_device(name, *scale.tensor, device);
  HOPKERN_REQUIRE(scale.tensor->numel() == 1, name, " must have one element, got shape ",
                  shape_of(*scale.tensor));
}

void check_cache(const AttentionArgs& args, const KvCache& cache, int64_t batch) {
  const Tensor& q = args.q;
  check_dtype("cache.k", cache.k, {q.dtype, DType::kFloat8E4M3, DType::kFloat8E5M2});
  check_device("cache.k", cache.k, q.device);
  HOPKERN_REQUIRE(cache.k.rank == 3 || cache.k.rank == 4,
                  "cache.k must have shape [slots, heads, head size] or "
                  "[pages, page size, heads, head size], got ",
                  shape_of(cache.k));
  check_kv_heads("cache.k", cache.k, q);
  HOPKERN_REQUIRE(!args.k || args.k->size(-2) == cache.k.size(-2), "cache.k must have the ",
                  args.k.value_or(q).size(-2), " heads of the new keys, got ", cache.k.size(-2));
  check_matches("cache.v", cache.v, cache.k);
  check_same_shape("cache.v", cache.v,
                   with_last_size(cache.k, args.v ? args.v->size(-1) : kAnySize));

  const bool is_table = !cache.rows.starts;
  check_index_tensor("cache.indices", cache.indices, is_table ? 2 : 1, q.device);
  if (is_table) {
    check_shape("cache.indices", cache.indices, {batch, kAnySize});
    if (!cache.rows.lengths)
      fail<ValueError>("cache.rows.lengths must be given with a block table");
    check_per_sequence("cache.rows.lengths", *cache.rows.lengths, batch, q.device);
  } else {
    check_packed_rows("cache.rows.starts", "cache.rows.lengths", cache.rows, batch, q.device);
  }
  check_cache_scale("cache.k_scale", cache.k_scale, q.device);
  check_cache_scale("cache.v_scale", cache.v_scale, q.device);
}

void check_keys(const AttentionArgs& args, int64_t batch) {
  HOPKERN_REQUIRE(args.k.has_value() == args.v.has_value(), args.k ? "v" : "k",
                  " must be given, because keys and values come together, got none");
  if (args.k && args.v) check_new_keys(args, *args.k, *args.v, batch);
  if (args.cache) return check_cache(args, *args.cache, batch);
  HOPKERN_REQUIRE(args.k, "k must be given where there is no cache, got none");
}

void check_scores(const AttentionArgs& args) {
  if (args.scale) check_finite("scale", *args.scale);
  if (args.softcap) {
    check_finite("softcap", *args.softcap);
    HOPKERN_REQUIRE(*args.softcap >= std::numeric_limits<float>::min(),
                    "softcap must be positive, got ", *args.softcap);
  }
  if (args.temperature_length) {
    HOPKERN_REQUIRE(*args.temperature_length > 1, "temperature_length must be at least 2, got ",
                    *args.temperature_length);
  }
  if (args.sinks) {
    check_dtype("sinks", *args.sinks, {DType::kFloat32, args.q.dtype});
    check_device("sinks", *args.sinks, args.q.device);
    check_shape("sinks", *args.sinks, {args.q.size(-2)});
  }
}

void check_dense_mask(const AttentionArgs& args, const Tensor& mask) {
  const Tensor& q = args.q;
  if (q.rank != 4 || args.cache || !args.k) {
    fail<ValueError>("mask must be packed where the tensors are packed or there is a cache");
  }
  check_dtype("mask", mask, {DType::kBool});
  check_device("mask", mask, q.device);
  const std::array full{q.size(0), q.size(2), q.size(1), args.k->size(1)};
  bool fits = mask.rank <= 4;
  for (int back = 1; fits && back <= mask.rank; ++back) {
    fits = mask.size(-back) == 1 || mask.size(-back) == full.at(4 - back);
  }
  HOPKERN_REQUIRE(fits, "mask must broadcast to ", Shape{full}, ", got shape ", shape_of(mask));
}

void check_packed_mask(const PackedMask& mask, int64_t batch, Device device) {
  check_dtype("packed_mask.values", mask.values, {DType::kBool, DType::kUInt8});
  check_device("packed_mask.values", mask.values, device);
  check_rank("packed_mask.values", mask.values, 1);
  check_per_sequence("packed_mask.starts", mask.starts, batch, device, /*extra=*/true);
  if (mask.offsets) check_per_sequence("packed_mask.offsets", *mask.offsets, batch, device);
}

void check_visibility(const AttentionArgs& args, int64_t batch) {
  for (const auto& bound : {args.window_left, args.window_right}) {
    HOPKERN_REQUIRE(bound.value_or(0) >= 0, "window must have no negative bound, got ",
                    bound.value_or(0));
  }
  if (args.mask) check_dense_mask(args, *args.mask);
  if (args.packed_mask) check_packed_mask(*args.packed_mask, batch, args.q.device);
}

}  // namespace

void check_inputs(const AttentionArgs& args) {
  const int64_t batch = check_queries(args);
  check_keys(args, batch);
  check_scores(args);
  check_visibility(args, batch);
}

void check_outputs(const AttentionArgs& args) {
  const int64_t value_size = args.v ? args.v->size(-1) : args.cache ? args.cache->v.size(-1) : 0;
  check_like("out", args.out, with_last_size(args.q, value_size));
  if (args.lse) check_lse("lse", *args.lse, args.out);
  const auto check_apart = [&](std::initializer_list<Operand> inputs) {
    check_writable({{"out", args.out}, {"lse", args.lse}}, inputs);
  };
  check_apart({args.q, args.k, args.v, args.sinks, args.mask, args.q_rows.starts,
               args.q_rows.lengths, args.k_rows.starts, args.k_rows.lengths});
  if (const auto& cache = args.cache) {
    check_apart({cache->k, cache->v, cache->indices, cache->rows.starts, cache->rows.lengths,
                 cache->k_scale.tensor, cache->v_scale.tensor});
  }
  if (const auto& mask = args.packed_mask) check_apart({mask->values, mask->starts, mask->offsets});
}

void check_gradients(const AttentionArgs& args, const AttentionGradients& gradients) {
  if (args.cache || !args.k || !args.v) {
    fail<ValueError>("cache must be absent: attention over a cache has no gradient");
  }
  if (!args.lse) fail<ValueError>("lse must hold the forward pass's, got none");
  check_like("out", args.out, with_last_size(args.q, args.v->size(-1)));
  check_lse("lse", *args.lse, args.out);
  check_like("gradients.out", gradients.out, args.out);
  if (gradients.lse) check_lse("gradients.lse", *gradients.lse, args.out);
  check_like("gradients.q", gradients.q, args.q);
  check_like("gradients.k", gradients.k, *args.k);
  check_like("gradients.v", gradients.v, *args.v);
  if (gradients.sinks) {
    HOPKERN_REQUIRE(args.sinks, "gradients.sinks must be absent where there are no sinks");
    check_dtype("gradients.sinks", *gradients.sinks, {DType::kFloat32});
    check_device("gradients.sinks", *gradients.sinks, args.q.device);
    check_shape("gradients.sinks", *gradients.sinks, {args.q.size(-2)});
  }
  const auto check_apart = [&](std::initializer_list<Operand> inputs) {
    check_writable({{"gradients.q", gradients.q},
                    {"gradients.k", gradients.k},
                    {"gradients.v", gradients.v},
                    {"gradients.sinks", gradients.sinks}},
                   inputs);
  };
  check_apart({args.q, args.k, args.v, args.sinks, args.mask, args.q_rows.starts,
               args.q_rows.lengths, args.k_rows.starts, args.k_rows.lengths, args.out, args.lse,
               gradients.out, gradients.lse});
  if (const auto& mask = args.packed_mask) check_apart({mask->values, mask->starts, mask->offsets});
}

void check_merge_inputs(const PartialAttention& a, const PartialAttention& b) {
  check_floating("a.out", a.out, a.out.device);
  HOPKERN_REQUIRE(a.out.rank > 0, "a.out must have at least one dimension, got none");
  check_lse("a.lse", a.lse, a.out);
  check_like("b.out", b.out, a.out);
  check_lse("b.lse", b.lse, a.out);
}

void check_merge_outputs(const PartialAttention& a, const PartialAttention& b,
                         const PartialAttention& merged) {
  check_like("merged.out", merged.out, a.out);
  check_lse("merged.lse", merged.lse, a.out);
  check_writable({{"merged.out", merged.out}, {"merged.lse", merged.lse}}, {},
                 {a.out, a.lse, b.out, b.lse});
}

void check_merge_gradients(const PartialAttention& a, const PartialAttention& b,
                           const MergeGradients& gradients) {
  const auto& [given, grad_a, grad_b] = gradients;
  check_like("gradients.merged.out", given.out, a.out);
  check_lse("gradients.merged.lse", given.lse, a.out);
  check_like("gradients.a.out", grad_a.out, a.out);
  check_lse("gradients.a.lse", grad_a.lse, a.out);
  check_like("gradients.b.out", grad_b.out, a.out);
  check_lse("gradients.b.lse", grad_b.lse, a.out);
  check_writable({{"gradients.a.out", grad_a.out},
                  {"gradients.a.lse", grad_a.lse},
                  {"gradients.b.out", grad_b.out},
                  {"gradients.b.lse", grad_b.lse}},
                 {a.out, a.lse, b.out, b.lse, given.out, given.lse});
}

}  // namespace hopkern::attn
