// What the memory-bound kernels share. A thread holds eight neighbouring channels, in fp32.
#pragma once

#include <limits>
#include <numbers>
#include <optional>

#include "core/arithmetic.h"
#include "core/check.h"
#include "gpu/launch.cuh"

namespace hopkern::gpu {

inline constexpr int kChannels = 8;  // 16 bytes

struct Parameter {
  const void* data;  // contiguous, or null
  bool is_fp32;
};

// An aligned view of [rows, channels] or [rows, heads, channels].
struct Rows {
  void* data;  // or null
  int64_t row_stride, head_stride;

  template <class T>
  HOPKERN_DEVICE T* at(int64_t row, int head, int channel) const {
    return static_cast<T*>(data) + row * row_stride + head * head_stride + channel;
  }
};

struct Channels {
  float at[kChannels];
};

template <class T>
HOPKERN_DEVICE Channels widen(const uint4& bits) {
  const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y);
  const float2 c = unpack<T>(bits.z), d = unpack<T>(bits.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <class T>
HOPKERN_DEVICE uint4 load_bits(const T* from) {
  return *reinterpret_cast<const uint4*>(from);
}

template <class T>
HOPKERN_DEVICE Channels load(const T* from) {
  return widen<T>(load_bits(from));
}

HOPKERN_DEVICE Channels load(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0];
  const float4 b = reinterpret_cast<const float4*>(from)[1];
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

template <class T>
HOPKERN_DEVICE Channels load(const Parameter& parameter, int64_t channel, float absent = 0) {
  if (parameter.data == nullptr) {
    return {absent, absent, absent, absent, absent, absent, absent, absent};
  }
  if (!parameter.is_fp32) return load(static_cast<const T*>(parameter.data) + channel);
  return load(static_cast<const float*>(parameter.data) + channel);
}

template <class T>
HOPKERN_DEVICE void store(T* to, const Channels& x) {
  *reinterpret_cast<uint4*>(to) = {pack<T>(x.at[0], x.at[1]), pack<T>(x.at[2], x.at[3]),
                                   pack<T>(x.at[4], x.at[5]), pack<T>(x.at[6], x.at[7])};
}

HOPKERN_DEVICE void store(float* to, const Channels& x) {
  reinterpret_cast<float4*>(to)[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
  reinterpret_cast<float4*>(to)[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
}

HOPKERN_DEVICE float exponential(float x) { return fast_exp2(x * std::numbers::log2e_v<float>); }
HOPKERN_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + exponential(-x)); }
HOPKERN_DEVICE float silu(float x) { return x * sigmoid(x); }

HOPKERN_DEVICE float silu_slope(float x) {
  const float s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

inline Parameter parameter_of(Call& call, const Tensor& tensor) {
  return {call.contiguous(tensor).data, tensor.dtype == DType::kFloat32};
}

inline Rows rows_of(const Tensor& aligned) {
  return {aligned.data, aligned.stride(0), aligned.rank == 3 ? aligned.stride(1) : 0};
}

inline Rows input_rows(Call& call, const std::optional<Tensor>& tensor) {
  return tensor ? rows_of(call.aligned(*tensor)) : Rows{};
}

inline Rows output_rows(Call& call, const std::optional<Tensor>& tensor) {
  return tensor ? rows_of(call.aligned_output(*tensor)) : Rows{};
}

inline int heads_of(const Tensor& x) { return x.rank == 3 ? static_cast<int>(x.size(1)) : 1; }

// Each of these says why the kernels do not cover a call, or nothing.

inline std::string dtype_obstacle(const Tensor& x, std::initializer_list<Operand> parameters = {}) {
  if (x.dtype != DType::kFloat16 && x.dtype != DType::kBFloat16) {
    return text("the kernel takes float16 and bfloat16, not ", x.dtype);
  }
  for (const auto [parameter] : parameters) {
    if (parameter != nullptr && parameter->dtype != x.dtype &&
        parameter->dtype != DType::kFloat32) {
      return text("a parameter is neither float32 nor ", x.dtype);
    }
  }
  return {};
}

// `x` must also divide into threads' shares, which an int can count.
inline std::string channels_obstacle(const Tensor& x,
                                     std::initializer_list<Operand> parameters = {}) {
  if (x.size(-1) % kChannels != 0) {
    return text("the kernel takes multiples of 8 channels, not ", x.size(-1));
  }
  if (x.numel() / kChannels > std::numeric_limits<int>::max()) {
    return "the kernel takes fewer than 2^34 elements";
  }
  return dtype_obstacle(x, parameters);
}

// Launches the kernel for `dtype`, which must wait for the previous grid, and ends the call.
template <auto kForHalf, auto kForBFloat16, int kSharedBytes = 0, class Params>
void launch_last(Call& call, DType dtype, int64_t blocks, int threads, const Params& params) {
  const LaunchShape shape{.grid = {blocks}, .threads = threads, .dependent_launch = true};
  if (dtype == DType::kFloat16) {
    launch<kForHalf, kSharedBytes>(call, shape, params);
  } else {
    launch<kForBFloat16, kSharedBytes>(call, shape, params);
  }
  call.finish();
}

}  // namespace hopkern::gpu
