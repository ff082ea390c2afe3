// The blocks that norm x. A row stays in the registers of one, two or four warps, and all of its
// loads are in flight at once.
#pragma once

#include <cfloat>

#include "ops/linear_input/gpu/bound.cuh"

namespace hopkern::input {

// A thread's part of one row. Packets past the row's end repeat its last, and count in no sum.
// With kCommon, the dtypes are constants: x and the parameters have kX, and h has kH.
template <bool kCommon, DType kX = DType::kFloat32, DType kH = kX>
class Row {
 public:
  HOPKERN_DEVICE Row(const Params& p, int64_t block) : p_(p) {
    const int64_t own_row = (block * kThreads + threadIdx.x) >> p.lanes_log2;
    // Threads past the end repeat the last row, so that every barrier has the whole block.
    row_ = static_cast<int>(lesser<int64_t>(own_row, p.rows - 1));
    is_real_ = own_row == row_;
  }

  HOPKERN_DEVICE void run() {
    load();
    normalize();
    store();
  }

 private:
  template <DType kDtype>
  HOPKERN_DEVICE static Values as(Values values) {
    if (kCommon) values.dtype = kDtype;
    return values;
  }

  HOPKERN_DEVICE void load() {
    wait_for_parameters(p_);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      weights_[i] = as<kX>(p_.weight).fetch_or(1, own_packet(i));
      biases_[i] = as<kX>(p_.bias).fetch_or(0, own_packet(i));
    }
    wait_for_previous_grid();
    Bits x[kPackets];
#pragma unroll
    for (int i = 0; i < kPackets; ++i) x[i] = as<kX>(p_.x).fetch(row_, own_packet(i));
    if (!kCommon && p_.raised != nullptr) terms_ = {p_.raised[1], p_.raised[2]};
    as<kX>(p_.x).widen_all(x_, x);
  }

  HOPKERN_DEVICE void normalize() {
    if (kCommon || p_.kind != RowNorm::kDyt) {
      const float mean = mean_of(0, [](float sum, float x) { return sum + x; });
      for_each_value([&](float& x) { x -= p_.kind == RowNorm::kLayer ? mean : 0; });
      const float squares = mean_of(1, [](float sum, float x) { return fmaf(x, x, sum); });
      const float factor = rsqrtf(squares + p_.epsilon);
      for_each_value([&](float& x) { x *= factor; });
    } else if (const float alpha = p_.alpha.scalar(); p_.shift.data == nullptr) {
      for_each_value([&](float& x) { x = fast_tanh(alpha * x); });
    } else {
      const float shift = p_.shift.scalar();
      for_each_value([&](float& x) { x = erff(alpha * x + shift); });
    }
    apply(p_.weight, weights_, [](float x, float weight) { return x * weight; });
    apply(p_.bias, biases_, [](float x, float bias) { return x + bias; });
  }

  template <class Combine>
  HOPKERN_DEVICE void apply(const Values& vector, const Bits (&bits)[kPackets], Combine combine) {
    Channels values[kPackets];
    as<kX>(vector).widen_all(values, bits);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
#pragma unroll
      for (int j = 0; j < kChannels; ++j) x_[i].at[j] = combine(x_[i].at[j], values[i].at[j]);
    }
  }

  HOPKERN_DEVICE void store() {
    float factor = p_.gain;
    if (!kCommon && p_.raised != nullptr) raise_bound();
    if (as<kH>(p_.h).dtype == DType::kFloat8E4M3) {
      const float scale = find_scale();
      if (is_real_ && packet(0) == 0) p_.scales[row_] = scale * p_.gain;
      factor = fminf(fast_reciprocal(scale), FLT_MAX);  // zeros stay zeros
    }
    as<kH>(p_.h).put_all(row_, packet(0), 1 << p_.lanes_log2, is_real_ ? p_.packets : 0, x_,
                         factor);
  }

  HOPKERN_DEVICE int warps() const { return (1 << p_.lanes_log2) / kWarp; }

  HOPKERN_DEVICE int packet(int i) const {
    return (i << p_.lanes_log2) + static_cast<int>(threadIdx.x & ((1 << p_.lanes_log2) - 1));
  }

  HOPKERN_DEVICE int own_packet(int i) const { return lesser(packet(i), p_.packets - 1); }

  template <class Visit>
  HOPKERN_DEVICE void for_each_value(Visit visit) {
#pragma unroll
    for (Channels& x : x_) {
#pragma unroll
      for (float& value : x.at) visit(value);
    }
  }

  template <class Add>
  HOPKERN_DEVICE float mean_of(int set, Add add) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      float own = 0;
#pragma unroll
      for (const float x : x_[i].at) own = add(own, x);
      sum += packet(i) < p_.packets ? own : 0;
    }
    return sum_in_warps(sum, warps(), set) * p_.share;
  }

  // As loose_bound(), with the sum of |norm(x)| of the block's largest row.
  HOPKERN_DEVICE void raise_bound() {
    const float mean = mean_of(0, [](float sum, float x) { return sum + fabsf(x); });
    const float largest =
        across_warps(fmaxf(mean, 0), kWarps, 1, [](float a, float b) { return fmaxf(a, b); });
    const float size = largest * static_cast<float>(p_.packets * kChannels);
    if (threadIdx.x == 0) raise(p_.raised, size * terms_.x + terms_.y);
  }

  // A NaN is left out of the maximum, and stays a NaN in FP8.
  HOPKERN_DEVICE float find_scale() {
    float largest = 0;
    if (p_.static_scales[0] != nullptr) [[unlikely]] {
#pragma unroll
      for (const float* scale : p_.static_scales) largest = fmaxf(largest, *scale);
      return largest;
    }
    for_each_value([&](float x) { largest = fmaxf(largest, fabsf(x)); });
    return max_in_warps(largest, warps(), 2) * (1 / kLargestFp8);
  }

  const Params& p_;
  int row_;
  bool is_real_;
  float2 terms_{};  // loaded early, since they then queue behind no block's atomic
  Bits weights_[kPackets], biases_[kPackets];
  Channels x_[kPackets];
};

template <DType kX>
HOPKERN_DEVICE void norm_common_rows(const Params& p, int block) {
  using enum DType;
  if (p.h.dtype == kFloat8E4M3) return Row<true, kX, kFloat8E4M3>(p, block).run();
  if constexpr (kX != kFloat32) {
    Row<true, kX>(p, block).run();
  } else if (p.h.dtype == kFloat16) {
    Row<true, kX, kFloat16>(p, block).run();
  } else {
    Row<true, kX, kBFloat16>(p, block).run();
  }
}

// Between other kernels, each jump misses the instruction caches. So the common dtypes each have
// code of their own, which is chosen before the wait for x.
HOPKERN_DEVICE void norm_rows(const Params& p, int block) {
  // L2 serves prefetches of one line one by one, so few blocks ask.
  if (block == 0) p.weight.prefetch(p.packets), p.bias.prefetch(p.packets);
  if (!p.is_common) return Row<false>(p, block).run();
  if (p.x.dtype == DType::kFloat16) return norm_common_rows<DType::kFloat16>(p, block);
  if (p.x.dtype == DType::kBFloat16) return norm_common_rows<DType::kBFloat16>(p, block);
  norm_common_rows<DType::kFloat32>(p, block);
}

}  // namespace hopkern::input
