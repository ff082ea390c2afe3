// A warp walks along a run of tokens, with four channels in each thread, and loads a few tokens
// ahead. The backward pass recomputes the convolution, for its own tokens and the three after them.
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "gpu/sums.h"
#include "gpu/warp.cuh"
#include "ops/conv/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kTaps = 4;
constexpr int kHalo = kTaps - 1;
constexpr int kOwn = 4;       // channels: with eight, too few threads fit to hide their loads
constexpr int kWalk = kWarp;  // tokens: a lane looks up each one's position
constexpr int kGroup = 4;     // tokens that are loaded together

enum class Pass : uint8_t { kForward, kBackward, kWithWeight };

// The tokens whose results a walk gives.
HOPKERN_HOST_DEVICE constexpr int run_of(Pass pass) {
  return pass == Pass::kForward ? kWalk : kWalk - kHalo;
}

struct Params {
  Rows x, out, grad_out;
  Parameter weight;
  float* partial;  // [runs, D, taps]: the weight's gradient over each
  Indices positions;
  Divisor length;
  Divisor blocks;  // across a token
  int tokens, channels;
};

struct Own {
  float at[kOwn];
};

HOPKERN_DEVICE void add_product(Own& sum, const Own& a, const Own& b) {
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sum.at[i] += a.at[i] * b.at[i];
}

template <class T, Pass kPass>
struct Walk {
  const Params& p;
  int first, channel;
  uint32_t sees[kTaps];  // Bit t of sees[back]: token t exists, and reaches that far back.
  // Each by how far back the tap reaches.
  Own weight[kTaps], x[kTaps], grad_x[kTaps]{}, grad_weight[kTaps]{};

  struct Group {
    uint2 x[kGroup], grad_out[kGroup];
  };

  HOPKERN_DEVICE void find_reach() {
    const int token = lesser(first + lane_index(), p.tokens - 1);
    const int64_t position = p.positions ? p.positions[token] : p.length.remainder(token);
    const auto reach = static_cast<int>(clamp<int64_t>(position, 0, lesser(token, kHalo)));
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      sees[back] = __ballot_sync(kAllLanes, token == first + lane_index() && back <= reach);
    }
  }

  HOPKERN_DEVICE void read_weight() {
#pragma unroll
    for (int part = 0; part < kOwn * kTaps; part += kChannels) {
      const Channels taps = load<T>(p.weight, int64_t{channel} * kTaps + part);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        weight[kHalo - i % kTaps].at[(part + i) / kTaps] = taps.at[i];
      }
    }
  }

  // Tokens outside the tensor repeat its edge. `sees` keeps them out of every result.
  HOPKERN_DEVICE uint2 read(const Rows& from, int t) const {
    return *reinterpret_cast<const uint2*>(
        from.at<T>(clamp(first + t, 0, p.tokens - 1), 0, channel));
  }

  HOPKERN_DEVICE Group read_group(int start) const {
    Group group{};
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      group.x[i] = read(p.x, start + i);
      if constexpr (kPass != Pass::kForward) group.grad_out[i] = read(p.grad_out, start + i);
    }
    return group;
  }

  HOPKERN_DEVICE static Own wide(uint2 bits) {
    const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y);
    return {a.x, a.y, b.x, b.y};
  }

  HOPKERN_DEVICE void write(int t, const Own& y) const {
    if (t < 0 || first + t >= p.tokens) return;
    *reinterpret_cast<uint2*>(p.out.at<T>(first + t, 0, channel)) = {pack<T>(y.at[0], y.at[1]),
                                                                     pack<T>(y.at[2], y.at[3])};
  }

  // With kSeesAll, no sequence starts near token t.
  template <bool kSeesAll>
  HOPKERN_DEVICE void take(int t, uint2 x_bits, uint2 grad_bits) {
    const auto for_taps = [&](auto visit) {
#pragma unroll
      for (int back = 0; back < kTaps; ++back) {
        if (kSeesAll || (sees[back] >> t & 1) != 0) visit(back);
      }
    };
#pragma unroll
    for (int back = kHalo; back > 0; --back) x[back] = x[back - 1], grad_x[back] = grad_x[back - 1];
    x[0] = wide(x_bits), grad_x[0] = {};
    Own sum{};
    for_taps([&](int back) { add_product(sum, weight[back], x[back]); });
    if constexpr (kPass == Pass::kForward) {
#pragma unroll
      for (float& value : sum.at) value = silu(value);
      write(t, sum);
    } else {
      Own grad_sum = wide(grad_bits);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) grad_sum.at[i] *= silu_slope(sum.at[i]);
      for_taps([&](int back) { add_product(grad_x[back], weight[back], grad_sum); });
      write(t - kHalo, grad_x[kHalo]);
      if (kPass == Pass::kWithWeight && t < run_of(kPass)) {
        for_taps([&](int back) { add_product(grad_weight[back], x[back], grad_sum); });
      }
    }
  }

  template <bool kSeesAll>
  HOPKERN_DEVICE void take_group(int start, const Group& group) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) take<kSeesAll>(start + i, group.x[i], group.grad_out[i]);
  }
};

