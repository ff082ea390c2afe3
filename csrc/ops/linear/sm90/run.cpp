#include "ops/linear/entries.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/layout.h"
#include "gpu/graph.h"
#include "hopkern/invariance.h"
#include "ops/linear/gpu/prepare.h"
#include "ops/linear/scales.h"
#include "ops/linear/sm90/kernels.h"
#include "ops/linear/sm90/quantizing.h"

namespace hopkern::gemm {
namespace {

using gpu::Call;

// Planning takes microseconds, and a model repeats a few shapes.
const Plans& cached_plans(const Problem& problem, const Capacity& capacity) {
  struct Entry {
    Problem problem;
    Capacity capacity{};
    bool is_invariant = false;
    Plans plans;
  };
  constexpr int kSlotBits = 10;
  thread_local std::vector<Entry> entries(1 << kSlotBits);
  uint64_t hash = 0;
  for (const int each : {problem.rows, problem.channels, problem.depth, problem.block_channels,
                         problem.fp8 + 2 * problem.gated + 4 * problem.activated +
                             8 * problem.swappable + 16 * problem.coarse + 32 * problem.chained}) {
    hash = (hash + each) * 0x9e3779b97f4a7c15U;  // Fibonacci hashing
  }
  Entry& entry = entries[hash >> (64 - kSlotBits)];
  if (entry.problem != problem || entry.capacity != capacity ||
      entry.is_invariant != is_batch_invariant()) {
    entry = {problem, capacity, is_batch_invariant(), plans_for(problem, capacity)};
  }
  return entry.plans;
}

int64_t count_channels(const LinearArgs& args) {
  return args.value != nullptr ? 2 * round_up(args.out.size(-1), 8) : args.out.size(-1);
}

// Returns whether the value comes first. One TMA box holds both parts, so they are read where they
// lie if it can step from one to the other.
bool place_weights(Call& call, const LinearArgs& args, Product& product) {
  const Tensor& gate = args.main.weight;
  if (args.value == nullptr) {
    product.weight = call.aligned_matrix(gate);
    return false;
  }
  const Tensor& value = args.value->weight;
  constexpr int64_t kMaxStride = int64_t{1} << 40;
  const int64_t gap =
      reinterpret_cast<intptr_t>(value.data) - reinterpret_cast<intptr_t>(gate.data);
  if (has_aligned_rows(gate) && has_aligned_rows(value) && gate.stride(0) == value.stride(0) &&
      gate.size(0) % 8 == 0 && gap != 0 && std::abs(gap) < kMaxStride) {
    product.weight = gap < 0 ? value : gate;
    product.gap = std::abs(gap);
    return gap < 0;
  }
  Tensor both = gate;
  both.shape[0] = count_channels(args);
  product.weight = scratch_matrix(call, both, gate.dtype);
  product.gap = both.size(0) / 2 * product.weight.stride(0) * size_of(gate.dtype);
  product.weight.shape[0] = gate.size(0);
  Tensor second = product.weight;
  second.data = static_cast<char*>(second.data) + product.gap;
  copy(call, product.weight, gate);
  copy(call, second, value);
  return false;
}

// `out` is where the kernels write: the caller's, or scratch with room for whole groups of
// channels.
void place_output(Call& call, const LinearArgs& args, const Tensor& out, Product& product) {
  const LinearOptions& options = args.options;
  product.out = call.aligned_matrix_output(out);
  product.output = output_in(product.out, options);
  if (!options.residual) return;
  const bool is_padded = out.data != args.out.data;
  if (is_padded) {
    // The kernels read whole groups too, so the padding repeats a column.
    Tensor padding = out;
    Tensor column = *options.residual;
    const int last = out.rank - 1;
    padding.data = static_cast<char*>(out.data) + out.size(-1) * size_of(out.dtype);
    padding.shape[last] = column.shape[last] = round_up(out.size(-1), 16) - out.size(-1);
    column.strides[last] = 0;
    copy(call, padding, column);
    copy(call, out, *options.residual);
  }
  product.residual = call.aligned_matrix(is_padded ? out : *options.residual);
  product.output.residual = product.residual.data;
  product.output.residual_stride = product.residual.stride(0);
}

// Everything but x's norm and its quantization.
Product product_of(Call& call, const LinearArgs& args, const Tensor& out) {
  Product product{.x = call.aligned_matrix(args.x)};
  place_output(call, args, out, product);
  product.output.value_first = place_weights(call, args, product);
  place_factors(call, args, product.output.value_first, product.factors, product.block_scales);

  Problem& problem = product.problem;
  problem = {.rows = static_cast<int>(product.x.size(0)),
             .channels = static_cast<int>(count_channels(args)),
             .depth = static_cast<int>(product.x.size(1)),
             .fp8 = args.is_fp8(),
             .gated = args.value != nullptr,
             .activated = args.options.activation != Activation::kNone,
             .chained = args.chain != Chain::kNone};
  if (!problem.fp8) return product;
  problem.swappable = !has_block_scales(args) && args.input_granularity != Granularity::kBlock &&
                      !product.output.needs_fine_sums();
  problem.coarse = problem.swappable && args.options.coarse;
  if (has_block_scales(args)) {
    problem.block_channels =
        problem.gated ? 2 * std::gcd(kBlock, args.value->block_offset) : kBlock;
  }
  return product;
}

// Whether the kernel quantizes or norms this call's x itself.
bool fuses(const Call& call, const LinearArgs& args, const Plans& plans) {
  const LinearOptions& options = args.options;
  if (plans.fusing == Fusing::kNever || size_of(args.x.dtype) != 2) return false;
  if (args.is_fp8()) {
    if (!options.input_scale || options.norm || args.input_granularity == Granularity::kBlock)
      return false;
  } else {
    const auto differs = [&](const auto& vector) {
      return vector && vector->dtype != args.x.dtype;
    };
    if (!options.norm || differs(options.norm->weight) || differs(options.norm->bias)) return false;
  }
  return plans.fusing == Fusing::kAlways || !gpu::is_capturing(call.stream());
}

// Makes x what the kernel multiplies by an FP8 weight, and returns the plan for it.
Plan prepare_fp8(Call& call, const LinearArgs& args, const Plans& plans, Product& product) {
  const LinearOptions& options = args.options;
  Tensor& x = product.x;
  const Scales& scales = input_scales(product.factors, product.block_scales);
  if (x.dtype == DType::kFloat8E4M3) return plans.plain;
  if (fuses(call, args, plans)) {
    product.quantization = quantization(
        x, options.input_fp8 ? call.aligned_matrix_output(*options.input_fp8) : x, scales);
    if (!options.input_fp8) product.quantization.values = nullptr;
    return plans.fused;
  }

  const bool prefetches = options.input_scale && !options.norm && plans.quantizer.blocks > 0;
  x = quantized_input(call, args, x, scales,
                      prefetches ? prefetch_of(product, plans.quantizer) : Prefetch{});
  Plan plan = plans.prepared;
  if (prefetches) plan.prefetching = {};
  return plan;
}

// The same for a 16-bit weight.
Plan prepare_16_bit(Call& call, const LinearArgs& args, const Plans& plans, Product& product) {
  if (!args.options.norm && product.x.dtype == product.weight.dtype) return plans.plain;
  if (args.options.norm && fuses(call, args, plans)) {
    const InputNorm& norm = *args.options.norm;
    const auto data = [&](const std::optional<Tensor>& vector) {
      return vector ? static_cast<const uint16_t*>(call.contiguous(*vector).data) : nullptr;
    };
    const auto rows = static_cast<unsigned>(product.problem.rows);
    product.norm = {.x = static_cast<const uint16_t*>(product.x.data),
                    .x_stride = product.x.stride(0),
                    .weight = data(norm.weight),
                    .bias = data(norm.bias),
                    .depth = product.problem.depth,
                    .row_shift = std::countr_zero(128 / std::bit_ceil(rows)),
                    .weight_offset = norm.weight ? norm.weight_offset : 1.0F,
                    .epsilon = norm.epsilon,
                    .centered = norm.centered};
    return plans.fused;
  }
  product.x = normed_input(call, args, product.x);
  return plans.prepared;
}

// The last product that this thread captured into a graph. It lets later launches start only once
// all before itself have ended. So a call that follows it may load its weight at once, unless one
// of the two writes that. Outside a graph, nothing tells what follows what.
class LastProduct {
 public:
  // Before the call's launches that prepare x, which write only scratch and input_fp8.
  [[nodiscard]] bool settles(const Call& call, const LinearArgs& args) const {
    if (!node_ || node_ != gpu::last_node(call.stream())) return false;
    const auto is_written = [&](const Channels& channels) {
      const auto by = [&](const std::optional<Tensor>& output) {
        return output && may_overlap(channels.weight, *output);
      };
      return by(out_) || by(input_fp8_) || by(args.options.input_fp8);
    };
    return !is_written(args.main) && (args.value == nullptr || !is_written(*args.value));
  }

