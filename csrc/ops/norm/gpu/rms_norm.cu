// The threads that share a head hold it in registers. Each loads all that it needs at once.
#include <bit>

#include "gpu/channels.cuh"
#include "gpu/sums.h"
#include "gpu/warp.cuh"
#include "ops/norm/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;  // or more, for a head that needs them
constexpr int kMostThreads = 512;
constexpr int kHeld = 4;  // runs of eight channels in a thread
// Heads that a thread sums for the weight's gradient. The sums then take an eighth of x's bytes.
constexpr int kRun = 16;

struct Params {
  Rows x, gate, cos, sin, out, grad_out, grad_gate, grad_residual;
  Parameter weight;   // null if there is no norm
  const float* mask;  // or null
  float* scales;      // [count], for the weight's gradient: each head's mask / rms
  float* partial;     // [runs, size]: that gradient over each run of heads
  float offset, eps;
  Divisor heads;
  int count;  // of heads, in all rows
  int size;   // channels in one
  int pairs;  // of channels that turn
  int lanes_log2;
};

using WarpSums = float[2][kMostThreads / kWarp];

// Eight channels as they lie in memory.
template <class Element>
struct alignas(16) Stored {
  uint4 bits[sizeof(Element) / 2];

  HOPKERN_DEVICE Channels wide() const {
    if constexpr (std::is_same_v<Element, float>) {
      return bits_as<Channels>(*this);
    } else {
      return widen<Element>(bits[0]);
    }
  }
};

// T is the result's type, and X is x's.
template <class T, class X>
struct Head {
  const Params& p;
  int row, head;
  int first, step;  // this thread's channels
  int end;          // 0 for a thread past the last head, which only takes part in the sums

  HOPKERN_DEVICE explicit Head(const Params& params) : p(params) {
    const int64_t own = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> p.lanes_log2;
    move_to(static_cast<int>(lesser<int64_t>(own, p.count - 1)));
    step = kChannels << p.lanes_log2;
    first = (static_cast<int>(threadIdx.x) * kChannels) & (step - 1);
    end = own < p.count ? p.size : 0;
  }

  HOPKERN_DEVICE void move_to(int index) {
    row = p.heads.quotient(index);
    head = p.heads.remainder(index);
  }

  // Calls visit(index, channel) for each run that the thread holds.
  template <class Visit>
  HOPKERN_DEVICE void for_held(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * step < end) visit(i, first + i * step);
    }
  }

  template <class Element>
  HOPKERN_DEVICE void hold(Stored<Element> (&held)[kHeld], const Rows& from) const {
#pragma unroll
    for (auto& each : held) each = {};
    if (from.data == nullptr) return;
    for_held([&](int i, int channel) {
      held[i] = *reinterpret_cast<const Stored<Element>*>(from.at<Element>(row, head, channel));
    });
  }

  template <class Element = T>
  HOPKERN_DEVICE Channels read(const Rows& from, int channel) const {
    return load(from.at<Element>(row, head, channel));
  }

  template <class Element = T>
  HOPKERN_DEVICE void write(const Rows& to, int channel, const Channels& values) const {
    store(to.at<Element>(row, head, channel), values);
  }

  HOPKERN_DEVICE float mask() const { return p.mask == nullptr ? 1 : p.mask[row]; }

  // 1 / rms
  HOPKERN_DEVICE float scale(const Stored<X> (&x)[kHeld]) const {
    if (p.weight.data == nullptr) return 1;
    float squares = 0;
#pragma unroll
    for (const auto& each : x) {
#pragma unroll
      for (const float value : each.wide().at) squares += value * value;
    }
    return fast_rsqrt(mean(squares, 0) + p.eps);
  }

  // A kernel's two means each have a slot.
  HOPKERN_DEVICE float mean(float sum, int slot) const {
    const int lanes = step / kChannels;
    for (int lane = 1; lane < lesser(lanes, kWarp); lane *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, lane);
    }
    if (lanes > kWarp) {
      float* sums = dynamic_shared<WarpSums>()[slot];
      if (lane_index() == 0) sums[threadIdx.x / kWarp] = sum;
      __syncthreads();
      sums += (threadIdx.x & -lanes) / kWarp;
      sum = lane_sum(lane_index() < lanes / kWarp ? sums[lane_index()] : 0);
    }
    return sum * fast_reciprocal(static_cast<float>(p.size));
  }

  HOPKERN_DEVICE Channels weighted(Channels x, int channel) const {
    const Channels weight = load<T>(p.weight, channel, 1);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x.at[i] *= p.offset + weight.at[i];
    return x;
  }

  // x turned forward (1) or back (-1). `get` gives the channels that it pairs with.
  template <class Get>
  HOPKERN_DEVICE Channels turned(Channels x, Get get, int channel, float direction) const {
    if (channel >= 2 * p.pairs) return x;
    const bool is_low = channel < p.pairs;
    const int pair = is_low ? channel : channel - p.pairs;
    const Channels partner = get(is_low ? channel + p.pairs : pair);
    const Channels cos = read(p.cos, pair), sin = read(p.sin, pair);
    const float sign = is_low ? -direction : direction;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      x.at[i] = x.at[i] * cos.at[i] + sign * partner.at[i] * sin.at[i];
    }
    return x;
  }

  HOPKERN_DEVICE Channels turned_back(const Channels& grad_out, int channel) const {
    return turned(grad_out, [&](int at) { return read(p.grad_out, at); }, channel, -1);
  }
};

