#include "binding/entry.h"
#include "blocks/delta_net/entries.h"

namespace hopkern::binding {
namespace {

delta_net::Layer read_layer(const Record& in) {
  const Record layer = in.record("layer"), norm = layer.record("norm");
  const Record saved = in.record("saved");
  return {.y = saved.tensor("y"),
          .conv = layer.tensor("conv"),
          .a_log = layer.tensor("a_log"),
          .dt_bias = layer.tensor("dt_bias"),
          .norm_weight = norm.tensor("weight"),
          .norm_offset = norm.real("offset"),
          .eps = norm.real("eps"),
          .key_size = layer.integer("key_size"),
          .length = layer.integer("length"),
          .offsets = layer.optional_tensor("offsets"),
          .positions = layer.optional_tensor("positions"),
          .mixed = saved.tensor("mixed"),
          .kept_states = saved.optional_tensor("kept_states")};
}

}  // namespace

HOPKERN_OPERATOR(delta_net) {
  const delta_net::Forward args{read_layer(in), in.tensor("gated")};
  call.run(args.gated.device, delta_net::forward, args);
}

HOPKERN_OPERATOR(delta_net_backward) {
  const delta_net::Backward args{.layer = read_layer(in),
                                 .grad_gated = in.tensor("grad_gated"),
                                 .grad_y = in.tensor("grad_y"),
                                 .grad_a_log = in.optional_tensor("grad_a_log"),
                                 .grad_dt_bias = in.optional_tensor("grad_dt_bias"),
                                 .grad_conv = in.optional_tensor("grad_conv"),
                                 .grad_norm = in.optional_tensor("grad_norm")};
  call.run(args.grad_y.device, delta_net::backward, args);
}

}  // namespace hopkern::binding