  // Right after the product's launch.
  void note(const Call& call, const LinearArgs& args, const Product& product) {
    node_ = gpu::last_node(call.stream());
    if (!node_) return;
    out_ = product.out;
    input_fp8_ = args.options.input_fp8;
  }

 private:
  std::optional<gpu::GraphNode> node_;
  std::optional<Tensor> out_;
  std::optional<Tensor> input_fp8_;
};

}  // namespace

std::string obstacle(sm90::Target /*target*/, const LinearArgs& args) {
  if (count_channels(args) > std::numeric_limits<int>::max() - 1023) {
    return "the gate and the value together have too many rows";
  }
  if (args.value == nullptr || args.value->block_offset % 8 == 0) return {};
  return "with block scales, the value must begin at a multiple of 8 rows of the weight";
}

void run(sm90::Target /*target*/, const Context& context, const LinearArgs& args) {
  Call call(context, args.x.device);
  // The kernels write whole groups of 8 channels and 16 bytes, which only scratch has room for.
  const bool needs_padding = args.out.size(-1) % (size_of(args.out.dtype) == 1 ? 16 : 8) != 0;
  Tensor out = args.out;
  if (needs_padding) {
    out.shape[out.rank - 1] = round_up(out.size(-1), 16);
    out = call.scratch_like(out);
    out.shape[out.rank - 1] = args.out.size(-1);
  }
  Product product = product_of(call, args, out);
  thread_local LastProduct last;
  product.settled =
      (args.chain == Chain::kSettled && !call.has_scratch()) || last.settles(call, args);
  const Plans& plans = cached_plans(product.problem, capacity_of(call));
  if (may_overlap(product.x, product.out)) {
    const Tensor original = std::exchange(product.x, call.scratch_like(product.x));
    copy(call, product.x, original);
  }
  const Plan plan = (args.is_fp8() ? prepare_fp8 : prepare_16_bit)(call, args, plans, product);
  if (product.out.numel() > 0) {
    launch_product(call, product, plan);
    last.note(call, args, product);
  }
  if (needs_padding) copy(call, args.out, out);
  call.finish();
}

void run(sm90::Target /*target*/, const Context& context, const SwigluToFp8& to_fp8) {
  const LinearArgs& args = to_fp8.args;
  if (args.out.numel() == 0) return;
  Call call(context, args.x.device);
  Product product = product_of(call, args, args.out);
  // Half of a tile must lie in one block of the weight's scales.
  HOPKERN_REQUIRE(product.out.data == args.out.data && product.problem.depth > 0 &&
                      args.input_granularity != Granularity::kBlock && args.value != nullptr &&
                      !product.output.scaled && !args.options.residual &&
                      product.block_scales.offsets[0] % (kBlock / 2) == 0 &&
                      product.block_scales.offsets[1] % (kBlock / 2) == 0,
                  "the kernel that finds block scales does not take this layer");
  launch_quantizing(call, product);
}

}  // namespace hopkern::gemm
