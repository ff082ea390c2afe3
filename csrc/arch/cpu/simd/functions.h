// exp, tanh and erf of a vector, to a few units in fp32's last place. NaN stays NaN.
#pragma once

#include <numbers>

#include "arch/cpu/simd/vector.h"

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {

// first + x * (second + x * (...))
template <class... Rest>
HOPKERN_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

// exp(x) = power * (1 + excess), for x from kLeastExponent to 88.
struct Exponential {
  Floats power;  // of two
  Floats excess;
};

inline constexpr float kLeastExponent = -87;

HOPKERN_INLINE Exponential split_exp(Floats x) {
  // Adding this rounds to a whole number n, and leaves n + 127 in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  // The first part of ln 2 is short, so its product with n is exact.
  constexpr float kLn2High = 0x1.63p-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  const Floats series =
      polynomial(r, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
  return {bits_as<Floats>(bits_as<Words>(shifted) << 23), r * r * series + r};
}

// For x up to 88. Zero below `least`.
HOPKERN_INLINE Floats exp(Floats x, float least = kLeastExponent) {
  const auto [power, excess] = split_exp(x);
  return x < least ? Floats{} : power * excess + power;
}

// A function's value and its derivative, each with its own relative precision.
struct Curve {
  Floats value;
  Floats slope;
};

HOPKERN_INLINE Curve tanh(Floats x) {
  const Floats exponent = -2 * abs(x);
  const auto [power, excess] = split_exp(max(splat(kLeastExponent), exponent));
  const Floats rise = (1 - power) - power * excess;  // 1 - exp(exponent), with nothing cancelled
  const Floats share = 1 / (2 - rise);
  const Floats slope = 4 * (power * excess + power) * share * share;
  return {with_sign_of(x, rise * share), exponent < kLeastExponent ? Floats{} : slope};
}

// erfc(|x|) / exp(-x^2): formula 7.1.26 of Abramowitz and Stegun.
HOPKERN_INLINE Floats scaled_erfc(Floats x) {
  const Floats t = 1 / (1 + 0.3275911F * abs(x));
  return t * polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F);
}

HOPKERN_INLINE Curve erf(Floats x) {
  constexpr float kSlopeAtZero = 2 * std::numbers::inv_sqrtpi_v<float>;
  const Floats square = x * x;
  const Floats bell = exp(-square);
  const Floats series =
      polynomial(square, 1.0F, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320);
  const Floats far = with_sign_of(x, 1 - bell * scaled_erfc(x));
  return {square < 0.25F ? kSlopeAtZero * x * series : far, kSlopeAtZero * bell};
}

HOPKERN_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
