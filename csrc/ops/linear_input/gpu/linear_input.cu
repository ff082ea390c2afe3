// The first blocks convert weights, and the others take rows of x. A row stays in the registers of
// one, two or four warps, and all of its loads are in flight at once.
#include <bit>
#include <cfloat>
#include <cstddef>
#include <limits>

#include "gpu/channels.cuh"
#include "gpu/warp.cuh"
#include "ops/linear_input/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kPackets = 4;  // of kChannels values, for each thread
constexpr int kMaxDepth = kThreads * kPackets * kChannels;
constexpr float kLargest = 448;

// A packet as it was loaded. Nothing waits for the load until it is widened.
struct Bits {
  uint4 low, high;  // `high` only for fp32
};

// Values of any dtype with aligned rows, or with no data, nothing.
struct Values {
  char* data = nullptr;
  int64_t stride = 0;  // in bytes
  DType dtype = DType::kFloat32;

  HOPKERN_DEVICE Bits fetch(int row, int64_t packet) const {
    const bool is_wide = dtype == DType::kFloat32;
    const uint4* from = reinterpret_cast<const uint4*>(data + row * stride) + (packet << is_wide);
    return {from[0], is_wide ? from[1] : uint4{}};
  }

  HOPKERN_DEVICE Channels widened(const Bits& bits) const {
    if (dtype == DType::kFloat32) return bits_as<Channels>(bits);
    return dtype == DType::kFloat16 ? widen<Half>(bits.low) : widen<BFloat16>(bits.low);
  }

  HOPKERN_DEVICE void put(int row, int64_t packet, Channels x, float factor) const {
#pragma unroll
    for (float& value : x.at) value *= factor;
    char* to = data + row * stride;
    if (dtype == DType::kFloat32) {
      reinterpret_cast<Bits*>(to)[packet] = bits_as<Bits>(x);
    } else if (dtype == DType::kFloat8E4M3) {
      const auto two = [&](int i) -> uint32_t {
        return __nv_cvt_float2_to_fp8x2({x.at[i], x.at[i + 1]}, __NV_SATFINITE, __NV_E4M3);
      };
      reinterpret_cast<uint2*>(to)[packet] = {two(0) | two(2) << 16, two(4) | two(6) << 16};
    } else if (dtype == DType::kFloat16) {
      store(reinterpret_cast<Half*>(to) + packet * kChannels, x);
    } else {
      store(reinterpret_cast<BFloat16*>(to) + packet * kChannels, x);
    }
  }

  // One value, at any multiple of its size.
  HOPKERN_DEVICE float scalar(int64_t byte = 0) const {
    if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(data + byte);
    const uint32_t bits = *reinterpret_cast<const uint16_t*>(data + byte);
    return (dtype == DType::kFloat16 ? unpack<Half>(bits) : unpack<BFloat16>(bits)).x;
  }
};

struct Job {
  enum Unit : uint8_t { kBytes16, kPacket, kElement };

  Values from, to;
  int64_t column_stride;  // of `from`, in bytes. This and `columns` are for kElement
  Divisor columns;
  int units;
  int end_block;
  float factor;
  Unit unit;
};

struct Params {
  Values x, branch, sum, h, weight, bias, alpha, shift;
  float* scales;
  const float* static_scales[LinearInputArgs::kMaxStaticScales];  // all or none, with repeats
  int rows;
  int packets;     // of a row
  int lanes_log2;  // of the threads of a row
  float epsilon, gain;
  RowNorm::Kind kind;
  int job_blocks;
  Job jobs[LinearInputArgs::kMaxConversions];
};

struct Shared {
  float partials[3][kThreads / kWarp];  // one set for each reduction
  // The weight's and the bias's packets in fp32. Each half of a packet has its own plane, so that a
  // warp's reads meet in no bank.
  uint4 planes[4 * kMaxDepth / kChannels];
};

