// A thread takes the same eight channels of one query head and one key head, so the two share their
// sines and cosines. The D/8 threads of a head are neighbours, and exchange values by shuffles.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/check.h"
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"
#include "ops/rope/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct Side {
  const void* in;
  void* out;  // contiguous
  int64_t batch_stride, token_stride, head_stride;
  bool normalize, centered;
  float eps;
  Parameter weight, bias;
};

struct Params {
  Side sides[2];
  Divisor heads, tokens;
  int rows;           // B * N * H
  int lanes_log2;     // of the threads of one head
  Indices positions;  // indexed in elements
  int64_t position_strides[3];
  float frequency_step;  // log2 of the ratio of neighbouring channels' frequencies
};

// Over a head, from each of its threads' sums.
HOPKERN_DEVICE float head_mean(float sum, int lanes) {
  for (int step = 1; step < lanes; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return sum * fast_reciprocal(static_cast<float>(lanes * kChannels));
}

template <class T>
HOPKERN_DEVICE void normalize(Channels& x, const Side& side, int channel, int lanes) {
  const Channels weight = load<T>(side.weight, channel, 1), bias = load<T>(side.bias, channel, 0);
  float sum = 0, squares = 0;
#pragma unroll
  for (const float value : x.at) sum += value;
  const float mean = side.centered ? head_mean(sum, lanes) : 0;
#pragma unroll
  for (float& value : x.at) {
    value -= mean;
    squares += value * value;
  }
  const float scale = fast_rsqrt(head_mean(squares, lanes) + side.eps);
#pragma unroll
  for (int i = 0; i < kChannels; ++i) x.at[i] = x.at[i] * scale * weight.at[i] + bias.at[i];
}

// `lane` counts within the head. The partners of its channels are a quarter of a head away.
HOPKERN_DEVICE void turn(Channels (&x)[2], float position, float frequency_step, int lane,
                         int lanes) {
  constexpr float kTurn = 2 * std::numbers::pi_v<float>;
  const int quarter = lanes / 4;
  const int first = (lane & (quarter - 1)) * kChannels;
  const float turns_at_first_channel = position * ((lane & quarter) != 0 ? 1 : -1) / kTurn;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const float turns = turns_at_first_channel * fast_exp2(frequency_step * (first + i));
    const float angle = (turns - rintf(turns)) * kTurn;  // the fast sine needs a small one
    const float sine = fast_sin(angle), cosine = fast_cos(angle);
#pragma unroll
    for (Channels& side : x) {
      side.at[i] = side.at[i] * cosine + __shfl_xor_sync(kAllLanes, side.at[i], quarter) * sine;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) qk_norm_rope_kernel(const __grid_constant__ Params p) {
  const int lanes = 1 << p.lanes_log2;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t own_row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> p.lanes_log2;
  // Threads past the end repeat the last row, so that every shuffle has a whole warp.
  const int row = static_cast<int>(lesser<int64_t>(own_row, p.rows - 1));
  const int head = p.heads.remainder(row);
  const int token = p.tokens.remainder(p.heads.quotient(row));
  const int batch = p.tokens.quotient(p.heads.quotient(row));
  const int channel = lane * kChannels;
  release_next_grid();
  wait_for_previous_grid();

  Channels x[2];
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const Side& side = p.sides[s];
    x[s] = load(static_cast<const T*>(side.in) + batch * side.batch_stride +
                token * side.token_stride + head * side.head_stride + channel);
  }
  const int axis = lane >= lanes / 2 ? 1 : 0;
  const int64_t* strides = p.position_strides;
  const int64_t position =
      p.positions ? p.positions[batch * strides[0] + token * strides[1] + axis * strides[2]] : 0;
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    if (p.sides[s].normalize) normalize<T>(x[s], p.sides[s], channel, lanes);
  }
  if (p.positions) turn(x, static_cast<float>(position), p.frequency_step, lane, lanes);
  if (own_row != row) return;
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    store(static_cast<T*>(p.sides[s].out) + int64_t{row} * lanes * kChannels + channel, x[s]);
  }
}

Side describe(Call& call, const NormedHeads& heads) {
  const auto parameter = [&](const std::optional<Tensor>& tensor) {
    return tensor ? parameter_of(call, *tensor) : Parameter{};
  };
  const Tensor in = call.aligned(heads.in);
  return {.in = in.data,
          .out = call.contiguous_output(heads.out).data,
          .batch_stride = in.stride(0),
          .token_stride = in.stride(1),
          .head_stride = in.stride(2),
          .normalize = heads.eps.has_value(),
          .centered = heads.centered,
          .eps = static_cast<float>(heads.eps.value_or(0)),
          .weight = parameter(heads.weight),
          .bias = parameter(heads.bias)};
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const QkNormRopeArgs& args) {
  const Tensor& q = args.q.in;
  const int64_t size = q.size(3);
  if (size < 4 * kChannels || size > kWarp * kChannels || (size & (size - 1)) != 0) {
    return text("the kernel takes head sizes 32, 64, 128 and 256, not ", size);
  }
  if (q.numel() / size > std::numeric_limits<int>::max()) {
    return "the kernel takes fewer than 2^31 heads in all";
  }
  return dtype_obstacle(q, {args.q.weight, args.q.bias, args.k.weight, args.k.bias});
}

void run(gpu::Target /*target*/, const Context& context, const QkNormRopeArgs& args) {
  const Tensor& q = args.q.in;
  if (q.numel() == 0) return;
  Call call(context, q.device);
  const int64_t size = q.size(3);
  Params p{.sides = {describe(call, args.q), describe(call, args.k)},
           .heads = Divisor(static_cast<int>(q.size(2))),
           .tokens = Divisor(static_cast<int>(q.size(1))),
           .rows = static_cast<int>(q.numel() / size),
           .lanes_log2 = std::countr_zero(static_cast<unsigned>(size / kChannels))};
  if (args.positions) {
    const Tensor& positions = *args.positions;
    p.positions = Indices(positions);
    p.positions.stride = 1;
    std::copy_n(positions.strides.begin(), 3, p.position_strides);
    if (positions.size(0) == 1) p.position_strides[0] = 0;
    p.frequency_step = static_cast<float>(-4 * std::log2(args.base) / static_cast<double>(size));
  }
  const LaunchShape shape{.grid = {ceil_div(q.numel(), kChannels * kThreads)},
                          .threads = kThreads,
                          .dependent_launch = true};
  with_half(q.dtype, [&]<class T>(T) { launch<qk_norm_rope_kernel<T>>(call, shape, p); });
  call.finish();
}

}  // namespace hopkern
