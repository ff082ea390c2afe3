// Vectors to and from the narrow formats. All round to nearest even and keep NaN, and none depends
// on whether the thread flushes fp32's subnormal numbers.
#pragma once

#include "arch/cpu/simd/vector.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

// GCC splits the generic form of each of these conversions into many instructions.
#if defined(__AVX512F__)

// The forms with no mask trip GCC 12's warning of uninitialised values.
inline constexpr __mmask16 kAllLanes = 0xffff;

HOPKERN_INLINE Words widen(Shorts x) {
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bits_as<__m256i>(x)));
}
HOPKERN_INLINE Shorts narrow(Words x) {
  return bits_as<Shorts>(_mm512_maskz_cvtepi32_epi16(kAllLanes, bits_as<__m512i>(x)));
}
HOPKERN_INLINE Shorts sign_extend(Bytes x) {
  return bits_as<Shorts>(_mm256_cvtepi8_epi16(bits_as<__m128i>(x)));
}
HOPKERN_INLINE Floats from_fp16(Shorts x) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(x));
}
HOPKERN_INLINE Shorts to_fp16(Floats x) {
  return bits_as<Shorts>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__AVX2__)

HOPKERN_INLINE Words widen(Shorts x) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x)));
}
HOPKERN_INLINE Shorts narrow(Words x) {
  const auto both = bits_as<__m256i>(x);
  return bits_as<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
HOPKERN_INLINE Shorts sign_extend(Bytes x) {
  return bits_as<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(bits_as<int64_t>(x))));
}
HOPKERN_INLINE Floats from_fp16(Shorts x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
HOPKERN_INLINE Shorts to_fp16(Floats x) {
  return bits_as<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

HOPKERN_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
HOPKERN_INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
HOPKERN_INLINE Shorts sign_extend(Bytes x) { return __builtin_convertvector(x, Shorts); }

#endif

// The bits of a finite |x| in a format with this bias and this many bits after the point.
template <int bias, int precision>
HOPKERN_INLINE Words encode_magnitude(Floats magnitude) {
  constexpr int kDropped = 23 - precision;
  constexpr uint32_t kLeastNormal = (128 - bias) << 23;
  const auto bits = bits_as<Words>(magnitude);
  const Words rounded = bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1);
  const Words normal = (rounded - ((127U - bias) << 23)) >> kDropped;
  // This number's last place is worth the format's least step, so adding it does the rounding.
  constexpr uint32_t kAligner = kLeastNormal + (kDropped << 23);
  const Words subnormal = bits_as<Words>(magnitude + bits_as<float>(kAligner)) - kAligner;
  return magnitude < bits_as<float>(kLeastNormal) ? subnormal : normal;
}

HOPKERN_INLINE Ints is_nan(Floats x) { return bits_as<Ints>(abs(x)) > 0x7f800000; }

#ifndef __AVX2__

HOPKERN_INLINE Floats from_fp16(Shorts x) {
  const Words wide = widen(x);
  const auto magnitude = bits_as<Ints>(wide & 0x7fff);
  const Ints normal = (magnitude << 13) + (112 << 23);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
  const auto large = bits_as<Floats>(normal | ((magnitude >= 0x7c00) & 0x7f800000));
  return with_sign_of(bits_as<Floats>(wide << 16), magnitude < 0x400 ? subnormal : large);
}

HOPKERN_INLINE Shorts to_fp16(Floats x) {
  const Words bits = encode_magnitude<15, 10>(min(abs(x), splat(65536)));
  return narrow(bits | (bits_as<Words>(is_nan(x)) & 0x200) | ((bits_as<Words>(x) >> 16) & 0x8000));
}

#endif

HOPKERN_INLINE Floats from_bf16(Shorts x) { return bits_as<Floats>(widen(x) << 16); }

HOPKERN_INLINE Shorts to_bf16(Floats x) {
  const auto bits = bits_as<Words>(x);
  return narrow((is_nan(x) ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// An FP8 number's bits, moved up by 7, are those of the fp16 number that is this much smaller.
inline constexpr float kFp8Shortfall = 256;

HOPKERN_INLINE Floats from_fp8_short(Bytes x) {
  // Bit 14 now holds a copy of the sign, and must be set for NaN alone. Only NaN carries into it.
  const Shorts moved = sign_extend(x) << 7;
  return from_fp16(moved ^ ((moved + 0x80) & 0x4000));
}

// Saturates at 448.
HOPKERN_INLINE Bytes to_fp8(Floats x) {
  const Words bits = encode_magnitude<7, 3>(min(abs(x), splat(448)));
  const Words sign = (bits_as<Words>(x) >> 24) & 0x80;
  return __builtin_convertvector(narrow(bits | (bits_as<Words>(is_nan(x)) & 0x7f) | sign), Bytes);
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
