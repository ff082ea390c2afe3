// A thread takes eight channels of a short run of tokens, and loads all that it needs at once.
// The backward pass recomputes the convolution, for its own tokens and for the three after them.
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "gpu/sums.h"
#include "ops/conv/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kTaps = 4;
constexpr int kHalo = kTaps - 1;
constexpr int kRun = 8;  // tokens: the backward pass's loads must fit in registers
// Runs that a thread sums for the weight's gradient. The sums then take an eighth of x's bytes.
constexpr int kRuns = 8;

struct Params {
  Rows x, out, grad_out;
  Parameter weight;
  float* partial;  // [spans of kRuns runs, D, taps]: the weight's gradient over each
  Indices positions;
  Divisor length;
  Divisor lanes;  // threads across a token
  int tokens, threads;
};

template <class T>
struct Run {
  const Params& p;
  int first, channel;
  Channels weight[kTaps];  // by how far back the tap reaches

  HOPKERN_DEVICE Run(const Params& params, int thread)
      : p(params),
        first(p.lanes.quotient(thread) * kRun),
        channel(p.lanes.remainder(thread) * kChannels) {
#pragma unroll
    for (int part = 0; part < kTaps; ++part) {
      const Channels taps = load<T>(p.weight, int64_t{channel} * kTaps + part * kChannels);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        weight[kHalo - i % kTaps].at[(part * kChannels + i) / kTaps] = taps.at[i];
      }
    }
  }

  // Tokens outside the tensor repeat its edge. find_reach keeps them out of every result.
  template <int kCount>
  HOPKERN_DEVICE void read(uint4 (&bits)[kCount], const Rows& from, int start) const {
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      bits[t] = load_bits(from.at<T>(clamp(first + start + t, 0, p.tokens - 1), 0, channel));
    }
  }

  // How far back each token sees. Negative past the end.
  template <int kCount>
  HOPKERN_DEVICE void find_reach(int (&reach)[kCount]) const {
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      const int token = lesser(first + t, p.tokens - 1);
      const int64_t position = p.positions ? p.positions[token] : p.length.remainder(token);
      const int most = lesser(token, kHalo);
      reach[t] = token == first + t ? static_cast<int>(clamp<int64_t>(position, 0, most)) : -1;
    }
  }

  HOPKERN_DEVICE void add_tap(Channels& sum, int back, const Channels& x) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum.at[i] += weight[back].at[i] * x.at[i];
  }

  // `x` begins kHalo tokens before the run.
  template <int kCount>
  HOPKERN_DEVICE Channels convolve(const uint4 (&x)[kCount], int t, int reach) const {
    Channels sum{};
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      if (back <= reach) add_tap(sum, back, widen<T>(x[kHalo + t - back]));
    }
    return sum;
  }

  // The gradient of that sum.
  template <int kCount>
  HOPKERN_DEVICE Channels gradient(const uint4 (&x)[kCount], int t, int reach,
                                   const uint4& grad_out) const {
    const Channels sum = convolve(x, t, reach);
    Channels result = widen<T>(grad_out);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) result.at[i] *= silu_slope(sum.at[i]);
    return result;
  }

  HOPKERN_DEVICE void write(int t, const Channels& values) const {
    if (first + t < p.tokens) store(p.out.at<T>(first + t, 0, channel), values);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) causal_conv_kernel(const __grid_constant__ Params p) {
  const int thread = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (thread >= p.threads) return;
  const Run<T> run(p, thread);
  uint4 x[kHalo + kRun];
  int reach[kRun];
  run.read(x, p.x, -kHalo);
  run.find_reach(reach);
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    Channels y = run.convolve(x, t, reach[t]);
#pragma unroll
    for (float& value : y.at) value = silu(value);
    run.write(t, y);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    causal_conv_backward_kernel(const __grid_constant__ Params p) {
  const int thread = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (thread >= p.threads) return;
  const Run<T> run(p, thread);
  uint4 x[kHalo + kRun + kHalo], grad_out[kRun + kHalo];
  int reach[kRun + kHalo];
  run.read(x, p.x, -kHalo);
  run.read(grad_out, p.grad_out, 0);
  run.find_reach(reach);
  Channels grad_x[kRun]{};
#pragma unroll
  for (int t = 0; t < kRun + kHalo; ++t) {
    const Channels grad_sum = run.gradient(x, t, reach[t], grad_out[t]);
#pragma unroll
    for (int source = 0; source < kRun; ++source) {
      const int back = t - source;
      if (back >= 0 && back < kTaps && back <= reach[t])
        run.add_tap(grad_x[source], back, grad_sum);
      if (back == kHalo) run.write(source, grad_x[source]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    causal_conv_weight_kernel(const __grid_constant__ Params p) {
  const int thread = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (thread >= p.threads) return;
  Run<T> run(p, thread);
  run.first *= kRuns;
  Channels sums[kTaps]{};  // as they lie in memory: channel by channel, the oldest tap first
#pragma unroll 1
  for (int left = kRuns; left > 0 && run.first < p.tokens; --left, run.first += kRun) {
    uint4 x[kHalo + kRun], grad_out[kRun];
    int reach[kRun];
    run.read(x, p.x, -kHalo);
    run.read(grad_out, p.grad_out, 0);
    run.find_reach(reach);
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      const Channels grad_sum = run.gradient(x, t, reach[t], grad_out[t]);
#pragma unroll
      for (int back = 0; back < kTaps; ++back) {
        if (back > reach[t]) continue;
        const Channels earlier = widen<T>(x[kHalo + t - back]);
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          const int place = i * kTaps + kHalo - back;
          sums[place / kChannels].at[place % kChannels] += grad_sum.at[i] * earlier.at[i];
        }
      }
    }
  }
#pragma unroll
  for (int part = 0; part < kTaps; ++part) {
    store(p.partial + (int64_t{thread} * kTaps + part) * kChannels, sums[part]);
  }
}

void launch_weight_gradient(Call& call, const CausalConvArgs& args, const Tensor& out, Params p) {
  const int spans = ceil_div(p.tokens, kRuns * kRun);
  p.threads = spans * p.lanes.value;
  p.partial = call.scratch<float>(spans * out.numel());
  const LaunchShape shape{.grid = {ceil_div(int64_t{p.threads}, kThreads)}, .threads = kThreads};
  with_half(args.x.dtype,
            [&]<class T>(T) { launch<causal_conv_weight_kernel<T>>(call, shape, p); });
  sum_rows(call, out, p.partial, spans);
}

// In a step of generation, a thread takes two channels, whose taps are 16 bytes of the history.
constexpr int kPair = kChannels / kTaps;

struct StepParams {
  Rows x, out;
  void* history;
  Parameter weight;
  Divisor lanes;  // threads across a sequence
  int threads;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    causal_conv_step_kernel(const __grid_constant__ StepParams p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_grid();
  release_next_grid();
  if (index >= p.threads) return;
  const int row = p.lanes.quotient(static_cast<int>(index));
  const int channel = p.lanes.remainder(static_cast<int>(index)) * kPair;
  T* const history = static_cast<T*>(p.history) + index * kChannels;
  const Channels weight = load<T>(p.weight, int64_t{channel} * kTaps), old = load(history);
  const float2 x = unpack<T>(*reinterpret_cast<const uint32_t*>(p.x.at<T>(row, 0, channel)));

  const Channels window{old.at[1], old.at[2], old.at[3], x.x, old.at[5], old.at[6], old.at[7], x.y};
  float sums[kPair]{};
#pragma unroll
  for (int i = kChannels - 1; i >= 0; --i) {  // in causal_conv's order, for the same bits
    sums[i / kTaps] += weight.at[i] * window.at[i];
  }
  store(history, window);
  *reinterpret_cast<uint32_t*>(p.out.at<T>(row, 0, channel)) =
      pack<T>(silu(sums[0]), silu(sums[1]));
}

std::string convolution_obstacle(const Tensor& x, const Tensor& weight) {
  if (weight.size(1) != kTaps) return text("the kernel takes 4 taps, not ", weight.size(1));
  return channels_obstacle(x, {weight});
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const CausalConvArgs& args) {
  if (args.x.size(0) >= 1 << 30) return "the kernel takes fewer than 2^30 tokens";
  return convolution_obstacle(args.x, args.weight);
}

void run(gpu::Target /*target*/, const Context& context, const CausalConvArgs& args) {
  const Tensor& x = args.x;
  Call call(context, x.device);
  if (x.numel() == 0) {
    if (args.grad_weight) sum_rows(call, *args.grad_weight, nullptr, 0);
    return call.finish();
  }
  const int tokens = static_cast<int>(x.size(0)), lanes = static_cast<int>(x.size(1) / kChannels);
  const Params p{.x = input_rows(call, x),
                 .out = output_rows(call, args.out),
                 .grad_out = input_rows(call, args.grad_out),
                 .weight = parameter_of(call, args.weight),
                 .positions = Indices(args.positions),
                 .length = Divisor(static_cast<int>(lesser<int64_t>(args.length, tokens))),
                 .lanes = Divisor(lanes),
                 .tokens = tokens,
                 .threads = ceil_div(tokens, kRun) * lanes};
  const int64_t blocks = ceil_div(int64_t{p.threads}, kThreads);
  if (args.grad_weight) launch_weight_gradient(call, args, *args.grad_weight, p);
  if (args.grad_out) {
    launch_last<causal_conv_backward_kernel<Half>, causal_conv_backward_kernel<BFloat16>>(
        call, x.dtype, blocks, kThreads, p);
  } else {
    launch_last<causal_conv_kernel<Half>, causal_conv_kernel<BFloat16>>(call, x.dtype, blocks,
                                                                        kThreads, p);
  }
}

std::string obstacle(gpu::Target /*target*/, const CausalConvStepArgs& args) {
  if (args.x.numel() / kPair > std::numeric_limits<int>::max()) {
    return "the kernel takes fewer than 2^32 elements";
  }
  return convolution_obstacle(args.x, args.weight);
}

void run(gpu::Target /*target*/, const Context& context, const CausalConvStepArgs& args) {
  const Tensor& x = args.x;
  if (x.numel() == 0) return;
  Call call(context, x.device);
  const StepParams p{.x = input_rows(call, x),
                     .out = output_rows(call, args.out),
                     .history = call.contiguous_output(args.history, /*keep=*/true).data,
                     .weight = parameter_of(call, args.weight),
                     .lanes = Divisor(static_cast<int>(x.size(1) / kPair)),
                     .threads = static_cast<int>(x.numel() / kPair)};
  const LaunchShape shape{.grid = {ceil_div(int64_t{p.threads}, kThreads)},
                          .threads = kThreads,
                          .dependent_launch = true};
  with_half(x.dtype, [&]<class T>(T) { launch<causal_conv_step_kernel<T>>(call, shape, p); });
  call.finish();
}

}  // namespace hopkern