HOPKERN_DEVICE Channels gated(Channels x, const Channels& gate) {
#pragma unroll
  for (int i = 0; i < kChannels; ++i) x.at[i] *= silu(gate.at[i]);
  return x;
}

template <class T, class X>
__global__ void __launch_bounds__(kMostThreads) rms_norm_kernel(const __grid_constant__ Params p) {
  const Head<T, X> head(p);
  wait_for_previous_grid();
  release_next_grid();
  Stored<X> x[kHeld];
  Stored<T> gate[kHeld];
  head.hold(x, p.x);
  head.hold(gate, p.gate);
  const float mask = head.mask(), scale = head.scale(x) * mask;

  const auto partner = [&](int at) { return head.weighted(head.template read<X>(p.x, at), at); };
  head.for_held([&](int i, int channel) {
    Channels y = head.turned(head.weighted(x[i].wide(), channel), partner, channel, 1);
    if (p.gate.data != nullptr) y = gated(y, gate[i].wide());
#pragma unroll
    for (float& value : y.at) value *= scale;
    head.write(p.out, channel, y);
  });
}

template <class T, class X>
__global__ void __launch_bounds__(kMostThreads)
    rms_norm_backward_kernel(const __grid_constant__ Params p) {
  const Head<T, X> head(p);
  wait_for_previous_grid();
  release_next_grid();
  Stored<X> x[kHeld];
  Stored<T> grad_out[kHeld], gate[kHeld];
  head.hold(x, p.x);
  head.hold(grad_out, p.grad_out);
  head.hold(gate, p.gate);
  if (p.grad_residual.data != nullptr) {  // The registers cannot hold it yet.
    head.for_held([&](int, int channel) {
      prefetch_line(p.grad_residual.at<X>(head.row, head.head, channel));
    });
  }
  const float mask = head.mask(), scale = head.scale(x), factor = scale * mask;
  if (p.scales != nullptr && head.first == 0 && head.end > 0) {
    p.scales[head.row * p.heads.value + head.head] = factor;
  }

  Channels gradient[kHeld]{};  // of the normalised x
  float products = 0;
  head.for_held([&](int i, int channel) {
    const Channels own = x[i].wide();
    gradient[i] = head.weighted(head.turned_back(grad_out[i].wide(), channel), channel);
    if (p.gate.data != nullptr) {
      const Channels z = gate[i].wide();
      Channels grad_gate;
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        grad_gate.at[j] = own.at[j] * factor * gradient[i].at[j] * silu_slope(z.at[j]);
      }
      head.write(p.grad_gate, channel, grad_gate);
      gradient[i] = gated(gradient[i], z);
    }
#pragma unroll
    for (int j = 0; j < kChannels; ++j) products += own.at[j] * gradient[i].at[j];
  });
  Stored<X> residual[kHeld];
  head.hold(residual, p.grad_residual);
  const float along_x = p.weight.data == nullptr ? 0 : head.mean(products, 1) * scale * scale;

  head.for_held([&](int i, int channel) {
    const Channels own = x[i].wide();
    Channels grad_x = residual[i].wide();
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      grad_x.at[j] += (gradient[i].at[j] - own.at[j] * along_x) * factor;
    }
    head.template write<X>(p.out, channel, grad_x);
  });
}

