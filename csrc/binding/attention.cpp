#include "hopkern/attention.h"

#include "binding/arguments.h"
#include "core/check.h"

namespace hopkern::binding {
namespace {

Sequences read_rows(Arguments& in, const char* starts, const char* lengths) {
  return {.starts = in.optional_tensor(starts), .lengths = in.optional_tensor(lengths)};
}

CacheScale read_scale(Arguments& in, const char* name) {
  return {.value = in.real(name), .tensor = in.optional_tensor(name)};
}

KvCache read_cache(Arguments& in) {
  return {.k = in.tensor("cache.k"),
          .v = in.tensor("cache.v"),
          .indices = in.tensor("cache.indices"),
          .rows = read_rows(in, "cache.rows.starts", "cache.rows.lengths"),
          .k_scale = read_scale(in, "cache.k_scale"),
          .v_scale = read_scale(in, "cache.v_scale")};
}

PackedMask read_packed_mask(Arguments& in) {
  return {.values = in.tensor("packed_mask.values"),
          .starts = in.tensor("packed_mask.starts"),
          .offsets = in.optional_tensor("packed_mask.offsets"),
          .ignore_cached = in.flag("packed_mask.ignore_cached")};
}

// One of the equal parts of the last dimension, as [heads, head size].
Tensor heads_of(Tensor tensor, int64_t heads, int64_t part, int64_t parts) {
  HOPKERN_REQUIRE(tensor.rank == 3 && heads > 0 && tensor.size(2) % (parts * heads) == 0,
                  "num_heads must divide a third of qkv's last dimension, got ", heads);
  const int64_t size = tensor.size(2) / (parts * heads);
  const int64_t stride = tensor.stride(2);
  tensor.data =
      static_cast<char*>(tensor.data) + part * heads * size * stride * size_of(tensor.dtype);
  tensor.rank = 4;
  tensor.shape = {tensor.shape[0], tensor.shape[1], heads, size};
  tensor.strides = {tensor.strides[0], tensor.strides[1], size * stride, stride};
  return tensor;
}

}  // namespace

// A flag comes before each optional group of arguments, and says whether it follows.
HOPKERN_OPERATOR(attention) {
  AttentionArgs args;
  args.q = in.tensor("q");
  args.k = in.optional_tensor("k");
  args.v = in.optional_tensor("v");
  args.scale = in.optional_real("scale");
  args.softcap = in.optional_real("softcap");
  args.sinks = in.optional_tensor("sinks");
  args.causal = in.flag("causal");
  args.window_left = in.optional_integer("window");
  args.window_right = in.optional_integer("window");
  args.mask = in.optional_tensor("mask");
  args.out = in.tensor("out");
  args.lse = in.optional_tensor("lse");
  if (in.flag("is_ragged")) {
    args.q_rows = read_rows(in, "q_rows.starts", "q_rows.lengths");
    args.k_rows = read_rows(in, "k_rows.starts", "k_rows.lengths");
    args.temperature_length = in.optional_integer("temperature_length");
    args.skip_cached = in.flag("skip_cached");
    args.skip_new = in.flag("skip_new");
    if (in.flag("has_cache")) args.cache = read_cache(in);
    if (in.flag("has_packed_mask")) args.packed_mask = read_packed_mask(in);
  }
  attention(in.context(), args);
}

// From [batch, tokens, q k v] to [batch, tokens, heads side by side]. In Python, these views take
// about as long as the call.
HOPKERN_OPERATOR(packed_attention) {
  const Tensor qkv = in.tensor("qkv");
  const int64_t heads = in.integer("num_heads");
  AttentionArgs args;
  args.q = heads_of(qkv, heads, 0, 3);
  args.k = heads_of(qkv, heads, 1, 3);
  args.v = heads_of(qkv, heads, 2, 3);
  args.out = heads_of(in.tensor("out"), heads, 0, 1);
  attention(in.context(), args);
}

HOPKERN_OPERATOR(merge_attention) {
  const PartialAttention a{in.tensor("a.out"), in.tensor("a.lse")};
  const PartialAttention b{in.tensor("b.out"), in.tensor("b.lse")};
  const PartialAttention merged{in.tensor("merged.out"), in.tensor("merged.lse")};
  merge_attention(in.context(), a, b, merged);
}

}  // namespace hopkern::binding
