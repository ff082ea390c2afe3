// The epilogue's arithmetic, on any GPU.
#pragma once

#include "gpu/tile.cuh"
#include "ops/linear/gpu/quantize.cuh"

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

// The same for every i, without the batches that begin below `first`.
template <int kSize, int kBatch, class Visit>
HOPKERN_DEVICE void for_each_register_from(int first, int count, Visit visit) {
#pragma unroll
  for (int batch = 0; batch < kSize; batch += kBatch) {
    if (batch > 0 && batch >= count) break;
    if (batch < first) continue;
#pragma unroll
    for (int i = batch; i < batch + kBatch && i < kSize; ++i) visit(i);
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

// 0 for a null `place`.
HOPKERN_DEVICE float load_float(const void* place, DType dtype) {
  const auto* halves = static_cast<const uint16_t*>(place);
  const bool is_wide = dtype == DType::kFloat32;
  const uint32_t low = place != nullptr && is_wide ? halves[0] : 0;
  const uint32_t high = place != nullptr ? halves[is_wide] : 0;
  return dtype == DType::kFloat16 ? gpu::unpack<gpu::Half>(high).x
                                  : gpu::bits_as<float>(high << 16 | low);
}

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
// A `first` leaves out the batches of sums before it.
template <int kPartner, int kColumns>
HOPKERN_DEVICE void activate(gpu::Accumulator<kColumns>& sum, int count, const Output& output,
                             int first = 0) {
  constexpr int kSize = kColumns / 2;
  constexpr int kBatch = kSize > 32 ? 16 : 8;
  if (output.activation == Activation::kNone) [[likely]]
    return;
  if (output.activation == Activation::kGelu) {
    for_each_register_from<kSize, kBatch>(first, count, [&](int i) { sum[i] = gelu(sum[i]); });
  } else if (output.activation == Activation::kSwiglu) {
    for_each_register_from<kSize, 2 * kBatch>(first, count, [&](int i) {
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
    for_each_register_from<kSize, kBatch>(first, count, [&](int i) {
      sum[i] = times_sigmoid(sum[i], sum[i] * fmaf(cubic * sum[i], sum[i], linear));
    });
  }
}

}  // namespace hopkern::gemm
