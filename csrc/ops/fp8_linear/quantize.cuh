// The arithmetic of quantization, shared by the quantizer and the kernel that fuses it.
#pragma once

#include <cfloat>

#include "ops/fp8_linear/kernels.h"
#include "ops/fp8_linear/scales.h"
#include "sm90/warp.cuh"

namespace hopkern::fp8 {

// 1 / scale, kept finite so that zeros stay zeros when the scale is zero.
HOPKERN_DEVICE float multiplier_for(float scale) {
  const float reciprocal = 1.0F / scale;
  return fabsf(reciprocal) > FLT_MAX ? copysignf(FLT_MAX, reciprocal) : reciprocal;
}

// Four FP8 values in one register.
HOPKERN_DEVICE uint32_t quantize(float2 low, float2 high, float multiplier) {
  const auto convert = [multiplier](float2 pair) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({pair.x * multiplier, pair.y * multiplier}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  return convert(low) | convert(high) << 16;
}

// The eight neighbours in a row that one thread quantizes. Those outside x are zero.
template <class T>
struct Piece {
  static constexpr int kSize = 8;
  static constexpr int kPerWord = 4 / sizeof(T);

  Piece() = default;

  // Does not wait for a whole piece's load.
  HOPKERN_DEVICE Piece(const Quantization& job, int row, int column)
      : row(row), column(column), count(job.depth - column), words{} {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    if (row >= job.rows || count <= 0) return;
    const Bits* from = static_cast<const Bits*>(job.x) + row * job.x_stride + column;
    if (count >= kSize) {
#pragma unroll
      for (int i = 0; i < kSize / kPerWord; i += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
        words[i] = four.x;
        words[i + 1] = four.y;
        words[i + 2] = four.z;
        words[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize - 1; ++i) {
        if (i < count) words[i / kPerWord] |= uint32_t{from[i]} << (i % kPerWord * 16);
      }
    }
  }

  // This lane's piece of the index-th segment of the matrix.
  HOPKERN_DEVICE static Piece in_segment(const Quantization& job, int index) {
    const int column = job.segments.remainder(index) * Quantization::kSegment;
    return {job, job.segments.quotient(index), column + sm90::lane_index() * kSize};
  }

  // The largest magnitude's bits. As integers they order like the numbers, with NaN on top.
  HOPKERN_DEVICE uint32_t magnitude() const {
    const auto bits = [](float value) { return sm90::bits_as<uint32_t>(value) & 0x7fffffffU; };
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      largest = greater(largest, greater(bits(pair(i).x), bits(pair(i).y)));
    }
    return largest;
  }

  HOPKERN_DEVICE void store(const Quantization& job, float scale) const {
    const float multiplier = multiplier_for(scale);
    const uint2 bytes{quantize(pair(0), pair(1), multiplier),
                      quantize(pair(2), pair(3), multiplier)};
    uint8_t* to = job.values + row * job.values_stride + column;
    if (count >= kSize) {
      *reinterpret_cast<uint2*>(to) = bytes;
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) to[i] = (i < 4 ? bytes.x : bytes.y) >> (i % 4 * 8);
    }
  }

  HOPKERN_DEVICE bool is_input(const Quantization& job) const {
    return row < job.rows && count > 0;
  }

  HOPKERN_DEVICE float given_scale(const Quantization& job) const {
    return is_input(job) ? *job.scales.at(row, column / kBlock) : 1.0F;
  }

  HOPKERN_DEVICE float2 pair(int i) const {
    if constexpr (sizeof(T) == 2) {
      return sm90::unpack<T>(words[i]);
    } else {
      return {sm90::bits_as<float>(words[2 * i]), sm90::bits_as<float>(words[2 * i + 1])};
    }
  }

  int row;
  int column;
  int count;  // of values from here to the row's end
  uint32_t words[kSize / kPerWord];
};

HOPKERN_HOST_DEVICE int count_segments(const Quantization& job) {
  return job.padded_rows * job.segments.value;
}

// One warp quantizes kCount segments with given scales, and has all their loads in flight at once.
template <class T, int kCount>
HOPKERN_DEVICE void quantize_segments(const Quantization& job, int first) {
  Piece<T> pieces[kCount];
  float scales[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    pieces[i] = Piece<T>::in_segment(job, first + i);
    scales[i] = pieces[i].given_scale(job);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (pieces[i].row < job.padded_rows) pieces[i].store(job, scales[i]);
  }
}

}  // namespace hopkern::fp8