template <class T, Pass kPass>
__global__ void __launch_bounds__(kThreads) causal_conv_kernel(const __grid_constant__ Params p) {
  const int block = static_cast<int>(blockIdx.x), run = p.blocks.quotient(block);
  Walk<T, kPass> walk{
      p, run * run_of(kPass),
      (p.blocks.remainder(block) * kThreads + static_cast<int>(threadIdx.x)) * kOwn};
  wait_for_previous_grid();
  release_next_grid();
  walk.find_reach();
  if (walk.channel >= p.channels) return;
  auto next = walk.read_group(0);
#pragma unroll
  for (int back = 0; back < kHalo; ++back) walk.x[back] = walk.wide(walk.read(p.x, -1 - back));
  walk.read_weight();

#pragma unroll 1
  for (int start = 0; start < kWalk; start += kGroup) {
    const auto group = next;
    if (start + kGroup < kWalk) next = walk.read_group(start + kGroup);
    if ((~walk.sees[kHalo] >> start & ((1U << kGroup) - 1)) == 0) {
      walk.template take_group<true>(start, group);
    } else {
      walk.template take_group<false>(start, group);
    }
  }
  if constexpr (kPass == Pass::kWithWeight) {
    auto* to = reinterpret_cast<float4*>(p.partial) + int64_t{run} * p.channels + walk.channel;
    const Own* sums = walk.grad_weight;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      to[i] = {sums[3].at[i], sums[2].at[i], sums[1].at[i], sums[0].at[i]};
    }
  }
}

template <Pass kPass>
void launch_pass(Call& call, const CausalConvArgs& args, Params p) {
  const int64_t runs = ceil_div(p.tokens, run_of(kPass));
  if (args.grad_weight) p.partial = call.scratch<float>(runs * args.grad_weight->numel());
  const LaunchShape shape{
      .grid = {runs * p.blocks.value}, .threads = kThreads, .dependent_launch = true};
  with_half(args.x.dtype,
            [&]<class T>(T) { launch<causal_conv_kernel<T, kPass>>(call, shape, p); });
  if (args.grad_weight) sum_rows(call, *args.grad_weight, p.partial, runs);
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
  const int tokens = static_cast<int>(x.size(0)), channels = static_cast<int>(x.size(1));
  const Params p{.x = input_rows(call, x),
                 .out = output_rows(call, args.out),
                 .grad_out = input_rows(call, args.grad_out),
                 .weight = parameter_of(call, args.weight),
                 .positions = Indices(args.positions),
                 .length = Divisor(static_cast<int>(lesser<int64_t>(args.length, tokens))),
                 .blocks = Divisor(ceil_div(channels, kThreads * kOwn)),
                 .tokens = tokens,
                 .channels = channels};
  if (args.grad_weight) {
    launch_pass<Pass::kWithWeight>(call, args, p);
  } else if (args.grad_out) {
    launch_pass<Pass::kBackward>(call, args, p);
  } else {
    launch_pass<Pass::kForward>(call, args, p);
  }
  call.finish();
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
