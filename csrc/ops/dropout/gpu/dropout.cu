// A thread takes eight channels, and one draw of 128 bits.
#include <cmath>

#include "core/philox.h"
#include "gpu/channels.cuh"
#include "ops/dropout/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct Params {
  Rows x, addend, out;
  const uint64_t* seed;
  Divisor lanes;  // threads across a row
  int threads;
  uint32_t stream, threshold;
  float scale;
};

template <class T>
__global__ void __launch_bounds__(kThreads) dropout_kernel(const __grid_constant__ Params p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread >= p.threads) return;
  const int row = p.lanes.quotient(static_cast<int>(thread));
  const int lane = p.lanes.remainder(static_cast<int>(thread)), channel = lane * kChannels;
  const Channels x = load(p.x.at<T>(row, 0, channel));
  Channels out = p.addend.data == nullptr ? Channels{} : load(p.addend.at<T>(row, 0, channel));
  const PhiloxWords words =
      philox(*p.seed, {static_cast<uint32_t>(row), static_cast<uint32_t>(lane), p.stream, 0});
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const uint32_t bits = (words.at[i / 2] >> (i % 2 * 16)) & 0xffff;
    out.at[i] += x.at[i] * (bits < p.threshold ? 0 : p.scale);
  }
  store(p.out.at<T>(row, 0, channel), out);
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const DropoutArgs& args) {
  return channels_obstacle(args.x);
}

void run(gpu::Target /*target*/, const Context& context, const DropoutArgs& args) {
  const Tensor& x = args.x;
  if (x.numel() == 0) return;
  Call call(context, x.device);
  const double kept = 1 - args.probability;
  const Params p{.x = input_rows(call, x),
                 .addend = input_rows(call, args.addend),
                 .out = output_rows(call, args.out),
                 .seed = static_cast<const uint64_t*>(args.seed.data),
                 .lanes = Divisor(static_cast<int>(x.size(1) / kChannels)),
                 .threads = static_cast<int>(x.numel() / kChannels),
                 .stream = static_cast<uint32_t>(args.stream),
                 .threshold = static_cast<uint32_t>(std::ceil(args.probability * 0x1p16)),
                 .scale = kept > 0 ? static_cast<float>(1 / kept) : 0};
  launch_last<dropout_kernel<Half>, dropout_kernel<BFloat16>>(
      call, x.dtype, ceil_div(int64_t{p.threads}, kThreads), kThreads, p);
}

}  // namespace hopkern
