// A product of few rows takes no longer than its weights take to arrive, and most of them can
// arrive early. A block fills half an SM's shared memory with weights while the previous kernel
// runs in the other half. What is left after the wait is to make h, and a few dozen wgmmas.
#include <bit>

#include "ops/project/sm90/adapters.cuh"
#include "ops/project/sm90/consumer.cuh"
#include "ops/project/sm90/producer.cuh"

namespace hopkern {
namespace {

using namespace projection;

// Each line of the parameters misses the constant cache once. Here that is ahead of the wait.
HOPKERN_DEVICE void prefetch_params(const Params& p) {
  constexpr size_t kCacheLine = 64;
  uint32_t words = 0;
#pragma unroll
  for (size_t byte = sizeof(p.maps); byte < sizeof(Params); byte += kCacheLine) {
    words ^= *reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(&p) + byte);
  }
  opaque(words);
}

// Three warpgroups' registers are half an SM's.
template <class T, int kColumns>
__global__ void __launch_bounds__(3 * kWarpgroup, 2)
    project_kernel(const __grid_constant__ Params p) {
  const Block block(p);
  const int warp = warp_index();
  if (warp == kConsumerWarps) {
    if (lane_index() <= p.is_swiglu) prefetch_map(p.maps[block.part + lane_index()]);
    if (lane_index() < p.plan.stages) {
      full_barrier(p, lane_index()).init(1);
      empty_barrier(p, lane_index()).init(kWarpgroup);
    }
    fence_barrier_init();
  } else {
    prefetch_params(p);
  }
  __syncthreads();
  if (!p.is_settled) wait_for_previous_grid();
  if (warp == kConsumerWarps) {
    produce(p, block);
  } else if (warp > kConsumerWarps) {
    Adapters<T, kColumns == kFewColumns ? 1 : 4>(p, block).run();
  } else if (p.parts[block.part].scale) {
    Consumer<T, true, kColumns>(p, block).run();
  } else {
    Consumer<T, false, kColumns>(p, block).run();
  }
}

Workload workload_of(const ProjectArgs& args) {
  Workload work{.rows = std::max<int64_t>(args.x.size(0), 1),
                .chunks = args.depth() / kChannels,
                .has_norm = args.norm_weight.has_value(),
                .is_swiglu = args.is_swiglu,
                .multiprocessors = multiprocessors(args.x.device)};
  for (size_t i = 0; i < args.parts.size(); ++i) {
    const ProjectArgs::Part& part = args.parts[i];
    const int64_t ranks = round_up(part.rank(), ProjectArgs::kRankStep);
    work.channels.at(args.is_swiglu ? 0 : i) += part.weight.size(0);
    work.block_ranks =
        args.is_swiglu ? work.block_ranks + ranks : std::max(work.block_ranks, ranks);
    work.has_fp8 |= part.scale.has_value();
  }
  return work;
}

class Describer {
 public:
  Describer(Call& call, const ProjectArgs& args) : call_(call), is_settled_(args.is_settled) {}

  // False once an operand has had to be copied.
  [[nodiscard]] bool is_settled() const { return is_settled_; }

  Parameter parameter(const std::optional<Tensor>& given) {
    if (!given) return {};
    const Parameter found = parameter_of(call_, *given);
    is_settled_ &= found.data == given->data;
    return found;
  }

  TensorMap map(const Tensor& given, int channels) {
    const Tensor weight = call_.aligned(given);
    is_settled_ &= weight.data == given.data;
    return tensor_map(weight, {channels, kLineBytes / size_of(weight.dtype)});
  }

  Part part(const ProjectArgs::Part& given) {
    Part part{.bias = parameter(given.bias),
              .lora_a = parameter(given.lora_a),
              .lora_b = parameter(given.lora_b),
              .lora_scale = static_cast<float>(given.lora_scale),
              .channels = static_cast<int>(given.weight.size(0)),
              .rank = static_cast<int>(given.rank()),
              .has_block_scales = given.has_block_scales()};
    if (const std::optional<Tensor>& scale = given.scale) {
      part.scale = static_cast<const float*>(scale->data);
      for (const int dim : {0, 1}) {
        part.scale_strides[dim] = scale->size(dim) > 1 ? scale->stride(dim) : 0;
      }
    }
    return part;
  }

