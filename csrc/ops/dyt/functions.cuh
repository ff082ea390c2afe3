// tanh and erf with their derivatives, as accurate as results of type T need.
#pragma once

#include "sm90/instructions.cuh"

namespace hopkern::dynamic_tanh {

inline constexpr float kLog2E = 1.44269504F;

// fast_tanh is within 1.1e-5 on Hopper. That serves 16-bit input, the weight's gradient included.
template <class T>
struct Tanh {
  static constexpr bool kShifted = false;

  static HOPKERN_DEVICE float value(float z) {
    return std::is_same_v<T, float> ? tanhf(z) : sm90::fast_tanh(z);
  }

  // 4e / (1 + e)^2 with e = exp(-2|z|). 1 - tanh^2 would cancel to noise where tanh saturates.
  static HOPKERN_DEVICE float slope(float z) {
    const float e = sm90::fast_exp2(-2 * kLog2E * fabsf(z));
    const float r = sm90::fast_reciprocal(fmaf(e, 0.5F, 0.5F));
    return e * r * r;
  }
};

template <class T>
struct Erf {
  static constexpr bool kShifted = true;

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
    return sm90::fast_tanh(z * sum);
  }

  static HOPKERN_DEVICE float slope(float z) {
    constexpr float kTwoOverRootPi = 1.12837917F;
    return kTwoOverRootPi * sm90::fast_exp2(-kLog2E * z * z);
  }
};

}  // namespace hopkern::dynamic_tanh
