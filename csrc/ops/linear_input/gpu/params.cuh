// The kernel's arguments, and what the threads of a block share.
#pragma once

#include "gpu/channels.cuh"
#include "gpu/warp.cuh"
#include "ops/linear_input/bound.h"
#include "ops/linear_input/entries.h"

namespace hopkern::input {

using namespace gpu;

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr int kPackets = 4;  // of kChannels values, for each thread
inline constexpr int kMaxDepth = kThreads * kPackets * kChannels;
static_assert(kMaxDepth == LinearInputArgs::kMaxGpuDepth);
inline constexpr int kLineBytes = 128;

// A packet as it was loaded. Nothing waits for the load until it is widened.
struct Bits {
  uint4 low, high;  // `high` only for fp32
};

template <class T>
HOPKERN_DEVICE uint4 narrow(const Channels& x) {
  const auto two = [&](int i) { return pack<T>(x.at[i], x.at[i + 1]); };
  return {two(0), two(2), two(4), two(6)};
}

HOPKERN_DEVICE uint2 narrow_to_fp8(const Channels& x) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({x.at[i], x.at[i + 1]}, __NV_SATFINITE, __NV_E4M3);
  };
  return {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

// Values of any dtype with aligned rows, or with no data, nothing.
struct Values {
  char* data = nullptr;
  int64_t stride = 0;  // in bytes
  DType dtype = DType::kFloat32;

  HOPKERN_DEVICE Bits fetch(int row, int64_t packet) const {
    const bool is_wide = dtype == DType::kFloat32;
    const uint4* from = reinterpret_cast<const uint4*>(data + row * stride) + (packet << is_wide);
    return {from[0], is_wide ? from[1] : uint4{}};
  }

  // A vector's packet, or with no data, `absent` in fp32.
  HOPKERN_DEVICE Bits fetch_or(float absent, int packet) const {
    const uint32_t word = bits_as<uint32_t>(absent);
    const uint4 four{word, word, word, word};
    return data == nullptr ? Bits{four, four} : fetch(0, packet);
  }

  // As fetch(), for values that L2 need not keep.
  HOPKERN_DEVICE Bits fetch_once(int64_t packet) const {
    const bool is_wide = dtype == DType::kFloat32;
    const uint4* from = reinterpret_cast<const uint4*>(data) + (packet << is_wide);
    return {__ldcs(from), is_wide ? __ldcs(from + 1) : uint4{}};
  }

  // These two branch once for all the packets: between other kernels, each jump misses the
  // instruction caches.
  template <int kCount>
  HOPKERN_DEVICE void widen_all(Channels (&to)[kCount], const Bits (&bits)[kCount]) const {
    const auto each = [&](auto convert) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) to[i] = convert(bits[i]);
    };
    if (dtype == DType::kFloat32) return each([](const Bits& x) { return bits_as<Channels>(x); });
    if (dtype == DType::kFloat16) return each([](const Bits& x) { return widen<Half>(x.low); });
    each([](const Bits& x) { return widen<BFloat16>(x.low); });
  }

  // x[i] * factor goes to packet first + i * step of the row, if that is below `end`.
  template <int kCount>
  HOPKERN_DEVICE void put_all(int row, int first, int step, int end, Channels (&x)[kCount],
                              float factor) const {
#pragma unroll
    for (Channels& packet : x) {
#pragma unroll
      for (float& value : packet.at) value *= factor;
    }
    const auto each = [&](auto convert) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto bits = convert(x[i]);
        auto* to = reinterpret_cast<std::remove_const_t<decltype(bits)>*>(data + row * stride);
        if (first + i * step < end) to[first + i * step] = bits;
      }
    };
    if (dtype == DType::kFloat16) return each([](const Channels& y) { return narrow<Half>(y); });
    if (dtype == DType::kBFloat16)
      return each([](const Channels& y) { return narrow<BFloat16>(y); });
    if (dtype == DType::kFloat32) return each([](const Channels& y) { return bits_as<Bits>(y); });
    each([](const Channels& y) { return narrow_to_fp8(y); });
  }

  // Asks L2 for a vector of `packets`, by the whole block.
  HOPKERN_DEVICE void prefetch(int packets) const {
    const int byte = static_cast<int>(threadIdx.x) * kLineBytes;
    const int bytes = packets * kChannels * (dtype == DType::kFloat32 ? 4 : 2);
    if (data != nullptr && byte < bytes) prefetch_line(data + byte);
  }

  // One value, at any multiple of its size.
  HOPKERN_DEVICE float scalar(int64_t byte = 0) const {
    if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(data + byte);
    const uint32_t bits = *reinterpret_cast<const uint16_t*>(data + byte);
    return (dtype == DType::kFloat16 ? unpack<Half>(bits) : unpack<BFloat16>(bits)).x;
  }
};

