#include <array>
#include <optional>

#include "ops/dyt/entries.h"
#include "ops/dyt/gpu/kernels.h"

namespace hopkern::dynamic_tanh {
namespace {

Parameter parameter(const Tensor& tensor) { return {tensor.data, tensor.dtype != DType::kFloat32}; }

bool has_contiguous_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) == 1;
}

// Everything but the tiling and the partial sums. Packs the tensors that need it.
Params prepare(gpu::Call& call, const Inputs& in, const Tensor* grad_out, const Tensor& result) {
  Operands operands{in.x, grad_out != nullptr ? *grad_out : in.x, result};
  const int channel_dim = sort_dimensions(operands, in.channel_dim());
  auto& [x, grad, target] = operands;
  if (!has_contiguous_rows(x)) x = call.contiguous(x);
  if (grad_out == nullptr) grad = x;
  if (!has_contiguous_rows(grad)) grad = call.contiguous(grad);
  if (!has_contiguous_rows(target)) target = call.contiguous_output(target);

  return {.operands = {x.data, grad.data, target.data},
          .alpha = parameter(in.alpha),
          .weight = parameter(call.contiguous(in.weight)),
          .shift = in.options.shift ? parameter(*in.options.shift) : Parameter{},
          .layout = plan_layout(operands, channel_dim)};
}

Sum plan_sum(gpu::Call& call, const std::optional<Tensor>& gradient, int64_t rows) {
  if (!gradient) return {};
  const int64_t columns = gradient->numel();
  const int lane_bits = plan_sum_lane_bits(rows);
  return {
      .rows = rows,
      .columns = columns,
      .total = parameter(gradient->is_contiguous() ? *gradient : call.contiguous_output(*gradient)),
      .lane_bits = lane_bits,
      .blocks = ceil_div(columns, 1 << lane_bits)};
}

}  // namespace

void run(gpu::Target /*target*/, const Context& context, const Forward& args) {
  const auto& [inputs, out] = args;
  if (out.numel() == 0) return;
  gpu::Call call(context, out.device);
  Params params = prepare(call, inputs, nullptr, out);
  if (inputs.options.bias) params.bias = parameter(call.contiguous(*inputs.options.bias));
  params.tiling = plan_forward(params.layout, call.multiprocessors());
  launch_forward(call, out.dtype, params);
  call.finish();
}

void run(gpu::Target /*target*/, const Context& context, const Backward& args) {
  const auto& [inputs, grad_out, gradients] = args;
  gpu::Call call(context, grad_out.device);
  Params params;  // with no blocks, the sums of an empty input come out as zero
  if (grad_out.numel() > 0) {
    params = prepare(call, inputs, &grad_out, gradients.x);
    params.tiling = plan_backward(params.layout, call.multiprocessors());
  }

  const int64_t blocks = params.tiling.blocks();
  const int64_t per_channel = params.tiling.groups * params.layout.span;
  SumParams totals{
      {plan_sum(call, gradients.alpha, blocks), plan_sum(call, gradients.shift, blocks),
       plan_sum(call, gradients.weight, per_channel), plan_sum(call, gradients.bias, per_channel)}};
  const std::array partials{&params.alpha_sums, &params.shift_sums, &params.weight_sums,
                            &params.bias_sums};
  int64_t floats = 0;
  for (const Sum& sum : totals.sums) floats += sum.rows * sum.columns;
  auto* scratch = call.scratch<float>(floats);
  for (int i = SumParams::kCount - 1; i >= 0; --i) {  // the long ones first, so they stay aligned
    Sum& sum = totals.sums[i];
    if (sum.columns > 0) sum.partial = *partials[i] = scratch;
    scratch += sum.rows * sum.columns;
  }

  if (blocks > 0) launch_backward(call, grad_out.dtype, params);
  launch_sums(call, grad_out.dtype, totals);
  call.finish();
}

}  // namespace hopkern::dynamic_tanh
