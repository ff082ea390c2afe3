// A warp takes a head of the queries, the keys or the values, and a lane eight of its channels.
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "gpu/warp.cuh"
#include "ops/rope_append/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kWarps = 4;

// The queries, the keys or the values.
struct Side {
  Rows in, out;
  int64_t slot_stride;
  Parameter weight;
  float offset, eps;
  int pairs;
};

struct Params {
  Side sides[3];
  Rows cos, sin;
  Indices slots;
  int64_t capacity;
  Divisor heads;  // of all three sides
  int q_heads, kv_heads;
  int count;  // of heads, in all rows
  int size;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope_append_kernel(const __grid_constant__ Params p) {
  const int index = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  const int row = p.heads.quotient(index);
  const int place = p.heads.remainder(index);
  const int which = place < p.q_heads ? 0 : place < p.q_heads + p.kv_heads ? 1 : 2;
  const int head = which == 0 ? place : place - p.q_heads - (which - 1) * p.kv_heads;
  const Side& side = p.sides[which];
  const int channel = lane_index() * kChannels;
  const bool is_inside = channel < p.size, is_low = channel < side.pairs;
  const bool turns = channel < 2 * side.pairs;
  release_next_grid();
  wait_for_previous_grid();
  if (index >= p.count) return;

  Channels x{}, weight{}, cos{}, sin{};
  const int64_t slot = p.slots ? p.slots[row] : 0;
  if (is_inside) {
    x = load(side.in.at<T>(row, head, channel));
    weight = load<T>(side.weight, channel);
  }
  if (turns) {
    cos = load(p.cos.at<T>(row, 0, is_low ? channel : channel - side.pairs));
    sin = load(p.sin.at<T>(row, 0, is_low ? channel : channel - side.pairs));
  }
  if (side.weight.data != nullptr) {
    float squares = 0;
#pragma unroll
    for (const float value : x.at) squares += value * value;
    const float gain = fast_rsqrt(lane_sum(squares) / static_cast<float>(p.size) + side.eps);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x.at[i] *= gain * (side.offset + weight.at[i]);
  }
  const int partner_lane = lane_index() + (is_low ? side.pairs : -side.pairs) / kChannels;
  const bool fits = slot >= 0 && slot < p.capacity;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const float partner = __shfl_sync(kAllLanes, x.at[i], partner_lane);
    if (turns) x.at[i] = x.at[i] * cos.at[i] + (is_low ? -partner : partner) * sin.at[i];
    if (!fits) x.at[i] = NAN;
  }
  if (is_inside && (fits || which == 0)) {
    store(side.out.at<T>(row, head, channel) + slot * side.slot_stride, x);
  }
}

int64_t count_heads(const RopeAppendArgs& args) { return args.q.size(1) + 2 * args.k.size(1); }

}  // namespace

std::string obstacle(gpu::Target /*target*/, const RopeAppendArgs& args) {
  const Tensor& q = args.q;
  if (q.size(2) > kWarp * kChannels) {
    return text("the kernel takes head sizes up to 256, not ", q.size(2));
  }
  if (args.cos.size(1) % kChannels != 0) {
    return text("the kernel turns multiples of 16 channels, not ", 2 * args.cos.size(1));
  }
  if (q.size(0) * count_heads(args) >= 1 << 30) return "the kernel takes fewer than 2^30 heads";
  return channels_obstacle(q, {args.q_norm.weight, args.k_norm.weight});
}

void run(gpu::Target /*target*/, const Context& context, const RopeAppendArgs& args) {
  const Tensor& q = args.q;
  const auto count = static_cast<int>(q.size(0) * count_heads(args));
  if (count == 0 || q.size(2) == 0) return;
  Call call(context, q.device);
  const Tensor cache = call.aligned_output(args.cache, /*keep=*/true);
  const auto cached = [&](int half) {
    return Rows{static_cast<uint16_t*>(cache.data) + half * cache.stride(0), cache.stride(1),
                cache.stride(3)};
  };
  const auto side = [&](const Tensor& in, const Rows& out, int64_t slot_stride,
                        const RopeAppendArgs::Norm& norm, int64_t pairs) {
    return Side{.in = input_rows(call, in),
                .out = out,
                .slot_stride = slot_stride,
                .weight = norm.weight ? parameter_of(call, *norm.weight) : Parameter{},
                .offset = static_cast<float>(norm.offset),
                .eps = static_cast<float>(norm.eps),
                .pairs = static_cast<int>(pairs)};
  };
  const int64_t pairs = args.cos.size(1);
  const Params p{.sides = {side(q, output_rows(call, args.out), 0, args.q_norm, pairs),
                           side(args.k, cached(0), cache.stride(2), args.k_norm, pairs),
                           side(args.v, cached(1), cache.stride(2), {}, 0)},
                 .cos = input_rows(call, args.cos),
                 .sin = input_rows(call, args.sin),
                 .slots = Indices(args.slots),
                 .capacity = cache.size(2),
                 .heads = Divisor(static_cast<int>(count_heads(args))),
                 .q_heads = static_cast<int>(q.size(1)),
                 .kv_heads = static_cast<int>(args.k.size(1)),
                 .count = count,
                 .size = static_cast<int>(q.size(2))};
  const LaunchShape shape{
      .grid = {ceil_div(count, kWarps)}, .threads = kWarps * kWarp, .dependent_launch = true};
  with_half(q.dtype, [&]<class T>(T) { launch<rope_append_kernel<T>>(call, shape, p); });
  call.finish();
}

}  // namespace hopkern
