// One kernel, whose blocks find the bound, convert weights or norm rows of x.
#include <bit>
#include <cstddef>
#include <limits>

#include "ops/linear_input/gpu/bound.cuh"
#include "ops/linear_input/gpu/convert.cuh"
#include "ops/linear_input/gpu/rows.cuh"

namespace hopkern {
namespace {

using namespace input;

__global__ void __launch_bounds__(kThreads, 4)
    linear_input_kernel(const __grid_constant__ Params p) {
  release_next_grid();
  const int block = static_cast<int>(blockIdx.x);
  if (block >= p.first_row_block) return norm_rows(p, block - p.first_row_block);
  if (block >= p.first_job_block) return convert(p, block);
  p.bound.kind == ResultBound::kTight ? find_tight_bound(p, block) : find_loose_bound(p);
}

Values values_of(const Tensor& tensor) {
  const int64_t stride = tensor.rank == 2 ? tensor.stride(0) * size_of(tensor.dtype) : 0;
  return {static_cast<char*>(tensor.data), stride, tensor.dtype};
}

Job job_of(const Conversion& conversion, int first_block) {
  const auto& [from, to, factor] = conversion;
  Job job{.to = values_of(to),
          .columns = Divisor(static_cast<int>(to.size(-1))),
          .units = static_cast<int>(to.numel()),
          .factor = factor,
          .unit = Job::kElement};
  if (from) {
    job.from = values_of(*from);
    job.column_stride = from->stride(-1) * size_of(from->dtype);
    const auto addresses =
        reinterpret_cast<uintptr_t>(from->data) | reinterpret_cast<uintptr_t>(to.data);
    const bool is_copy = from->dtype == to.dtype && factor == 1;
    const int elements = is_copy ? 16 / size_of(to.dtype) : kChannels;
    if (from->is_contiguous() && addresses % 16 == 0 && job.units % elements == 0) {
      job.unit = is_copy ? Job::kBytes16 : Job::kPacket;
      job.units /= elements;
      if (is_copy) job.from.dtype = DType::kUInt8;  // so that fetch() takes 16 bytes
    }
  }
  job.end_block =
      first_block + ceil_div(job.units, job.unit == Job::kElement ? kThreads : kThreads * kUnits);
  return job;
}

void set_norm(Params& p, Call& call, const LinearInputArgs& args) {
  const RowNorm& norm = args.norm;
  if (norm.weight) p.weight = values_of(call.contiguous(*norm.weight));
  if (norm.bias) p.bias = values_of(call.contiguous(*norm.bias));
  if (norm.alpha) p.alpha = values_of(*norm.alpha);
  if (norm.shift) p.shift = values_of(*norm.shift);
  p.epsilon = norm.epsilon;
  p.kind = norm.kind;
  const DType dtype = args.x.dtype, h = args.h.dtype;
  p.is_common = norm.kind != RowNorm::kDyt && norm.weight && norm.weight->dtype == dtype &&
                (!norm.bias || norm.bias->dtype == dtype) &&
                (h == dtype || h == DType::kFloat8E4M3 || dtype == DType::kFloat32);
  if (args.scales) p.scales = static_cast<float*>(args.scales->data);
  if (args.raised) p.raised = static_cast<float*>(args.raised->data);
  const size_t count = args.static_scales.size();
  for (size_t i = 0; count > 0 && i < LinearInputArgs::kMaxStaticScales; ++i) {
    p.static_scales[i] = static_cast<const float*>(args.static_scales[i % count].data);
  }
}

Weights weights_of(Call& call, const Fp8Channels& channels) {
  const auto& [weight, scales, first, rows_per_scale, bias] = channels;
  const Tensor aligned = call.aligned_matrix(weight);
  Weights weights{.data = static_cast<const uint8_t*>(aligned.data),
                  .stride = aligned.stride(0),
                  .scales = static_cast<const float*>(scales.data),
                  .scale_strides = {scales.stride(0), scales.stride(1)},
                  .first = static_cast<int>(first),
                  .scale_shift = std::countr_zero(static_cast<unsigned>(rows_per_scale))};
  if (bias)
    weights.bias = {static_cast<char*>(bias->data), bias->stride(0) * size_of(bias->dtype),
                    bias->dtype};
  return weights;
}

void set_bound(Params& p, Call& call, const ResultBound& bound) {
  p.bound = {.weights = weights_of(call, bound.channels),
             .channels = static_cast<int>(bound.channels.weight.size(0)),
             .kind = bound.kind,
             .scale = static_cast<float*>(bound.scale.data)};
  p.first_job_block =
      bound.kind == ResultBound::kTight ? ceil_div(p.bound.channels, kWarps * kBoundRows) : 1;
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const LinearInputArgs& args) {
  const int64_t depth = args.x.size(-1);
  if (depth == 0 || depth % kChannels != 0 || depth > kMaxDepth) {
    return text("the kernel takes widths that are multiples of 8 up to ", kMaxDepth, ", not ",
                depth);
  }
  // Then a block's number and a job's elements both fit an int.
  constexpr int64_t kLimit = std::numeric_limits<int>::max() / 2;
  bool is_large = args.x.numel() / depth > kLimit;
  for (const Conversion& conversion : args.conversions) is_large |= conversion.to.numel() > kLimit;
  if (args.bound != nullptr) is_large |= args.bound->channels.weight.numel() > kLimit;
  return is_large ? "the kernel takes fewer than 2^30 rows, and elements of a weight" : "";
}

void run(gpu::Target /*target*/, const Context& context, const LinearInputArgs& args) {
  Call call(context, args.x.device);
  const auto depth = static_cast<int>(args.x.size(-1));
  const auto warps = static_cast<unsigned>(ceil_div(depth, kWarp * kPackets * kChannels));
  Params p{.x = values_of(call.aligned_matrix(args.x)),
           .h = values_of(call.aligned_matrix_output(args.h)),
           .rows = static_cast<int>(args.x.numel() / depth),
           .packets = depth / kChannels,
           .lanes_log2 = std::countr_zero(std::bit_ceil(warps) * kWarp),
           .gain = args.gain,
           .share = 1.0F / static_cast<float>(depth)};
  set_norm(p, call, args);
  if (args.bound != nullptr) set_bound(p, call, *args.bound);
  p.first_row_block = p.first_job_block;
  Job* job = p.jobs;
  for (const Conversion& conversion : args.conversions) {
    if (conversion.to.numel() == 0) continue;
    *job = job_of(conversion, p.first_row_block);
    p.first_row_block = job++->end_block;
  }
  const int64_t blocks = p.first_row_block + ceil_div(int64_t{p.rows} << p.lanes_log2, kThreads);
  if (blocks == 0) return;
  // Some block must wait, or this launch could end before the previous one.
  p.is_settled = args.is_settled && p.rows > 0 && !call.has_scratch();
  const int planes = args.bound != nullptr ? 4 * p.packets : 0;
  const LaunchShape shape{
      .grid = {blocks},
      .threads = kThreads,
      .shared_bytes = static_cast<int>(offsetof(Shared, planes) + planes * sizeof(uint4)),
      .dependent_launch = true};
  launch<linear_input_kernel, sizeof(Shared)>(call, shape, p);
  call.finish();
}

}  // namespace hopkern