HOPKERN_DEVICE void convert_element(const Job& job, int index) {
  const int64_t byte = job.columns.quotient(index) * job.from.stride +
                       job.columns.remainder(index) * job.column_stride;
  if (job.to.dtype == DType::kFloat8E4M3) {
    job.to.data[index] = job.from.data[byte];
    return;
  }
  const float value = job.factor * (job.from.data == nullptr ? 1 : job.from.scalar(byte));
  if (job.to.dtype == DType::kFloat32) {
    reinterpret_cast<float*>(job.to.data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(job.to.data)[index] = static_cast<uint16_t>(
        job.to.dtype == DType::kFloat16 ? pack<Half>(value, 0) : pack<BFloat16>(value, 0));
  }
}

HOPKERN_DEVICE void convert(const Params& p) {
  int index = 0;
  while (static_cast<int>(blockIdx.x) >= p.jobs[index].end_block) ++index;
  const Job& job = p.jobs[index];
  const int block = static_cast<int>(blockIdx.x) - (index == 0 ? 0 : p.jobs[index - 1].end_block);
  if (job.unit == Job::kElement) {
    const int element = block * kThreads + static_cast<int>(threadIdx.x);
    if (element < job.units) convert_element(job, element);
    return;
  }
  const int first = block * kThreads * kPackets + static_cast<int>(threadIdx.x);
  Bits bits[kPackets]{};
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    if (first + i * kThreads < job.units) bits[i] = job.from.fetch(0, first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    const int unit = first + i * kThreads;
    if (unit >= job.units) break;
    if (job.unit == Job::kBytes16) {
      reinterpret_cast<uint4*>(job.to.data)[unit] = bits[i].low;
    } else {
      job.to.put(0, unit, job.from.widened(bits[i]), job.factor);
    }
  }
}

// The block's threads bring the norm's weight and bias into shared memory, once for all its rows.
HOPKERN_DEVICE void share_vectors(const Params& p) {
  uint4* planes = dynamic_shared<Shared>().planes;
  for (int packet = static_cast<int>(threadIdx.x); packet < p.packets; packet += kThreads) {
    const auto fetch = [&](const Values& vector, float absent) {
      const uint32_t word = bits_as<uint32_t>(absent);  // An absent vector's dtype is fp32.
      const uint4 four{word, word, word, word};
      return vector.data == nullptr ? Bits{four, four} : vector.fetch(0, packet);
    };
    const Bits weight_bits = fetch(p.weight, 1), bias_bits = fetch(p.bias, 0);
    const auto weight = bits_as<Bits>(p.weight.widened(weight_bits));
    const auto bias = bits_as<Bits>(p.bias.widened(bias_bits));
    planes[packet] = weight.low;
    planes[packet + p.packets] = weight.high;
    planes[packet + 2 * p.packets] = bias.low;
    planes[packet + 3 * p.packets] = bias.high;
  }
  __syncthreads();
}

// A thread's part of one row. Packets past the row's end hold zeros.
class Row {
 public:
  HOPKERN_DEVICE explicit Row(const Params& p) : p_(p) {
    const int64_t block = blockIdx.x - p.job_blocks;
    const int64_t own_row = (block * kThreads + threadIdx.x) >> p.lanes_log2;
    // Threads past the end repeat the last row, so that every barrier has the whole block.
    row_ = static_cast<int>(lesser<int64_t>(own_row, p.rows - 1));
    is_real_ = own_row == row_;
  }

  HOPKERN_DEVICE void load() {
    Bits x[kPackets]{};
    uint4 branch[kPackets]{};
    for_each_packet([&](int i, int packet) {
      x[i] = p_.x.fetch(row_, packet);
      if (p_.branch.data != nullptr) {
        branch[i] =
            reinterpret_cast<const uint4*>(p_.branch.data + row_ * p_.branch.stride)[packet];
      }
    });
    if (p_.h.data != nullptr) share_vectors(p_);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) x_[i] = p_.x.widened(x[i]);
    if (p_.branch.data == nullptr) return;
    for_each_packet([&](int i, int packet) {
      const Channels added = widen<BFloat16>(branch[i]);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) x_[i].at[j] += added.at[j];
      if (is_real_) p_.sum.put(row_, packet, x_[i], 1);
    });
  }

  HOPKERN_DEVICE void normalize() {
    if (p_.kind != RowNorm::kDyt) {
      const float mean = p_.kind == RowNorm::kLayer ? mean_of(0, [](float x) { return x; }) : 0;
      for_each_value([&](float& x) { x -= mean; });
      const float factor = rsqrtf(mean_of(1, [](float x) { return x * x; }) + p_.epsilon);
      for_each_value([&](float& x) { x *= factor; });
    } else if (const float alpha = p_.alpha.scalar(); p_.shift.data == nullptr) {
      for_each_value([&](float& x) { x = fast_tanh(alpha * x); });
    } else {
      const float shift = p_.shift.scalar();
      for_each_value([&](float& x) { x = erff(alpha * x + shift); });
    }
    for_each_packet([&](int i, int packet) {
      const uint4* place = dynamic_shared<Shared>().planes + packet;
      const auto weight = bits_as<Channels>(Bits{place[0], place[p_.packets]});
      const auto bias = bits_as<Channels>(Bits{place[2 * p_.packets], place[3 * p_.packets]});
#pragma unroll
      for (int j = 0; j < kChannels; ++j) x_[i].at[j] = x_[i].at[j] * weight.at[j] + bias.at[j];
    });
  }

  HOPKERN_DEVICE void store() {
    float factor = p_.gain;
    if (p_.scales != nullptr) {
      const float scale = find_scale();
      if (is_real_ && lane() == 0) p_.scales[row_] = scale * p_.gain;
      factor = fminf(1 / scale, FLT_MAX);  // zeros stay zeros
    }
    if (is_real_)
      for_each_packet([&](int i, int packet) { p_.h.put(row_, packet, x_[i], factor); });
  }

 private:
  HOPKERN_DEVICE int lane() const { return threadIdx.x & ((1 << p_.lanes_log2) - 1); }

  template <class Visit>
  HOPKERN_DEVICE void for_each_packet(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const int packet = (i << p_.lanes_log2) + lane();
      if (packet < p_.packets) visit(i, packet);
    }
  }

  template <class Visit>
  HOPKERN_DEVICE void for_each_value(Visit visit) {
    for_each_packet([&](int i, int) {
#pragma unroll
      for (float& value : x_[i].at) visit(value);
    });
  }

  // From each warp's value to the row's.
  template <class Combine>
  HOPKERN_DEVICE float across_warps(float value, int set, Combine combine) const {
    const int warps = (1 << p_.lanes_log2) / kWarp;
    if (warps == 1) return value;
    float* partials = dynamic_shared<Shared>().partials[set];
    const int warp = static_cast<int>(threadIdx.x / kWarp), first = warp & -warps;
    if (lane_index() == 0) partials[warp] = value;
    __syncthreads();
    value = partials[first];
    for (int i = 1; i < warps; ++i) value = combine(value, partials[first + i]);
    return value;
  }

  template <class Term>
  HOPKERN_DEVICE float mean_of(int set, Term term) {
    float sum = 0;
    for_each_value([&](float x) { sum += term(x); });
    sum = across_warps(lane_sum(sum), set, [](float a, float b) { return a + b; });
    return sum / static_cast<float>(p_.packets * kChannels);
  }

  // A NaN is left out of the maximum, and stays a NaN in FP8.
  HOPKERN_DEVICE float find_scale() {
    float largest = 0;
    if (p_.static_scales[0] != nullptr) {
#pragma unroll
      for (const float* scale : p_.static_scales) largest = fmaxf(largest, *scale);
      return largest;
    }
    for_each_value([&](float x) { largest = fmaxf(largest, fabsf(x)); });
    largest = across_warps(lane_max(largest), 2, [](float a, float b) { return fmaxf(a, b); });
    return largest / kLargest;
  }

  const Params& p_;
  int row_;
  bool is_real_;
  Channels x_[kPackets];
};

