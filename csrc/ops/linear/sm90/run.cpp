#include "ops/linear/entries.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/layout.h"
#include "ops/linear/scales.h"
#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {
namespace {

using gpu::Call;

// `scale` has one row for each row of its operand, or for each block of rows.
Scales scales_in(Call& call, const Tensor& scale, Granularity granularity) {
  if (granularity == Granularity::kTensor) return {static_cast<float*>(scale.data)};
  if (scale.rank == 1 && granularity == Granularity::kToken) {
    return {static_cast<float*>(scale.data), scale.stride(0)};
  }
  const Tensor matrix = is_matrix(scale) ? as_matrix(scale) : call.aligned_matrix(scale);
  return {static_cast<float*>(matrix.data), matrix.stride(0),
          granularity == Granularity::kBlock ? matrix.stride(1) : 0};
}

Scales scratch_scales(Call& call, const Tensor& x, Granularity granularity) {
  if (granularity == Granularity::kTensor) return {call.scratch<float>(1)};
  if (granularity == Granularity::kToken) return {call.scratch<float>(x.size(0)), 1};
  const int64_t blocks = ceil_div(x.size(1), kBlock);
  return {call.scratch<float>(x.size(0) * blocks), blocks, 1};
}

Quantization quantization(const Tensor& x, const Tensor& values, const Scales& scales) {
  const int depth = static_cast<int>(x.size(1));
  return {.x = x.data,
          .values = static_cast<uint8_t*>(values.data),
          .x_stride = x.stride(0),
          .values_stride = values.stride(0),
          .rows = static_cast<int>(x.size(0)),
          .padded_rows = static_cast<int>(values.size(0)),
          .depth = depth,
          .segments = Divisor(std::max(ceil_div(depth, Quantization::kSegment), 1)),
          .scales = scales};
}

// Planning takes microseconds, and a model repeats a few shapes.
const Plans& cached_plans(const Extents& extents, int multiprocessors) {
  struct Entry {
    Extents extents;
    int multiprocessors = 0;
    Plans plans;
  };
  constexpr int kSlotBits = 8;
  thread_local std::vector<Entry> entries(1 << kSlotBits);
  uint64_t hash = (extents.block_scales ? 1 : extents.swappable ? 2 : 0) * (uint64_t{1} << 32);
  for (const int size : {extents.rows, extents.channels, extents.depth}) {
    hash = (hash + size) * 0x9e3779b97f4a7c15U;  // Fibonacci hashing
  }
  Entry& entry = entries[hash >> (64 - kSlotBits)];
  if (entry.extents != extents || entry.multiprocessors != multiprocessors) {
    entry = {extents, multiprocessors, plans_for(extents, multiprocessors)};
  }
  return entry.plans;
}

// Whether the kernel quantizes this call's x itself.
bool fuses(const Call& call, const LinearArgs& args, const Plans& plans) {
  const LinearOptions& options = args.options;
  if (size_of(args.x.dtype) != 2 || !options.input_scale) return false;
  if (plans.fusing == Fusing::kNever || args.input_granularity == Granularity::kBlock) return false;
  return plans.fusing == Fusing::kAlways || !gpu::is_capturing(call.stream());
}

// The kernels write whole groups of 8 channels, which only scratch has room for.
bool needs_padding(const Tensor& out) { return out.size(-1) % 8 != 0; }

// Everything but x's scales and its quantization.
Product product_of(Call& call, const LinearArgs& args, const Tensor& out) {
  Product product{.x = call.aligned_matrix(args.x),
                  .weight = call.aligned_matrix(args.main.weight),
                  .out = call.aligned_matrix_output(out),
                  .epilogue = {.activation = args.options.activation}};
  if (const std::optional<Tensor>& bias = args.main.bias) {
    product.epilogue.bias = bias->data;
    product.epilogue.bias_stride = bias->stride(0);
    product.epilogue.bias_dtype = bias->dtype;
  }
  const bool in_blocks = args.weight_granularity == Granularity::kBlock;
  (in_blocks ? product.block_scales : product.epilogue.scales).weight =
      scales_in(call, *args.main.scale, args.weight_granularity);
  return product;
}

void launch_product(Call& call, Product& product, const Plan& plan) {
  if (may_overlap(product.x, product.out)) {
    const Tensor original = product.x;
    product.x = call.scratch_like(original);
    copy(call, product.x, original);
  }
  if (plan.kernel == Kernel::kPersistent) {
    launch_persistent(call, product, plan);
  } else if (plan.kernel == Kernel::kSwapped) {
    launch_swapped(call, product, plan);
  } else if (product.x.dtype == DType::kBFloat16) {
    launch_split_bf16(call, product, plan);
  } else if (product.x.dtype == DType::kFloat16) {
    launch_split_fp16(call, product, plan);
  } else {
    launch_split_fp8(call, product, plan);
  }
}

}  // namespace

