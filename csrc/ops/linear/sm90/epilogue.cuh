// The epilogue's steps that do not depend on which operand is wgmma's first:
//   out = activation(sx[m] sw[n] S[m, n] + bias[n]) * channel_scale[n] / output_scale + residual
// Each is a loop of its own over the thread's sums, so one that a call lacks costs it one branch.
#pragma once

#include "arch/sm90/tile.cuh"
#include "ops/linear/sm90/quantize.cuh"

namespace hopkern::gemm {

// Calls visit(i) for every kStride-th i below `count`, and perhaps on to a multiple of kBatch. Each
// i is a constant, as registers need, and a batch has no branch in it.
template <int kSize, int kStride, int kBatch, class Visit>
HOPKERN_DEVICE void for_each_register(int count, Visit visit) {
#pragma unroll
  for (int i = 0; i < kSize; i += kStride) {
    if (i > 0 && i % kBatch == 0 && i >= count) break;
    visit(i);
  }
}

// Calls visit(Half{}) or visit(BFloat16{}).
template <class Visit>
HOPKERN_DEVICE void with_16_bit_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat16) {
    visit(gpu::Half{});
  } else {
    visit(gpu::BFloat16{});
  }
}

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
    // 0 for a null `place`.
    HOPKERN_DEVICE static float load_float(const void* place, DType dtype) {
      const auto* halves = static_cast<const uint16_t*>(place);
      const bool is_wide = dtype == DType::kFloat32;
      const uint32_t low = place != nullptr && is_wide ? halves[0] : 0;
      const uint32_t high = place != nullptr ? halves[is_wide] : 0;
      return dtype == DType::kFloat16 ? gpu::unpack<gpu::Half>(high).x
                                      : gpu::bits_as<float>(high << 16 | low);
    }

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

// y Φ(y) = max(y, 0) - |y| Φ(-|y|), in a third of erff's instructions. The polynomial is a minimax
// fit of log2 Φ(-t), weighted by Φ(-t)^0.6, and falls for ever. The result is within 4e-8.
HOPKERN_DEVICE float gelu(float y) {
  constexpr float kTerms[]{2.07826147e-05F, -9.764012e-05F, -0.00034876739F, 0.00733278127F,
                           -0.0526728333F,  -0.459155398F,  -1.15111032F,    -1.0F};
  const float t = fabsf(y);
  float exponent = -1.29801295e-06F;
#pragma unroll
  for (const float term : kTerms) exponent = fmaf(exponent, t, term);
  // Φ is 0 long before 100, and an infinite t must not make that NaN.
  return fmaf(-fminf(t, 100.0F), gpu::fast_exp2(exponent), fmaxf(y, 0.0F));
}

inline constexpr float kLog2E = 1.44269504F;

// y * sigmoid(exponent / log2 e).
HOPKERN_DEVICE float times_sigmoid(float y, float exponent) {
  return y * gpu::fast_reciprocal(1.0F + gpu::fast_exp2(-exponent));
}

// SwiGLU's result takes the place of its first part, whose second is kPartner sums further on.
template <int kPartner, int kColumns>
HOPKERN_DEVICE void activate(sm90::Accumulator<kColumns>& sum, int count, const Output& output) {
  constexpr int kSize = kColumns / 2;
  constexpr int kBatch = kSize > 32 ? 16 : 8;
  if (output.activation == Activation::kNone) [[likely]]
    return;
  if (output.activation == Activation::kGelu) {
    for_each_register<kSize, 1, kBatch>(count, [&](int i) { sum[i] = gelu(sum[i]); });
  } else if (output.activation == Activation::kSwiglu) {
    for_each_register<kSize, 1, 2 * kBatch>(count, [&](int i) {
      if ((i & kPartner) != 0 || i + kPartner >= kSize) return;
      const float gate = output.value_first ? sum[i + kPartner] : sum[i];
      const float value = output.value_first ? sum[i] : sum[i + kPartner];
      sum[i] = times_sigmoid(gate, gate * kLog2E) * value;
    });
  } else {
    // SiLU and GELU's tanh form are both y * sigmoid(y * (linear + cubic * y^2)).
    constexpr float kSlope = 2 * 0.79788456F * kLog2E;  // 2 sqrt(2 / pi), for powers of two
    const bool silu = output.activation == Activation::kSilu;
    const float linear = silu ? kLog2E : kSlope;
    const float cubic = silu ? 1e-30F : kSlope * 0.044715F;  // 0 would make NaN of infinity
    for_each_register<kSize, 1, kBatch>(count, [&](int i) {
      sum[i] = times_sigmoid(sum[i], sum[i] * fmaf(cubic * sum[i], sum[i], linear));
    });
  }
}

// For a coarse FP8 result, whose short products would not hide the above: times `scales`, of the
// thread's two channels, each activation but SwiGLU as y/2 (1 + tanh(y (linear + cubic y^2))).
template <int kColumns>
HOPKERN_DEVICE void activate_coarsely(sm90::Accumulator<kColumns>& sum, int count,
                                      Activation activation, float2 scales) {
  const bool silu = activation == Activation::kSilu;
  const float linear = silu ? 0.5F : 0.79788456F;
  const float cubic = silu ? 1e-30F : 0.79788456F * 0.044715F;
  const float halves[2]{scales.x / 2, scales.y / 2};
  for_each_register<kColumns / 2, 1, 16>(count, [&](int i) {
    const float y = sum[i], half = y * halves[sum.half(i)];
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