__global__ void __launch_bounds__(kThreads, 5)
    linear_input_kernel(const __grid_constant__ Params p) {
  release_next_grid();
  wait_for_previous_grid();
  if (static_cast<int>(blockIdx.x) < p.job_blocks) return convert(p);
  Row row(p);
  row.load();
  if (p.h.data == nullptr) return;
  row.normalize();
  row.store();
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
      first_block + ceil_div(job.units, job.unit == Job::kElement ? kThreads : kThreads * kPackets);
  return job;
}

void set_norm(Params& p, Call& call, const LinearInputArgs& args) {
  const RowNorm& norm = *args.norm;
  if (norm.weight) p.weight = values_of(call.contiguous(*norm.weight));
  if (norm.bias) p.bias = values_of(call.contiguous(*norm.bias));
  if (norm.alpha) p.alpha = values_of(*norm.alpha);
  if (norm.shift) p.shift = values_of(*norm.shift);
  p.epsilon = norm.epsilon;
  p.kind = norm.kind;
  if (args.scales) p.scales = static_cast<float*>(args.scales->data);
  const size_t count = args.static_scales.size();
  for (size_t i = 0; count > 0 && i < LinearInputArgs::kMaxStaticScales; ++i) {
    p.static_scales[i] = static_cast<const float*>(args.static_scales[i % count].data);
  }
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
  return is_large ? "the kernel takes fewer than 2^30 rows, and elements of a weight" : "";
}

void run(gpu::Target /*target*/, const Context& context, const LinearInputArgs& args) {
  Call call(context, args.x.device);
  const auto depth = static_cast<int>(args.x.size(-1));
  const auto warps = static_cast<unsigned>(ceil_div(depth, kWarp * kPackets * kChannels));
  Params p{.x = values_of(call.aligned_matrix(args.x)),
           .rows = static_cast<int>(args.x.numel() / depth),
           .packets = depth / kChannels,
           .lanes_log2 = std::countr_zero(std::bit_ceil(warps) * kWarp),
           .gain = args.gain};
  if (args.branch) p.branch = values_of(call.aligned_matrix(*args.branch));
  if (args.sum) p.sum = values_of(call.aligned_matrix_output(*args.sum));
  if (args.h) p.h = values_of(call.aligned_matrix_output(*args.h));
  if (args.norm != nullptr) set_norm(p, call, args);
  Job* job = p.jobs;
  for (const Conversion& conversion : args.conversions) {
    if (conversion.to.numel() == 0) continue;
    *job = job_of(conversion, p.job_blocks);
    p.job_blocks = job++->end_block;
  }
  const int64_t blocks = p.job_blocks + ceil_div(int64_t{p.rows} << p.lanes_log2, kThreads);
  if (blocks == 0) return;
  const LaunchShape shape{
      .grid = {blocks},
      .threads = kThreads,
      .shared_bytes = static_cast<int>(offsetof(Shared, planes) + 4 * p.packets * sizeof(uint4)),
      .dependent_launch = true};
  launch<linear_input_kernel, sizeof(Shared)>(call, shape, p);
  call.finish();
}

}  // namespace hopkern
