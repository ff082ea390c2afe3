#include "binding/entry.h"
#include "core/check.h"
#include "ops/attention/checks.h"

namespace hopkern::binding {
namespace {

KvCache read_cache(const Record& in) {
  return {.k = in.tensor({"k", "cache.k"}),
          .v = in.tensor({"v", "cache.v"}),
          .indices = in.tensor({"indices", "cache.indices"}),
          .rows = {in.optional_tensor({"starts", "cache.rows.starts"}),
                   in.optional_tensor({"lengths", "cache.rows.lengths"})},
          .k_scale = {in.real("k_scale"), in.optional_tensor("k_scale_tensor")},
          .v_scale = {in.real("v_scale"), in.optional_tensor("v_scale_tensor")}};
}

PackedMask read_packed_mask(const Record& in) {
  return {.values = in.tensor({"values", "packed_mask.values"}),
          .starts = in.tensor({"starts", "packed_mask.starts"}),
          .offsets = in.optional_tensor({"offsets", "packed_mask.offsets"}),
          .ignore_cached = in.flag("ignore_cached")};
}

void read_rows(const Record& in, AttentionArgs& args) {
  args.q_rows = {in.optional_tensor({"q_starts", "q_rows.starts"}),
                 in.optional_tensor({"q_lengths", "q_rows.lengths"})};
  args.k_rows = {in.optional_tensor({"k_starts", "k_rows.starts"}),
                 in.optional_tensor({"k_lengths", "k_rows.lengths"})};
  args.temperature_length = in.optional_integer("temperature_length");
  args.skip_cached = in.flag("skip_cached");
  args.skip_new = in.flag("skip_new");
}

AttentionArgs read_inputs(const Record& in) {
  AttentionArgs args;
  args.q = in.tensor("q");
  args.k = in.optional_tensor("k");
  args.v = in.optional_tensor("v");
  args.scale = in.optional_real("scale");
  args.softcap = in.optional_real("softcap");
  args.sinks = in.optional_tensor("sinks");
  args.causal = in.flag("causal");
  args.window_left = in.optional_integer({"window_left", "window"});
  args.window_right = in.optional_integer({"window_right", "window"});
  args.mask = in.optional_tensor("mask");
  if (in.has("rows")) read_rows(in.record("rows"), args);
  if (in.has("cache")) args.cache = read_cache(in.record("cache"));
  if (in.has("packed_mask")) args.packed_mask = read_packed_mask(in.record("packed_mask"));
  return args;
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

HOPKERN_OPERATOR(attention) {
  AttentionArgs args = read_inputs(in);
  if (!call.has_outputs()) return call.run(args.q.device, check_attention_inputs, args);
  args.out = call.out.tensor("out");
  args.lse = call.out.optional_tensor("lse");
  args.clear_unused_rows = call.outputs_are_new;
  call.run(args.q.device, attention, args);
}

HOPKERN_OPERATOR(attention_backward) {
  AttentionArgs args = read_inputs(in.record("attention"));
  args.out = in.tensor("out");
  args.lse = in.tensor("lse");
  call.run(args.q.device, attention_backward, args,
           AttentionGradients{.out = in.tensor("grad_out"),
                              .lse = in.optional_tensor("grad_lse"),
                              .q = call.output("q"),
                              .k = call.output("k"),
                              .v = call.output("v"),
                              .sinks = call.out.optional_tensor("sinks")});
}

// From [batch, tokens, q k v] to [batch, tokens, heads side by side]. In Python, these views take
// about as long as the call.
HOPKERN_OPERATOR(qkv_attention) {
  const Tensor qkv = in.tensor("qkv");
  const int64_t heads = in.integer("heads");
  AttentionArgs args;
  args.q = heads_of(qkv, heads, 0, 3);
  args.k = heads_of(qkv, heads, 1, 3);
  args.v = heads_of(qkv, heads, 2, 3);
  args.out = heads_of(call.output("out"), heads, 0, 1);
  call.run(qkv.device, attention, args);
}

HOPKERN_OPERATOR(merge_attention) {
  const PartialAttention a{in.tensor("out_a"), in.tensor("lse_a")};
  const PartialAttention b{in.tensor("out_b"), in.tensor("lse_b")};
  if (!call.has_outputs()) return attn::check_merge_inputs(a, b);
  call.run(a.out.device, merge_attention, a, b,
           PartialAttention{call.output("out"), call.output("lse")});
}

HOPKERN_OPERATOR(merge_attention_backward) {
  const Record parts = in.record("parts");
  const PartialAttention a{parts.tensor("out_a"), parts.tensor("lse_a")};
  const PartialAttention b{parts.tensor("out_b"), parts.tensor("lse_b")};
  call.run(a.out.device, merge_attention_backward, a, b,
           MergeGradients{.merged = {in.tensor("grad_out"), in.tensor("grad_lse")},
                          .a = {call.output("out_a"), call.output("lse_a")},
                          .b = {call.output("out_b"), call.output("lse_b")}});
}

}  // namespace hopkern::binding
