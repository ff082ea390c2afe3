// One pass over memory in each direction, at 16 bytes a thread.
#include "gpu/channels.cuh"
#include "ops/glu/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 512;

struct Params {
  Rows x, gate, out, grad_out, grad_gate, product;
  Divisor heads, lanes;  // in a row, and in a head
  int threads;
  bool is_silu;
};

template <class T>
__global__ void __launch_bounds__(kThreads) glu_kernel(const __grid_constant__ Params p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_grid();
  release_next_grid();
  if (thread >= p.threads) return;
  const int index = p.lanes.quotient(static_cast<int>(thread));
  const int channel = p.lanes.remainder(static_cast<int>(thread)) * kChannels;
  const auto place = [&](const Rows& rows) {
    return rows.at<T>(p.heads.quotient(index), p.heads.remainder(index), channel);
  };

  const bool is_backward = p.grad_out.data != nullptr;
  const Channels x = load(place(p.x)), gate = load(place(p.gate));
  const Channels factor = is_backward ? load(place(p.grad_out)) : x;
  Channels out, grad_gate, product;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const float s = sigmoid(gate.at[i]);
    const float slope = p.is_silu ? silu_slope(gate.at[i]) : s * (1 - s);
    out.at[i] = factor.at[i] * (p.is_silu ? gate.at[i] * s : s);
    product.at[i] = x.at[i] * (p.is_silu ? gate.at[i] * s : s);
    grad_gate.at[i] = factor.at[i] * x.at[i] * slope;
  }
  store(place(p.out), out);
  if (is_backward) store(place(p.grad_gate), grad_gate);
  if (p.product.data != nullptr) store(place(p.product), product);
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const GluArgs& args) {
  return channels_obstacle(args.x);
}

void run(gpu::Target /*target*/, const Context& context, const GluArgs& args) {
  const Tensor& x = args.x;
  if (x.numel() == 0) return;
  Call call(context, x.device);
  const Params p{.x = input_rows(call, x),
                 .gate = input_rows(call, args.gate),
                 .out = output_rows(call, args.out),
                 .grad_out = input_rows(call, args.grad_out),
                 .grad_gate = output_rows(call, args.grad_gate),
                 .product = output_rows(call, args.product),
                 .heads = Divisor(heads_of(x)),
                 .lanes = Divisor(static_cast<int>(x.size(-1) / kChannels)),
                 .threads = static_cast<int>(x.numel() / kChannels),
                 .is_silu = args.is_silu};
  const int64_t blocks = ceil_div(int64_t{p.threads}, kThreads);
  launch_last<glu_kernel<Half>, glu_kernel<BFloat16>>(call, x.dtype, blocks, kThreads, p);
}

}  // namespace hopkern
