// A thread takes eight channels, and one draw of 128 bits.
#include "gpu/channels.cuh"
#include "gpu/dropout_mask.h"
#include "ops/dropout/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct Params {
  Rows x, out;
  const uint64_t* seed;
  Divisor lanes;  // threads across a row
  int threads;
  DropoutMask mask;
};

template <class T>
__global__ void __launch_bounds__(kThreads) dropout_kernel(const __grid_constant__ Params p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_grid();
  release_next_grid();
  if (thread >= p.threads) return;
  const int row = p.lanes.quotient(static_cast<int>(thread));
  const int channel = p.lanes.remainder(static_cast<int>(thread)) * kChannels;
  const uint4 bits = load_bits(p.x.at<T>(row, 0, channel));
  Channels out = widen<T>(p.mask.apply(bits, *p.seed, row, channel));
#pragma unroll
  for (float& value : out.at) value *= p.mask.scale;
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
  const Params p{.x = input_rows(call, x),
                 .out = output_rows(call, args.out),
                 .seed = static_cast<const uint64_t*>(args.seed.data),
                 .lanes = Divisor(static_cast<int>(x.size(1) / kChannels)),
                 .threads = static_cast<int>(x.numel() / kChannels),
                 .mask = {args.stream, args.probability}};
  launch_last<dropout_kernel<Half>, dropout_kernel<BFloat16>>(
      call, x.dtype, ceil_div(int64_t{p.threads}, kThreads), kThreads, p);
}

}  // namespace hopkern