 private:
  Call& call_;
  bool is_settled_;
};

// With as few rows in each as leaves a warp for every job.
Jobs jobs_of(const ProjectArgs& args, const Plan& plan, int ranks) {
  if (ranks == 0) return {};
  const int64_t rows = args.x.size(0), runs = ceil_div(args.depth(), ProjectArgs::kRun);
  const int64_t warps = ceil_div(rows, plan.block_rows) * plan.blocks * (kAdapterThreads / kWarp);
  const int64_t each = ceil_div(rows, std::max<int64_t>(warps / (ranks * runs), 1));
  return {.zeros = static_cast<uint32_t*>(args.zeros.value().data),
          .ranks = Divisor(ranks),
          .runs = Divisor(static_cast<int>(runs)),
          .rows = static_cast<int>(each),
          .count = static_cast<int>(ranks * runs * ceil_div(rows, each))};
}

Params params_of(Call& call, const ProjectArgs& args) {
  const Workload work = workload_of(args);
  const Plan plan = make_plan(work).value();
  const int outputs = plan.tile_channels / (args.is_swiglu ? 2 : 1);
  Describer describe(call, args);
  Params p{.plan = plan,
           .x = static_cast<const uint4*>(call.contiguous(args.x).data),
           .residual = args.residual
                           ? static_cast<const uint16_t*>(call.contiguous(*args.residual).data)
                           : nullptr,
           .out = call.contiguous_output(args.out).data,
           .gate = input_rows(call, args.gate),
           .norm_weight = describe.parameter(args.norm_weight),
           .norm_offset = static_cast<float>(args.norm_offset),
           .eps = static_cast<float>(args.eps),
           .inverse_depth = 1 / static_cast<float>(args.depth()),
           .gate_chunks = Divisor(args.gate ? static_cast<int>(args.gate->size(2) / kChannels) : 1),
           .segments = Divisor(static_cast<int>(ceil_div(work.chunks, kSegmentChunks))),
           .steps = {count_steps(plan, work.chunks, false), count_steps(plan, work.chunks, true)},
           .rows = static_cast<int>(work.rows),
           .chunks = static_cast<int>(work.chunks),
           .width = static_cast<int>(args.out.size(1)),
           .output_shift = std::countr_zero(static_cast<unsigned>(outputs)),
           .is_swiglu = args.is_swiglu,
           .is_fp32_out = args.out.dtype == DType::kFloat32};
  int blocks = 0, channels = 0, ranks = 0;
  for (const ProjectArgs::Part& given : args.parts) {
    p.maps[p.part_count] = describe.map(given.weight, outputs);
    Part& part = p.parts[p.part_count] = describe.part(given);
    part.tiles = static_cast<int>(count_tiles(plan, work.channels.at(p.part_count++)));
    part.first_block = std::exchange(blocks, blocks + ceil_div(part.tiles, plan.block_tiles));
    part.first_channel = std::exchange(channels, channels + part.channels);
    part.first_rank = std::exchange(ranks, ranks + part.rank);
  }
  p.prefetches = plan.blocks <= work.multiprocessors;  // Otherwise DRAM is busy as it is.
  p.jobs = jobs_of(args, plan, ranks);
  p.is_settled = describe.is_settled();
  return p;
}

}  // namespace

std::string obstacle(sm90::Target /*target*/, const ProjectArgs& args) {
  if (std::string reason = channels_obstacle(args.x, {args.norm_weight}); !reason.empty()) {
    return reason;
  }
  for (const ProjectArgs::Part& part : args.parts) {
    std::string reason = dtype_obstacle(args.x, {part.bias, part.lora_a, part.lora_b});
    if (!reason.empty()) return reason;
  }
  if (args.gate && args.gate->size(2) % kChannels != 0) return channels_obstacle(*args.gate);
  if (args.out.size(0) >= 1 << 16 ||
      (args.out.size(0) + kLines * 2) * args.out.size(1) >= 1 << 30) {
    return "the kernel takes fewer than 2^16 rows and 2^30 outputs";
  }
  if (!make_plan(workload_of(args))) {
    return text("a row of ", args.depth(), " channels does not fit in shared memory");
  }
  return {};
}

void run(sm90::Target /*target*/, const Context& context, const ProjectArgs& args) {
  if (args.x.size(0) == 0) return;
  Call call(context, args.x.device);
  const Params p = params_of(call, args);
  const Plan& plan = p.plan;
  const LaunchShape shape{
      .grid = {plan.blocks, ceil_div(p.rows, plan.block_rows)},
      .threads = kConsumerThreads + kWarp + (p.jobs.count > 0 ? kAdapterThreads : 0),
      .shared_bytes = plan.offsets.end,
      .dependent_launch = true};
  with_half(args.x.dtype, [&]<class T>(T) {
    plan.columns == kFewColumns
        ? launch<project_kernel<T, kFewColumns>, kMaxSharedBytes>(call, shape, p)
        : launch<project_kernel<T, kMostColumns>, kMaxSharedBytes>(call, shape, p);
  });
  call.finish();
}

}  // namespace hopkern
