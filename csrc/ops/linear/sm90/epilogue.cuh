// The epilogue's steps that do not depend on which operand is wgmma's first:
//   out = activation(sx[m] sw[n] S[m, n] + bias[n]) * channel_scale[n] / output_scale + residual
// Each is a loop of its own over the thread's sums, so one that a call lacks costs it one branch.
#pragma once

#include "arch/sm90/tile.cuh"
#include "ops/linear/gpu/epilogue.cuh"
#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {

// A tile's factors, in shared memory. Only FP8 operands have scales.
template <int kRows, int kChannels, bool kFp8, bool kPingPongs = false>
struct alignas(16) EpilogueTables {
  static constexpr bool kHasScales = kFp8;

  // What one thread brings to each table. It finds its addresses without touching memory, and has
  // all its loads in flight together.
  class Entry {
   public:
    HOPKERN_DEVICE Entry(const Factors& factors, const Output& output, const Tiling& tiling,
                         int first_row, int first_channel, int index)
        : index_(index) {
      const int channel = first_channel + lesser(index, kChannels - 1);
      const int part = output.gated() ? part_of(channel) : 0;
      own_ = lesser(output_channel(channel, output.gated()), factors.width - 1);
      bias_ = factors.biases[part].at(own_);
      bias_dtype_ = factors.biases[part].dtype;
      if constexpr (kFp8) {
        row_scale_ = factors.input.at(lesser(first_row + index, tiling.rows - 1));
        weight_scale_ = factors.weights[part].at(own_);
      }
    }

    // L2 serves prefetches of one line one by one, and loads wait behind them. So few lanes ask.
    HOPKERN_DEVICE void prefetch(const Factors& factors) const {
      const bool leads = index_ % 32 == 0 && index_ < kChannels;
      if (bias_ != nullptr && leads) gpu::prefetch_line(bias_);
      if (row_scale_ != nullptr && index_ == 0) gpu::prefetch_line(row_scale_);
      if (weight_scale_ != nullptr && (factors.weights[0].row_stride == 0 ? index_ == 0 : leads)) {
        gpu::prefetch_line(weight_scale_);
      }
    }

    // In ping-pong, the `second` warpgroup's entries are the second half of each table.
    HOPKERN_DEVICE void fill(EpilogueTables& tables, const Factors& factors, const Output& output,
                             int channels = kChannels, bool second = false) const {
      const Vector& scales = factors.channel_scale;
      const float row_scale = row_scale_ != nullptr ? *row_scale_ : 1.0F;
      const float weight_scale = weight_scale_ != nullptr ? *weight_scale_ : 1.0F;
      const float bias = load_float(bias_, bias_dtype_);
      const float divisor = factors.output_scale != nullptr ? *factors.output_scale : 1.0F;
      const float scale =
          load_float(scales.data != nullptr ? scales.at(own_) : nullptr, scales.dtype);
      if (kFp8 && index_ < kRows) tables.row_scales[index_ + second * kRows] = row_scale;
      if (index_ >= channels) return;
      const int own = index_ + second * (kChannels / 2);
      if (kFp8) tables.weight_scales[own] = weight_scale;
      tables.biases[own] = bias;
      if (!output.scaled) return;
      tables.output_scales[own] = (scales.data != nullptr ? scale : 1.0F) * multiplier_for(divisor);
    }

   private:
    int index_;
    int own_;  // the output's channel
    const void* bias_;
    DType bias_dtype_;
    const float* row_scale_ = nullptr;
    const float* weight_scale_ = nullptr;
  };

  float biases[kChannels];
  float output_scales[kChannels];
  float weight_scales[kFp8 ? kChannels : 2];
  float row_scales[kFp8 ? kRows << kPingPongs : 2];
};

HOPKERN_DEVICE float2 two_at(const float* place) { return *reinterpret_cast<const float2*>(place); }

// For a coarse FP8 result, whose short products would not hide the above: times `scales`, of the
// thread's two channels, each activation but SwiGLU as y/2 (1 + tanh(y (linear + cubic y^2))).
// argument(i) gives y. Its arithmetic then fills the waits for tanh.
template <int kColumns, class Argument>
HOPKERN_DEVICE void activate_coarsely(sm90::Accumulator<kColumns>& sum, int first, int count,
                                      Activation activation, float2 scales, Argument argument) {
  const bool silu = activation == Activation::kSilu;
  const float linear = silu ? 0.5F : 0.79788456F;
  const float cubic = silu ? 1e-30F : 0.79788456F * 0.044715F;
  const float halves[2]{scales.x / 2, scales.y / 2};
  for_each_register_from<kColumns / 2, 16>(first, count, [&](int i) {
    const float y = argument(i), half = y * halves[sum.half(i)];
    sum[i] = fmaf(half, gpu::fast_tanh(y * fmaf(y * y, cubic, linear)), half);
  });
}

// `wide` begins with `narrow`'s columns. One epilogue then serves every width. The rest is not
// used. ptxas sets zeros there ahead of the main loop, where FP8 has no registers for them. But a
// copy of one of wgmma's own accumulators makes it serialise wgmma.
template <bool kZeros = false, int kWide, int kNarrow>
HOPKERN_DEVICE void widen(sm90::Accumulator<kWide>& wide,
                          const sm90::Accumulator<kNarrow>& narrow) {
#pragma unroll
  for (int i = 0; i < wide.kSize; ++i)
    wide[i] = i < narrow.kSize ? narrow[i] : kZeros ? 0.0F : narrow[0];
}

}  // namespace hopkern::gemm
