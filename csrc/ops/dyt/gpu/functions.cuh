// tanh and erf with their derivatives, as accurate as results of type T need.
#pragma once

#include "gpu/instructions.cuh"

namespace hopkern::dynamic_tanh {

inline constexpr float kLog2E = 1.44269504F;

// exp(x) for x <= 0, within 3e-10. The library's coefficients would take too many registers, and
// those of 8! times Taylor's series fit into the instructions.
HOPKERN_DEVICE double wide_exp(double x) {
  constexpr double kLog2 = 0.6931471805599453;
  constexpr double kRounder = 0x1.8p52;  // a sum with this has an integer in its low bits
  const double shifted = fma(x, 1 / kLog2, kRounder);
  const double r = fma(shifted - kRounder, -kLog2, x);
  double sum = r + 8;
#pragma unroll
  for (const double term : {56, 336, 1680, 6720, 20160, 40320, 40320}) sum = fma(sum, r, term);
  const uint2 power{0, (gpu::bits_as<uint2>(shifted).x + 1023) << 20};
  return x < -700 ? 0 : sum * (1.0 / 40320) * gpu::bits_as<double>(power);
}

// fast_tanh is within 1.1e-5 on Hopper. That serves 16-bit input, the weight's gradient included.
template <class T>
struct Tanh {
  static constexpr bool kShifted = false;

  static HOPKERN_DEVICE float value(float z) {
    return std::is_same_v<T, float> ? tanhf(z) : gpu::fast_tanh(z);
  }

  // 4e / (1 + e)^2 with e = exp(-2|z|). 1 - tanh^2 would cancel to noise where tanh saturates.
  static HOPKERN_DEVICE float slope(float z) {
    const float e = gpu::fast_exp2(-2 * kLog2E * fabsf(z));
    const float r = gpu::fast_reciprocal(fmaf(e, 0.5F, 0.5F));
    return e * r * r;
  }

  static HOPKERN_DEVICE double slope(double z) {
    const double e = wide_exp(-2 * fabs(z));
    // One step of Newton's method. A division would be a call, which spills registers.
    const double half_sum = fma(e, 0.5, 0.5);
    const double guess = gpu::fast_reciprocal(static_cast<float>(half_sum));
    const double r = guess * fma(-half_sum, guess, 2.0);
    return e * r * r;
  }
};

template <class T>
struct Erf {
  static constexpr bool kShifted = true;
  static constexpr double kTwoOverRootPi = 1.1283791670955126;

  // For 16-bit input, tanh of an odd polynomial: a minimax fit on |z| <= 4 with relative error
  // 4e-6, at a third of erff's instructions.
  static HOPKERN_DEVICE float value(float z) {
    if (std::is_same_v<T, float>) return erff(z);
    const float s = fminf(z * z, 16.0F);
    float sum = 3.545453e-5F;
    sum = fmaf(sum, s, -4.46346821e-4F);
    sum = fmaf(sum, s, -4.07941669e-4F);
    sum = fmaf(sum, s, 0.102851942F);
    sum = fmaf(sum, s, 1.12837493F);
    return gpu::fast_tanh(z * sum);
  }

  static HOPKERN_DEVICE float slope(float z) {
    return static_cast<float>(kTwoOverRootPi) * gpu::fast_exp2(-kLog2E * z * z);
  }

  static HOPKERN_DEVICE double slope(double z) { return kTwoOverRootPi * wide_exp(-z * z); }
};

}  // namespace hopkern::dynamic_tanh
