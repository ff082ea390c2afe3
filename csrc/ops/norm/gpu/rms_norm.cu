// Up to a warp's lanes share a head. They read it twice, once for its sums and then from the cache.
#include <bit>

#include "gpu/channels.cuh"
#include "gpu/sums.h"
#include "ops/norm/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
// Heads that a thread sums for the weight's gradient. The sums then take an eighth of x's bytes.
constexpr int kRun = 16;

struct Params {
  Rows x, gate, cos, sin, out, grad_out, grad_gate, grad_residual;
  Parameter weight;  // null if there is no norm
  float* scales;     // [count], for the weight's gradient: each head's 1 / rms
  float* partial;    // [runs, size]: that gradient over each run of heads
  float offset, eps;
  Divisor heads;
  int count;  // of heads, in all rows
  int size;   // channels in one
  int pairs;  // of channels that turn
  int lanes_log2;
};

// T is the result's type, and X is x's.
template <class T, class X>
struct Head {
  const Params& p;
  int row, head;
  int first, step;  // this thread's channels
  bool is_real;     // threads past the end repeat the last head, so that shuffles have whole warps

  HOPKERN_DEVICE explicit Head(const Params& params) : p(params) {
    const int64_t own = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> p.lanes_log2;
    const int index = static_cast<int>(lesser<int64_t>(own, p.count - 1));
    move_to(index);
    step = kChannels << p.lanes_log2;
    first = (static_cast<int>(threadIdx.x) * kChannels) & (step - 1);
    is_real = own == index;
  }

  HOPKERN_DEVICE void move_to(int index) {
    row = p.heads.quotient(index);
    head = p.heads.remainder(index);
  }

  template <class Element = T>
  HOPKERN_DEVICE Channels read(const Rows& from, int channel) const {
    return load(from.at<Element>(row, head, channel));
  }

  template <class Element = T>
  HOPKERN_DEVICE void write(const Rows& to, int channel, const Channels& values) const {
    store(to.at<Element>(row, head, channel), values);
  }

  HOPKERN_DEVICE Channels x(int channel) const { return read<X>(p.x, channel); }

  // The channels that the norm's sums run over.
  HOPKERN_DEVICE int summed() const { return p.weight.data == nullptr ? 0 : p.size; }

  HOPKERN_DEVICE float scale(float squares) const {
    return summed() == 0 ? 1 : fast_rsqrt(mean(squares) + p.eps);
  }

  HOPKERN_DEVICE float mean(float sum) const {
    for (int lane = 1; lane < step / kChannels; lane *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, lane);
    }
    return sum / static_cast<float>(p.size);
  }

  HOPKERN_DEVICE Channels weighted(Channels x, int channel) const {
    const Channels weight = load<T>(p.weight, channel, 1);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x.at[i] *= p.offset + weight.at[i];
    return x;
  }

  HOPKERN_DEVICE Channels gated(Channels x, int channel) const {
    if (p.gate.data == nullptr) return x;
    const Channels gate = read(p.gate, channel);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x.at[i] *= silu(gate.at[i]);
    return x;
  }

  // What `get` gives for these channels, turned forward (1) or back (-1).
  template <class Get>
  HOPKERN_DEVICE Channels turned(Get get, int channel, float direction) const {
    Channels x = get(channel);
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

  // The gradient of the normalised x times its weight.
  HOPKERN_DEVICE Channels weighted_gradient(int channel) const {
    const auto grad_out = [&](int at) { return read(p.grad_out, at); };
    return gated(turned(grad_out, channel, -1), channel);
  }

  // And of the normalised x.
  HOPKERN_DEVICE Channels gradient(int channel) const {
    return weighted(weighted_gradient(channel), channel);
  }
};

HOPKERN_DEVICE float dot(const Channels& a, const Channels& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

template <class T, class X>
__global__ void __launch_bounds__(kThreads) rms_norm_kernel(const __grid_constant__ Params p) {
  const Head<T, X> head(p);
  float squares = 0;
  for (int channel = head.first; channel < head.summed(); channel += head.step) {
    const Channels x = head.x(channel);
    squares += dot(x, x);
  }
  const float scale = head.scale(squares);
  if (!head.is_real) return;

  const auto weighted = [&](int at) { return head.weighted(head.x(at), at); };
  for (int channel = head.first; channel < p.size; channel += head.step) {
    Channels y = head.gated(head.turned(weighted, channel, 1), channel);
#pragma unroll
    for (float& value : y.at) value *= scale;
    head.write(p.out, channel, y);
  }
}

template <class T, class X>
__global__ void __launch_bounds__(kThreads)
    rms_norm_backward_kernel(const __grid_constant__ Params p) {
  const Head<T, X> head(p);
  float squares = 0, products = 0;
  for (int channel = head.first; channel < head.summed(); channel += head.step) {
    const Channels x = head.x(channel);
    squares += dot(x, x);
    products += dot(x, head.gradient(channel));
  }
  const float scale = head.scale(squares);
  const float along_x = head.mean(products) * scale * scale;
  if (!head.is_real) return;
  if (p.scales != nullptr && head.first == 0)
    p.scales[head.row * p.heads.value + head.head] = scale;

  for (int channel = head.first; channel < p.size; channel += head.step) {
    const Channels x = head.x(channel), gradient = head.gradient(channel);
    Channels grad_x{};
    if (p.grad_residual.data != nullptr) grad_x = head.template read<X>(p.grad_residual, channel);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      grad_x.at[i] += (gradient.at[i] - x.at[i] * along_x) * scale;
    }
    if (p.gate.data != nullptr) {
      const Channels gate = head.read(p.gate, channel), grad_out = head.read(p.grad_out, channel);
      Channels grad_gate = head.weighted(x, channel);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        grad_gate.at[i] *= scale * grad_out.at[i] * silu_slope(gate.at[i]);
      }
      head.write(p.grad_gate, channel, grad_gate);
    }
    head.template write<X>(p.out, channel, grad_x);
  }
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
    const Channels x = head.x(channel), gradient = head.weighted_gradient(channel);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum.at[i] += x.at[i] * p.scales[index] * gradient.at[i];
  }
  store(p.partial + thread * kChannels, sum);
}

template <class T, class X>
void launch_all(const Call& call, const Params& p) {
  const auto shape = [](int64_t threads) {
    return LaunchShape{.grid = {ceil_div(threads, kThreads)}, .threads = kThreads};
  };
  const LaunchShape heads = shape(int64_t{p.count} << p.lanes_log2);
  if (p.grad_out.data == nullptr) return launch<rms_norm_kernel<T, X>>(call, heads, p);
  launch<rms_norm_backward_kernel<T, X>>(call, heads, p);
  if (p.partial == nullptr) return;
  launch<rms_norm_weight_kernel<T, X>>(
      call, shape(ceil_div(int64_t{p.count}, kRun) * (p.size / kChannels)), p);
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const RmsNormArgs& args) {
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
  const unsigned lanes = std::bit_floor(static_cast<unsigned>(lesser(size / kChannels, kWarp)));
  const Params p{.x = input_rows(call, x),
                 .gate = input_rows(call, args.gate),
                 .cos = input_rows(call, args.cos),
                 .sin = input_rows(call, args.sin),
                 .out = output_rows(call, args.out),
                 .grad_out = input_rows(call, args.grad_out),
                 .grad_gate = output_rows(call, args.grad_gate),
                 .grad_residual = input_rows(call, args.grad_residual),
                 .weight = args.weight ? parameter_of(call, *args.weight) : Parameter{},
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