struct Job {
  enum Unit : uint8_t { kBytes16, kPacket, kElement };

  Values from, to;
  int64_t column_stride;  // of `from`, in bytes. This and `columns` are for kElement
  Divisor columns;
  int units;
  int end_block;
  float factor;
  Unit unit;
};

// As Fp8Channels.
struct Weights {
  const uint8_t* data;  // with aligned rows
  int64_t stride;
  const float* scales;
  int64_t scale_strides[2];
  int first;
  int scale_shift;
  Values bias;  // whose stride leads to the next channel

  HOPKERN_DEVICE const float* scales_of(int channel) const {
    return scales + ((first + channel) >> scale_shift) * scale_strides[0];
  }

  HOPKERN_DEVICE float bias_of(int channel) const {
    return bias.data == nullptr ? 0 : bias.scalar(channel * bias.stride);
  }
};

struct Bound {
  Weights weights;
  int channels;
  ResultBound::Kind kind;
  float* scale;
};

// The first blocks take the bound, the next the jobs, and the last the rows of x.
struct Params {
  Values x, h, weight, bias, alpha, shift;
  float *scales, *raised;
  const float* static_scales[LinearInputArgs::kMaxStaticScales];  // all or none, with repeats
  int rows;
  int packets;     // of a row
  int lanes_log2;  // of the threads of a row
  float epsilon, gain;
  float share;  // 1 / K
  RowNorm::Kind kind;
  bool is_settled;
  bool is_common;  // a layer or RMS norm whose weight has x's dtype, as does any bias
  int first_job_block, first_row_block;
  Bound bound;
  Job jobs[LinearInputArgs::kMaxConversions];
};

struct Shared {
  float partials[4][kWarps];  // one set for each reduction
  // The weight's and the bias's packets in fp32. Each half of a packet has its own plane, so that a
  // warp's reads meet in no bank.
  uint4 planes[4 * kMaxDepth / kChannels];
};

HOPKERN_DEVICE void wait_for_parameters(const Params& p) {
  if (!p.is_settled) wait_for_previous_grid();
}

// The block's threads bring the norm's weight and bias into shared memory, for a bound.
HOPKERN_DEVICE void share_vectors(const Params& p) {
  uint4* planes = dynamic_shared<Shared>().planes;
#pragma unroll 1
  for (int packet = static_cast<int>(threadIdx.x); packet < p.packets; packet += kThreads) {
    const Bits weight_bits[]{p.weight.fetch_or(1, packet)}, bias_bits[]{p.bias.fetch_or(0, packet)};
    Channels weights[1], biases[1];
    p.weight.widen_all(weights, weight_bits);
    p.bias.widen_all(biases, bias_bits);
    const auto weight = bits_as<Bits>(weights[0]), bias = bits_as<Bits>(biases[0]);
    planes[packet] = weight.low;
    planes[packet + p.packets] = weight.high;
    planes[packet + 2 * p.packets] = bias.low;
    planes[packet + 3 * p.packets] = bias.high;
  }
  __syncthreads();
}

// A packet of the norm's weight (0) or bias (1), after share_vectors().
HOPKERN_DEVICE Channels shared_vector(const Params& p, int which, int packet) {
  const uint4* place = dynamic_shared<Shared>().planes + 2 * which * p.packets + packet;
  return bits_as<Channels>(Bits{place[0], place[p.packets]});
}

// From each warp's value to that of its run of `warps`. The whole block calls it.
template <class Combine>
HOPKERN_DEVICE float across_warps(float value, int warps, int set, Combine combine) {
  if (warps == 1) [[likely]]
    return value;
  float* partials = dynamic_shared<Shared>().partials[set];
  const int warp = static_cast<int>(threadIdx.x / kWarp), first = warp & -warps;
  if (lane_index() == 0) partials[warp] = value;
  __syncthreads();
  value = partials[first];
#pragma unroll 1
  for (int i = 1; i < warps; ++i) value = combine(value, partials[first + i]);
  return value;
}

HOPKERN_DEVICE float sum_in_warps(float value, int warps, int set) {
  return across_warps(lane_sum(value), warps, set, [](float a, float b) { return a + b; });
}

HOPKERN_DEVICE float max_in_warps(float value, int warps, int set) {
  return across_warps(lane_max(value), warps, set, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace hopkern::input
