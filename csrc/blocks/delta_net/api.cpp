#include "blocks/delta_net/entries.h"
#include "core/check.h"
#include "core/dispatch.h"

namespace hopkern::delta_net {
namespace {

void check_wide(const char* name, const Tensor& tensor, const Tensor& y, int64_t columns) {
  check_tensor(name, tensor, {y.dtype}, {y.size(0), kAnySize}, y.device);
  HOPKERN_REQUIRE(tensor.size(1) >= columns, name, " must have at least ", columns,
                  " columns, got ", tensor.size(1));
}

// As far as the views need. The operators check the rest.
void check_layer(const Layer& layer, const char* name, const Tensor& gated, Operand grad_y) {
  const Tensor& y = layer.y;
  check_rank("y", y, 2);
  check_tensor("conv", layer.conv, kFloating, {kAnySize, 1, kAnySize}, y.device);
  check_rank("a_log", layer.a_log, 1);
  check_rank("norm", layer.norm_weight, 1);
  const int64_t heads = layer.a_log.size(0), values = heads * layer.norm_weight.size(0);
  const int64_t channels = layer.conv.size(0), keys = channels - values;
  HOPKERN_REQUIRE(layer.key_size > 0 && keys > 0 && keys % (2 * layer.key_size) == 0,
                  "key_size must divide half of ", keys, " channels, got ", layer.key_size);
  HOPKERN_REQUIRE(layer.length > 0 && y.size(0) % layer.length == 0, "length must divide ",
                  y.size(0), " rows, got ", layer.length);
  check_wide("y", y, y, channels + values + 2 * heads);
  check_wide("mixed", layer.mixed, y, channels + values);
  check_wide(name, gated, y, values);
  if (grad_y.tensor) check_wide("grad_y", *grad_y.tensor, y, channels + values + 2 * heads);
}

template <class Pass>
void run_or_decline(const Context& context, const Pass& args) {
  Context throwing = context;
  throwing.declined = nullptr;
  try {
    dispatch(throwing, args.layer.y, args);
  } catch (const Unsupported& error) {
    decline(context, error.what());
  }
}

}  // namespace

void forward(const Context& context, const Forward& args) {
  check_layer(args.layer, "gated", args.gated, std::optional<Tensor>());
  run_or_decline(context, args);
}

void backward(const Context& context, const Backward& args) {
  check_layer(args.layer, "grad_gated", args.grad_gated, args.grad_y);
  if (args.grad_conv) check_same_shape("grad_conv", *args.grad_conv, args.layer.conv);
  run_or_decline(context, args);
}

}  // namespace hopkern::delta_net
