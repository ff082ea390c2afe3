#include "ops/layers/decoder.h"

#include <algorithm>

#include "ops/layers/checks.h"
#include "sm90/device.h"

namespace hopkern {
namespace {

using layers::check_floating;

void check_rows(const Tensor& x) {
  check_floating("x", x, x.device);
  HOPKERN_REQUIRE(x.rank == 2 || x.rank == 3, "x must have 2 or 3 dimensions, got ", x.rank);
}

void check_like(const char* name, const std::optional<Tensor>& tensor, const Tensor& x) {
  if (!tensor) return;
  check_dtype(name, *tensor, {x.dtype});
  check_device(name, *tensor, x.device);
  check_same_shape(name, *tensor, x);
}

void check_output(const char* name, const std::optional<Tensor>& tensor, const Tensor& x) {
  check_like(name, tensor, x);
  if (tensor) check_writable(name, *tensor);
}

void check_row_indices(const char* name, const Tensor& indices, const Tensor& x) {
  check_dtype(name, indices, {DType::kInt32, DType::kInt64});
  check_device(name, indices, x.device);
  check_shape(name, indices, {x.size(0)});
}

void check_grad_gate(const std::optional<Tensor>& grad_gate, bool is_needed, const Tensor& x) {
  HOPKERN_REQUIRE(grad_gate.has_value() == is_needed,
                  "grad_gate must be given with gate and grad_out, and only then");
  check_output("grad_gate", grad_gate, x);
}

void check_convolution(const Tensor& x, const Tensor& weight) {
  check_floating("x", x, x.device);
  check_rank("x", x, 2);
  check_floating("weight", weight, x.device);
  check_shape("weight", weight, {x.size(1), kAnySize});
}

void check_rotation(const Tensor& cos, const Tensor& sin, const Tensor& x) {
  check_dtype("cos", cos, {x.dtype});
  check_device("cos", cos, x.device);
  check_shape("cos", cos, {x.size(0), kAnySize});
  check_like("sin", sin, cos);
  HOPKERN_REQUIRE(2 * cos.size(1) <= x.size(-1), "cos must have at most ", x.size(-1) / 2,
                  " columns, got ", cos.size(1));
}

template <class Args>
void run(const Context& context, Device device, const Args& args) {
  sm90::require(context, device);
  if constexpr (sm90::kBuilt) layers::run_hopper(context, args);
}

}  // namespace

void rms_norm(const Context& context, const RmsNormArgs& args) {
  const Tensor& x = args.x;
  check_rows(x);
  check_floating("weight", args.weight, x.device);
  check_shape("weight", args.weight, {x.size(-1)});
  check_like("gate", args.gate, x);
  HOPKERN_REQUIRE(args.cos.has_value() == args.sin.has_value(), "cos and sin must come together");
  HOPKERN_REQUIRE(!args.cos || !args.gate, "gate must not be given with cos");
  if (args.cos && args.sin) check_rotation(*args.cos, *args.sin, x);
  check_output("out", args.out, x);
  check_like("grad_out", args.grad_out, x);
  check_grad_gate(args.grad_gate, args.gate && args.grad_out, x);
  HOPKERN_REQUIRE(args.grad_out || !args.grad_residual, "grad_residual must come with grad_out");
  check_like("grad_residual", args.grad_residual, x);
  run(context, x.device, args);
}

void glu(const Context& context, const GluArgs& args) {
  check_rows(args.x);
  check_like("gate", args.gate, args.x);
  check_output("out", args.out, args.x);
  check_like("grad_out", args.grad_out, args.x);
  check_grad_gate(args.grad_gate, args.grad_out.has_value(), args.x);
  run(context, args.x.device, args);
}

void causal_conv(const Context& context, const CausalConvArgs& args) {
  const Tensor& x = args.x;
  check_convolution(x, args.weight);
  HOPKERN_REQUIRE(args.length > 0, "length must be positive, got ", args.length);
  if (args.positions) check_row_indices("positions", *args.positions, x);
  check_output("out", args.out, x);
  check_like("grad_out", args.grad_out, x);
  run(context, x.device, args);
}

void causal_conv_step(const Context& context, const CausalConvStepArgs& args) {
  const Tensor& x = args.x;
  check_convolution(x, args.weight);
  check_dtype("history", args.history, {x.dtype});
  check_device("history", args.history, x.device);
  check_shape("history", args.history, {x.size(0), x.size(1), args.weight.size(1)});
  check_writable("history", args.history);
  check_output("out", args.out, x);
  run(context, x.device, args);
}

void cross_entropy(const Context& context, const CrossEntropyArgs& args) {
  const Tensor& logits = args.logits;
  check_floating("logits", logits, logits.device);
  check_rank("logits", logits, 2);
  check_writable("logits", logits);
  HOPKERN_REQUIRE(logits.size(1) > 0, "logits must have at least one class, got none");
  check_row_indices("labels", args.labels, logits);
  check_dtype("losses", args.losses, {DType::kFloat32});
  check_device("losses", args.losses, logits.device);
  check_shape("losses", args.losses, {logits.size(0)});
  check_writable("losses", args.losses);
  if (const auto labels = sm90::indices_to_check(context, args.labels)) {
    for (const int64_t label : *labels) {
      HOPKERN_REQUIRE(label == args.ignored || (label >= 0 && label < logits.size(1)),
                      "labels must be ", args.ignored, " or from 0 to ", logits.size(1) - 1,
                      ", got ", label);
    }
  }
  run(context, logits.device, args);
}

void pack_linears(const Context& context, const PackLinearsArgs& args) {
  const Tensor& out = args.out;
  check_floating("out", out, out.device);
  check_rank("out", out, 2);
  check_writable("out", out);
  HOPKERN_REQUIRE(!args.linears.empty() && args.linears.size() <= kMostPackedLinears,
                  "linears must number 1 to ", kMostPackedLinears, ", got ", args.linears.size());
  check_rank("weight", args.linears[0].weight, 2);
  const int64_t width = args.linears[0].weight.size(1);
  int64_t rows = 0, ranks = 0;
  for (const auto& [weight, a, b, scale] : args.linears) {
    check_dtype("weight", weight, {out.dtype});
    check_device("weight", weight, out.device);
    check_shape("weight", weight, {kAnySize, width});
    HOPKERN_REQUIRE(a.has_value() == b.has_value(), "a and b must come together");
    rows += weight.size(0);
    if (!a || !b) continue;
    check_floating("a", *a, out.device);
    check_floating("b", *b, out.device);
    check_shape("a", *a, {kAnySize, width});
    check_shape("b", *b, {weight.size(0), a->size(0)});
    ranks += a->size(0);
  }
  const int64_t margin = std::max(ranks, out.size(1) - width);
  check_shape("out", out, {rows + margin, width + margin});
  run(context, out.device, args);
}

}  // namespace hopkern