// A thread takes eight channels of a run of heads.
template <class T, class X>
__global__ void __launch_bounds__(kThreads)
    rms_norm_weight_kernel(const __grid_constant__ Params p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int lanes = p.size / kChannels, channel = static_cast<int>(thread % lanes) * kChannels;
  const int64_t first = thread / lanes * kRun;
  if (first >= p.count) return;
  Head<T, X> head(p);
  Channels sum{};
  const int end = static_cast<int>(lesser<int64_t>(first + kRun, p.count));
#pragma unroll 4
  for (int index = static_cast<int>(first); index < end; ++index) {
    head.move_to(index);
    const Channels x = head.template read<X>(p.x, channel);
    Channels gradient = head.turned_back(head.read(p.grad_out, channel), channel);
    if (p.gate.data != nullptr) gradient = gated(gradient, head.read(p.gate, channel));
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum.at[i] += x.at[i] * p.scales[index] * gradient.at[i];
  }
  store(p.partial + thread * kChannels, sum);
}

template <class T, class X>
void launch_all(const Call& call, const Params& p) {
  const int threads = greater(kThreads, 1 << p.lanes_log2);
  const LaunchShape heads{.grid = {ceil_div(int64_t{p.count} << p.lanes_log2, threads)},
                          .threads = threads,
                          .dependent_launch = true};
  if (p.grad_out.data == nullptr) {
    return launch<rms_norm_kernel<T, X>, sizeof(WarpSums)>(call, heads, p);
  }
  launch<rms_norm_backward_kernel<T, X>, sizeof(WarpSums)>(call, heads, p);
  if (p.partial == nullptr) return;
  const int64_t runs = ceil_div(int64_t{p.count}, kRun) * (p.size / kChannels);
  launch<rms_norm_weight_kernel<T, X>>(
      call, {.grid = {ceil_div(runs, kThreads)}, .threads = kThreads}, p);
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const RmsNormArgs& args) {
  constexpr int kWidest = kMostThreads * kHeld * kChannels;
  if (args.x.size(-1) > kWidest) return text("the kernel takes at most ", kWidest, " channels");
  const std::string reason = channels_obstacle(args.result(), {args.weight});
  return reason.empty() && args.cos ? channels_obstacle(*args.cos) : reason;
}

void run(gpu::Target /*target*/, const Context& context, const RmsNormArgs& args) {
  const Tensor& x = args.x;
  Call call(context, x.device);
  if (x.numel() == 0) {
    if (args.grad_weight) sum_rows(call, *args.grad_weight, nullptr, 0);
    return call.finish();
  }
  const int size = static_cast<int>(x.size(-1));
  const int64_t count = x.numel() / size, runs = ceil_div(count, kRun);
  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(ceil_div(size / kChannels, kHeld)));
  const Params p{
      .x = input_rows(call, x),
      .gate = input_rows(call, args.gate),
      .cos = input_rows(call, args.cos),
      .sin = input_rows(call, args.sin),
      .out = output_rows(call, args.out),
      .grad_out = input_rows(call, args.grad_out),
      .grad_gate = output_rows(call, args.grad_gate),
      .grad_residual = input_rows(call, args.grad_residual),
      .weight = args.weight ? parameter_of(call, *args.weight) : Parameter{},
      .mask = args.mask ? static_cast<const float*>(call.contiguous(*args.mask).data) : nullptr,
      .scales = args.grad_weight ? call.scratch<float>(count) : nullptr,
      .partial = args.grad_weight ? call.scratch<float>(runs * size) : nullptr,
      .offset = static_cast<float>(args.offset),
      .eps = static_cast<float>(args.eps),
      .heads = Divisor(heads_of(x)),
      .count = static_cast<int>(count),
      .size = size,
      .pairs = args.cos ? static_cast<int>(args.cos->size(1)) : 0,
      .lanes_log2 = std::countr_zero(lanes)};
  with_half(args.result().dtype, [&]<class T>(T) {
    x.dtype == DType::kFloat32 ? launch_all<T, float>(call, p) : launch_all<T, T>(call, p);
  });
  if (args.grad_weight) sum_rows(call, *args.grad_weight, p.partial, runs);
  call.finish();
}

}  // namespace hopkern
