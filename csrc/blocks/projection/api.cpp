#include "blocks/projection/entries.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "core/layout.h"
#include "ops/adapters/entries.h"

namespace hopkern::projection {
namespace {

using enum DType;

void check_wide(const char* name, const Tensor& tensor, const Tensor& x, int64_t columns,
                bool may_be_fp32 = false) {
  check_tensor(name, tensor, {x.dtype, may_be_fp32 ? kFloat32 : x.dtype}, {x.size(0), kAnySize},
               x.device);
  HOPKERN_REQUIRE(tensor.size(1) >= columns, name, " must have at least ", columns,
                  " columns, got ", tensor.size(1));
}

void check_layers(const Layers& layers, const Tensor& x) {
  check_tensor("operand", x, kFloating, {kAnySize, kAnySize}, x.device);
  HOPKERN_REQUIRE(!layers.each.empty(), "linears must not be empty");
  check_rank("weight", layers.each[0].weight.values, 2);
  for (const auto& [weight, adapters] : layers.each) {
    check_stored(weight, layers.width(), x);
    for (const auto& [a, b, scale, dropout, is_rescaled] : adapters) {
      check_tensor("a", a, {x.dtype, kFloat32}, {kAnySize, layers.width()}, x.device);
      check_tensor("b", b, {x.dtype, kFloat32}, {weight.values.size(0), a.size(0)}, x.device);
      HOPKERN_REQUIRE(dropout >= 0 && dropout <= 1, "dropout must be from 0 to 1, got ", dropout);
      HOPKERN_REQUIRE(dropout == 0 || layers.seed, "seed must be given with dropout");
    }
  }
  check_tensor("seed", layers.seed, {kInt64}, {1}, x.device);
  check_tensor("factors", layers.factors, {kFloat32}, {layers.outputs()}, x.device);
}

void check_forward(const Forward& args) {
  const auto& [layers, x, norm, bias, residual, is_swiglu, out, t] = args;
  check_layers(layers, x);
  check_wide("operand", x, x, layers.width() + layers.ranks());
  check_wide("out", out, x, layers.outputs() / (is_swiglu ? 2 : 1), residual.has_value());
  check_tensor("bias", bias, {kFloat32}, {layers.outputs()}, x.device);
  check_tensor("t", t, {x.dtype}, {x.size(0), layers.ranks()}, x.device);
  check_writable({{"operand", x}, {"t", t}, {"out", out}}, {bias});
}

}  // namespace

int64_t Layers::outputs() const {
  int64_t count = 0;
  for (const Layer& layer : each) count += layer.weight.values.size(0);
  return count;
}

int64_t Layers::ranks() const {
  int64_t count = 0;
  for (const Layer& layer : each) {
    for (const Adapter& adapter : layer.adapters) {
      count += round_up(adapter.a.size(0), adapters::kRankStep);
    }
  }
  return count;
}

void adapted_rows(const Context& context, const AdaptedRows& args) {
  const auto& [layers, like, other, out] = args;
  check_layers(layers, like);
  HOPKERN_REQUIRE(layers.ranks() > 0 && !layers.factors,
                  "layers must have adapters and no factors");
  check_tensor("other", other, {kFloat32}, {layers.outputs(), layers.width()}, like.device);
  check_tensor("out", out, {kFloat32}, {layers.outputs()}, like.device);
  dispatch(context, like, args);
}

void forward(const Context& context, const Forward& args) {
  check_forward(args);
  dispatch(context, args.operand, args);
}

void backward(const Context& context, const Backward& args) {
  const auto& [layers, x, t, grad_y, addend, gate_and_value, source, norm, grad_x, gradients] =
      args;
  check_layers(layers, x);
  check_wide("operand", x, x, layers.width() + (t ? 0 : layers.ranks()));
  check_tensor("t", t, {x.dtype}, {x.size(0), layers.ranks()}, x.device);
  check_wide("grad_y", grad_y, x, layers.outputs(), true);
  check_tensor("grad_x", grad_x, {norm ? norm->x.dtype : x.dtype}, {x.size(0), layers.width()},
               x.device);
  if (gate_and_value) {
    check_wide("gate_and_value", *gate_and_value, x, 2 * layers.width());
    HOPKERN_REQUIRE(is_same_view(x, grad_x) && !norm,
                    "gate_and_value must come with grad_x as the operand, and no norm");
  }
  if (source) {
    check_forward(*source);
    HOPKERN_REQUIRE(gate_and_value && is_same_view(source->out, *gate_and_value) &&
                        source->layers.outputs() == 2 * layers.width() && !source->is_swiglu &&
                        !source->residual,
                    "source must give gate_and_value, and no more");
  }
  size_t count = 0;
  for (const Layer& layer : layers.each) {
    for (const Adapter& adapter : layer.adapters) {
      if (++count > gradients.size()) continue;
      check_like("a's gradient", gradients[count - 1].a, adapter.a);
      check_like("b's gradient", gradients[count - 1].b, adapter.b);
    }
  }
  HOPKERN_REQUIRE(count == gradients.size(), "gradients must number ", count, ", got ",
                  gradients.size());
  dispatch(context, x, args);
}

}  // namespace hopkern::projection
