// A thread takes the same four pairs of one query head and one key head, as two runs of four
// channels. So it needs no other thread's values, and any multiple of 8 will do as a head size.
#include "gpu/channels.cuh"
#include "ops/rope/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

// [B, N, H, D] with aligned rows. Strides are in elements, and 0 where a table is shared.
struct Heads {
  void* data;
  int64_t strides[3];
};

struct Params {
  Heads sides[2], cos, sin;
  DType table_dtype;
  Divisor lanes, heads, tokens;  // lanes: the threads of one head
  int threads;
  bool interleaved;
};

// Where a thread's two runs are.
struct Place {
  int batch, token, head, channel, gap;

  template <class T>
  HOPKERN_DEVICE T* in(const Heads& heads) const {
    return static_cast<T*>(heads.data) + batch * heads.strides[0] + token * heads.strides[1] +
           head * heads.strides[2] + channel;
  }

  template <class T>
  HOPKERN_DEVICE Channels load(const Heads& heads) const {
    const T* from = in<T>(heads);
    if constexpr (std::is_same_v<T, float>) {
      const float4 a = *reinterpret_cast<const float4*>(from);
      const float4 b = *reinterpret_cast<const float4*>(from + gap);
      return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    } else {
      const uint2 a = *reinterpret_cast<const uint2*>(from);
      const uint2 b = *reinterpret_cast<const uint2*>(from + gap);
      return widen<T>({a.x, a.y, b.x, b.y});
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const __grid_constant__ Params p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  release_next_grid();
  wait_for_previous_grid();
  if (thread >= p.threads) return;
  const int row = p.lanes.quotient(static_cast<int>(thread));
  const int lane = p.lanes.remainder(static_cast<int>(thread));
  const Place place{.batch = p.tokens.quotient(p.heads.quotient(row)),
                    .token = p.tokens.remainder(p.heads.quotient(row)),
                    .head = p.heads.remainder(row),
                    .channel = lane * (p.interleaved ? 8 : 4),
                    .gap = p.interleaved ? 4 : 4 * p.lanes.value};
  const Channels x[2]{place.load<T>(p.sides[0]), place.load<T>(p.sides[1])};
  Channels cos, sin;
  const auto load_tables = [&]<class Table>(Table) {
    cos = place.load<Table>(p.cos);
    sin = place.load<Table>(p.sin);
  };
  if (p.table_dtype == DType::kFloat32) {
    load_tables(0.0F);
  } else {
    p.table_dtype == DType::kFloat16 ? load_tables(Half{}) : load_tables(BFloat16{});
  }
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    float y[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const auto partner = [&](int gap) {
        return (i & gap) != 0 ? x[s].at[i ^ gap] : -x[s].at[i ^ gap];
      };
      y[i] = x[s].at[i] * cos.at[i] + (p.interleaved ? partner(1) : partner(4)) * sin.at[i];
    }
    T* to = place.in<T>(p.sides[s]);
    *reinterpret_cast<uint2*>(to) = {pack<T>(y[0], y[1]), pack<T>(y[2], y[3])};
    *reinterpret_cast<uint2*>(to + place.gap) = {pack<T>(y[4], y[5]), pack<T>(y[6], y[7])};
  }
}

Heads describe(const Tensor& aligned) {
  const auto stride = [&](int dim) { return aligned.size(dim) == 1 ? 0 : aligned.stride(dim); };
  return {aligned.data, {stride(0), stride(1), stride(2)}};
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const RotateArgs& args) {
  return channels_obstacle(args.q);
}

void run(gpu::Target /*target*/, const Context& context, const RotateArgs& args) {
  const Tensor& q = args.q;
  if (q.numel() == 0) return;
  Call call(context, q.device);
  const Params p{.sides = {describe(call.aligned_output(q, /*keep=*/true)),
                           describe(call.aligned_output(args.k, /*keep=*/true))},
                 .cos = describe(call.aligned(args.cos)),
                 .sin = describe(call.aligned(args.sin)),
                 .table_dtype = args.cos.dtype,
                 .lanes = Divisor(static_cast<int>(q.size(3) / kChannels)),
                 .heads = Divisor(static_cast<int>(q.size(2))),
                 .tokens = Divisor(static_cast<int>(q.size(1))),
                 .threads = static_cast<int>(q.numel() / kChannels),
                 .interleaved = args.interleaved};
  const LaunchShape shape{.grid = {ceil_div(int64_t{p.threads}, kThreads)},
                          .threads = kThreads,
                          .dependent_launch = true};
  with_half(q.dtype, [&]<class T>(T) { launch<rotate_kernel<T>>(call, shape, p); });
  call.finish();
}

}  // namespace hopkern
