#include "binding/entry.h"
#include "blocks/projection/entries.h"

namespace hopkern::binding {
namespace {

StoredWeight read_weight(const Record& in) {
  StoredWeight weight{.values = in.tensor("values"), .scale = in.optional_tensor("scale")};
  if (in.has("four_bits")) {
    const Record format = in.record("four_bits");
    weight.four_bits = {.levels = format.tensor("levels"),
                        .block = format.integer("block"),
                        .scale_levels = format.optional_tensor("scale_levels"),
                        .scale_scale = format.optional_tensor("scale_scale"),
                        .scale_block = format.integer("scale_block"),
                        .scale_offset = format.optional_tensor("scale_offset")};
  }
  return weight;
}

projection::Layers read_layers(const Record& in) {
  projection::Layers layers{.seed = in.optional_tensor("seed"),
                            .factors = in.optional_tensor("factors")};
  const std::vector<Record> linears = in.records("linears");
  layers.each.reserve(linears.size());
  for (const Record& linear : linears) {
    auto& adapters =
        layers.each.emplace_back(projection::Layer{read_weight(linear.record("weight"))}).adapters;
    for (const Record& each : linear.records("adapters")) {
      adapters.push_back({each.tensor("a"), each.tensor("b"), each.real("scale"),
                          each.real("dropout"), each.has("magnitude")});
    }
  }
  return layers;
}

std::optional<RmsNormArgs> read_norm(const Record& in) {
  if (!in.has("normed")) return std::nullopt;
  const Record layer = in.record("normed"), norm = layer.record("norm");
  return RmsNormArgs{.x = layer.tensor("x"),
                     .weight = norm.tensor("weight"),
                     .offset = norm.real("offset"),
                     .eps = norm.real("eps"),
                     .mask = layer.optional_tensor("mask"),
                     .grad_residual = layer.optional_tensor("grad_residual"),
                     .grad_weight = layer.optional_tensor("grad_weight")};
}

projection::Forward read_forward(const Record& in) {
  return {.layers = read_layers(in.record("layers")),
          .operand = in.tensor("operand"),
          .norm = read_norm(in),
          .bias = in.optional_tensor("bias"),
          .residual = in.optional_tensor("residual"),
          .is_swiglu = in.flag("is_swiglu"),
          .out = in.tensor("out"),
          .t = in.optional_tensor("t")};
}

}  // namespace

HOPKERN_OPERATOR(pack) {
  const Tensor out = call.output("out");
  call.run(out.device, pack, read_weight(in.record("weight")), out);
}

HOPKERN_OPERATOR(adapted_rows) {
  const projection::AdaptedRows args{read_layers(in.record("layers")), in.tensor("like"),
                                     in.optional_tensor("other"), in.tensor("out")};
  call.run(args.out.device, projection::adapted_rows, args);
}

HOPKERN_OPERATOR(projection) {
  const projection::Forward args = read_forward(in);
  call.run(args.operand.device, projection::forward, args);
}

HOPKERN_OPERATOR(projection_backward) {
  projection::Backward args{.layers = read_layers(in.record("layers")),
                            .operand = in.tensor("operand"),
                            .t = in.optional_tensor("t"),
                            .grad_y = in.tensor("grad_y"),
                            .addend = in.optional_tensor("addend"),
                            .gate_and_value = in.optional_tensor("gate_and_value"),
                            .norm = read_norm(in),
                            .grad_x = in.tensor("grad_x")};
  if (in.has("source")) args.source = read_forward(in.record("source"));
  for (const Record& each : in.records("gradients")) {
    args.gradients.push_back({each.tensor("a"), each.tensor("b")});
  }
  call.run(args.operand.device, projection::backward, args);
}

}  // namespace hopkern::binding
