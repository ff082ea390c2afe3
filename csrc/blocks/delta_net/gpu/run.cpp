#include "blocks/delta_net/entries.h"
#include "core/views.h"
#include "gpu/call.h"
#include "hopkern/delta_rule.h"
#include "ops/conv/entries.h"
#include "ops/norm/entries.h"

namespace hopkern::delta_net {
namespace {

// Dimension `dim` as `count` runs of `size`.
Tensor split(const Tensor& tensor, int dim, int64_t count, int64_t size) {
  Tensor view = tensor;
  for (int i = view.rank++; i > dim; --i) {
    view.shape[i] = view.shape[i - 1];
    view.strides[i] = view.strides[i - 1];
  }
  view.shape[dim] = count;
  view.shape[dim + 1] = size;
  view.strides[dim] *= size;
  return view;
}

Tensor taps_of(Tensor conv) {
  conv.rank = 2;
  conv.shape[1] = conv.shape[2];
  conv.strides[1] = conv.strides[2];
  return conv;
}

// The operators' views of the layer's matrices, and of their gradients.
struct Views {
  explicit Views(const Layer& given)
      : layer(given),
        heads(layer.a_log.size(0)),
        value_size(layer.norm_weight.size(0)),
        channels(layer.conv.size(0)),
        values(heads * value_size),
        keys((channels - values) / 2) {}

  [[nodiscard]] Tensor qkv(const Tensor& y) const { return narrowed(y, 1, 0, channels); }

  [[nodiscard]] Tensor value_heads(const Tensor& matrix, int64_t first = 0) const {
    return split(narrowed(matrix, 1, first, values), 1, heads, value_size);
  }

  [[nodiscard]] Tensor batched(const Tensor& rows) const {
    const int64_t length = layer.offsets ? rows.size(0) : layer.length;
    return split(rows, 0, rows.size(0) / length, length);
  }

  [[nodiscard]] DeltaRuleInputs rule(const Tensor& mixed, const Tensor& y, const Tensor& a_log,
                                     const Tensor& dt_bias) const {
    const auto key_heads = [&](int64_t first) {
      return batched(
          split(narrowed(mixed, 1, first, keys), 1, keys / layer.key_size, layer.key_size));
    };
    return {.q = key_heads(0),
            .k = key_heads(keys),
            .v = batched(value_heads(mixed, 2 * keys)),
            .g = batched(narrowed(y, 1, channels + values, heads)),
            .beta = batched(narrowed(y, 1, channels + values + heads, heads)),
            .a_log = a_log,
            .dt_bias = dt_bias};
  }

  [[nodiscard]] DeltaRuleInputs rule() const {
    return rule(layer.mixed, layer.y, layer.a_log, layer.dt_bias);
  }

  [[nodiscard]] DeltaRuleOptions options() const {
    return {.cu_seqlens = layer.offsets,
            .normalize_qk = true,
            .sigmoid_beta = true,
            .kept_states = layer.kept_states};
  }

  [[nodiscard]] CausalConvArgs conv(const Tensor& out) const {
    return {qkv(layer.y), taps_of(layer.conv), layer.length, layer.positions, qkv(out)};
  }

  [[nodiscard]] RmsNormArgs norm(const Tensor& out) const {
    return {.x = value_heads(layer.mixed, channels),
            .weight = layer.norm_weight,
            .offset = layer.norm_offset,
            .eps = layer.eps,
            .gate = value_heads(layer.y, channels),
            .out = value_heads(out)};
  }

  const Layer& layer;
  int64_t heads, value_size, channels, values, keys;
};

}  // namespace

void run(gpu::Target /*target*/, const Context& context, const Forward& args) {
  const Layer& layer = args.layer;
  const Views views(layer);
  causal_conv(context, views.conv(layer.mixed));
  gated_delta_rule(context, views.rule(), views.options(),
                   views.batched(views.value_heads(layer.mixed, views.channels)));
  rms_norm(context, views.norm(args.gated));
}

void run(gpu::Target /*target*/, const Context& context, const Backward& args) {
  const Layer& layer = args.layer;
  const Views views(layer);
  gpu::Call call(context, layer.y.device);

  const Tensor grad_out = args.grad_norm ? call.scratch_like(args.grad_gated) : args.grad_gated;
  RmsNormArgs norm = views.norm(grad_out);
  norm.grad_out = views.value_heads(args.grad_gated);
  norm.grad_gate = views.value_heads(args.grad_y, views.channels);
  norm.grad_weight = args.grad_norm;
  rms_norm(context, norm);

  const Tensor grad_mixed = call.scratch_like(views.qkv(layer.y));
  const auto given_or_spare = [&](const std::optional<Tensor>& given, const Tensor& like) {
    return given ? *given : call.scratch_like(like);
  };
  gated_delta_rule_backward(
      context, views.rule(), views.options(), views.batched(norm.out), std::nullopt,
      views.rule(grad_mixed, args.grad_y, given_or_spare(args.grad_a_log, layer.a_log),
                 given_or_spare(args.grad_dt_bias, layer.dt_bias)));

  CausalConvArgs conv = views.conv(args.grad_y);
  conv.grad_out = grad_mixed;
  if (args.grad_conv) conv.grad_weight = taps_of(*args.grad_conv);
  causal_conv(context, conv);
}

}  // namespace hopkern::delta_net