std::string obstacle(sm90::Target /*target*/, const LinearArgs& args) {
  const LinearOptions& options = args.options;
  if (!args.is_fp8() || args.value != nullptr || options.norm || options.channel_scale ||
      options.residual || options.output_scale) {
    return "the kernels serve FP8 weights with a bias and an activation";
  }
  if (args.out.dtype != DType::kFloat32) return {};
  return "fp8_linear's kernels write bfloat16 or float16, not float32";
}

void run(sm90::Target /*target*/, const Context& context, const LinearArgs& args) {
  Call call(context, args.x.device);
  const LinearOptions& options = args.options;
  const Tensor out = needs_padding(args.out) ? call.scratch_like(args.out) : args.out;
  Product product = product_of(call, args, out);
  const bool in_blocks = args.input_granularity == Granularity::kBlock;
  Extents extents = extents_of(product);
  extents.swappable = out.dtype == DType::kBFloat16 && !extents.block_scales && !in_blocks;
  const Plans& plans = cached_plans(extents, call.multiprocessors());

  const Scales scales = options.input_scale
                            ? scales_in(call, *options.input_scale, args.input_granularity)
                            : scratch_scales(call, product.x, args.input_granularity);
  (in_blocks ? product.block_scales : product.epilogue.scales).input = scales;

  const bool fused = fuses(call, args, plans);
  Plan plan = fused ? plans.fused : plans.plain;
  if (fused && options.input_fp8) {
    const Tensor values = call.aligned_matrix_output(*options.input_fp8);
    product.side_output = quantization(product.x, values, scales);
  } else if (!fused && product.x.dtype != DType::kFloat8E4M3) {
    Tensor like = product.x;
    like.dtype = DType::kFloat8E4M3;
    Tensor values = options.input_fp8 ? call.aligned_matrix_output(*options.input_fp8)
                                      : call.scratch_like(like);
    const Prefetching prefetching = options.input_scale ? plans.quantizer : Prefetching{};
    launch_quantize(call, quantization(product.x, values, scales), product.x.dtype,
                    args.input_granularity, !options.input_scale,
                    prefetch_of(product, prefetching));
    values.shape[0] = extents.rows;
    product.x = values;
    plan = plans.quantized;
    if (prefetching.blocks > 0) plan.prefetching = {};
  }
  if (product.out.numel() > 0) launch_product(call, product, plan);
  if (needs_padding(args.out)) copy(call, args.out, out);
  call.finish();
}

void run(sm90::Target /*target*/, const Context& context, const QuantizeArgs& args) {
  const auto& [x, values, scale, options] = args;
  Call call(context, x.device);
  const bool in_place = !options.dynamic || is_matrix(scale);
  const Scales scales =
      scales_in(call, in_place ? scale : call.contiguous_output(scale), options.granularity);
  const Tensor input = call.aligned_matrix(x);
  launch_quantize(call, quantization(input, call.aligned_matrix_output(values), scales), x.dtype,
                  options.granularity, options.dynamic);
  call.finish();
}

}  // namespace hopkern::gemm
