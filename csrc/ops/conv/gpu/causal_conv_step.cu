// A thread takes two channels, whose taps are 16 bytes of the history.
#include "ops/conv/entries.h"
#include "ops/conv/gpu/taps.cuh"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kPair = kChannels / kConvTaps;

struct Params {
  Rows x, out;
  void* history;
  Parameter weight;
  Divisor lanes;  // threads across a sequence
  int threads;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    causal_conv_step_kernel(const __grid_constant__ Params p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.threads) return;
  const int row = p.lanes.quotient(static_cast<int>(index));
  const int channel = p.lanes.remainder(static_cast<int>(index)) * kPair;
  T* const history = static_cast<T*>(p.history) + index * kChannels;
  const Channels weight = load<T>(p.weight, int64_t{channel} * kConvTaps), old = load(history);
  const float2 x = unpack<T>(*reinterpret_cast<const uint32_t*>(p.x.at<T>(row, 0, channel)));

  const Channels window{old.at[1], old.at[2], old.at[3], x.x, old.at[5], old.at[6], old.at[7], x.y};
  float sums[kPair]{};
#pragma unroll
  for (int i = kChannels - 1; i >= 0; --i) {  // in causal_conv's order, for the same bits
    sums[i / kConvTaps] += weight.at[i] * window.at[i];
  }
  store(history, window);
  *reinterpret_cast<uint32_t*>(p.out.at<T>(row, 0, channel)) =
      pack<T>(silu(sums[0]), silu(sums[1]));
}

}  // namespace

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
  const Params p{.x = input_rows(call, x),
                 .out = output_rows(call, args.out),
                 .history = call.contiguous_output(args.history, /*keep=*/true).data,
                 .weight = parameter_of(call, args.weight),
                 .lanes = Divisor(static_cast<int>(x.size(1) / kPair)),
                 .threads = static_cast<int>(x.numel() / kPair)};
  launch_last<causal_conv_step_kernel<Half>, causal_conv_step_kernel<BFloat16>>(
      call, x.dtype, ceil_div(int64_t{p.threads}, kThreads), kThreads, p);
}

}  // namespace hopkern
