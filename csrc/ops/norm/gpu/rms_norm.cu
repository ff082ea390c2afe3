// Up to a warp's lanes share a head. They read it twice, once for its sums and then from the cache.
#include <bit>

#include "gpu/channels.cuh"
#include "ops/norm/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

struct Params {
  Rows x, gate, cos, sin, out, grad_out, grad_gate, grad_residual;
  Parameter weight;
  float offset, eps;
  Divisor heads;
  int count;  // of heads, in all rows
  int size;   // channels in one
  int pairs;  // of channels that turn
  int lanes_log2;
};

template <class T>
struct Head {
  const Params& p;
  int row, head;
  int first, step;  // this thread's channels
  bool is_real;     // threads past the end repeat the last head, so that shuffles have whole warps

  HOPKERN_DEVICE explicit Head(const Params& params) : p(params) {
    const int64_t own = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> p.lanes_log2;
    const int index = static_cast<int>(lesser<int64_t>(own, p.count - 1));
    row = p.heads.quotient(index);
    head = p.heads.remainder(index);
    step = kChannels << p.lanes_log2;
    first = (static_cast<int>(threadIdx.x) * kChannels) & (step - 1);
    is_real = own == index;
  }

  HOPKERN_DEVICE Channels read(const Rows& from, int channel) const {
    return load(from.at<T>(row, head, channel));
  }

  HOPKERN_DEVICE void write(const Rows& to, int channel, const Channels& values) const {
    store(to.at<T>(row, head, channel), values);
  }

  HOPKERN_DEVICE float mean(float sum) const {
    for (int lane = 1; lane < step / kChannels; lane *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, lane);
    }
    return sum / static_cast<float>(p.size);
  }

  HOPKERN_DEVICE Channels weighted(Channels x, int channel) const {
    const Channels weight = load<T>(p.weight, channel);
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

  // The gradient of the normalised x, before its weight.
  HOPKERN_DEVICE Channels gradient(int channel) const {
    const auto grad_out = [&](int at) { return read(p.grad_out, at); };
    return weighted(gated(turned(grad_out, channel, -1), channel), channel);
  }
};

HOPKERN_DEVICE float dot(const Channels& a, const Channels& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) rms_norm_kernel(const __grid_constant__ Params p) {
  const Head<T> head(p);
  float squares = 0;
  for (int channel = head.first; channel < p.size; channel += head.step) {
    const Channels x = head.read(p.x, channel);
    squares += dot(x, x);
  }
  const float scale = fast_rsqrt(head.mean(squares) + p.eps);
  if (!head.is_real) return;

  const auto weighted = [&](int at) { return head.weighted(head.read(p.x, at), at); };
  for (int channel = head.first; channel < p.size; channel += head.step) {
    Channels y = head.gated(head.turned(weighted, channel, 1), channel);
#pragma unroll
    for (float& value : y.at) value *= scale;
    head.write(p.out, channel, y);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    rms_norm_backward_kernel(const __grid_constant__ Params p) {
  const Head<T> head(p);
  float squares = 0, products = 0;
  for (int channel = head.first; channel < p.size; channel += head.step) {
    const Channels x = head.read(p.x, channel);
    squares += dot(x, x);
    products += dot(x, head.gradient(channel));
  }
  const float scale = fast_rsqrt(head.mean(squares) + p.eps);
  const float along_x = head.mean(products) * scale * scale;
  if (!head.is_real) return;

  for (int channel = head.first; channel < p.size; channel += head.step) {
    const Channels x = head.read(p.x, channel), gradient = head.gradient(channel);
    Channels grad_x{};
    if (p.grad_residual.data != nullptr) grad_x = head.read(p.grad_residual, channel);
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
    head.write(p.out, channel, grad_x);
  }
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const RmsNormArgs& args) {
  const std::string reason = channels_obstacle(args.x, {args.weight});
  return reason.empty() && args.cos ? channels_obstacle(*args.cos) : reason;
}

void run(gpu::Target /*target*/, const Context& context, const RmsNormArgs& args) {
  const Tensor& x = args.x;
  if (x.numel() == 0) return;
  Call call(context, x.device);
  const int size = static_cast<int>(x.size(-1));
  const unsigned lanes = std::bit_floor(static_cast<unsigned>(lesser(size / kChannels, kWarp)));
  const Params p{.x = input_rows(call, x),
                 .gate = input_rows(call, args.gate),
                 .cos = input_rows(call, args.cos),
                 .sin = input_rows(call, args.sin),
                 .out = output_rows(call, args.out),
                 .grad_out = input_rows(call, args.grad_out),
                 .grad_gate = output_rows(call, args.grad_gate),
                 .grad_residual = input_rows(call, args.grad_residual),
                 .weight = parameter_of(call, args.weight),
                 .offset = static_cast<float>(args.offset),
                 .eps = static_cast<float>(args.eps),
                 .heads = Divisor(heads_of(x)),
                 .count = static_cast<int>(x.numel() / size),
                 .size = size,
                 .pairs = args.cos ? static_cast<int>(args.cos->size(1)) : 0,
                 .lanes_log2 = std::countr_zero(lanes)};
  const int64_t blocks = ceil_div(int64_t{p.count} * lanes, kThreads);
  if (args.grad_out) {
    launch_last<rms_norm_backward_kernel<Half>, rms_norm_backward_kernel<BFloat16>>(
        call, x.dtype, blocks, kThreads, p);
  } else {
    launch_last<rms_norm_kernel<Half>, rms_norm_kernel<BFloat16>>(call, x.dtype, blocks, kThreads,
                                                                  p);
  }
}

}  // namespace hopkern
