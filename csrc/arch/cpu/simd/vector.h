// The vector type that the CPU kernels are written over. A file that includes this is compiled once
// for each instruction set, so all that it defines must be in HOPKERN_ISA's namespace, or local.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "core/arithmetic.h"
#include "core/machines.h"

#define HOPKERN_INLINE inline __attribute__((always_inline))

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {

using ThisTarget = Target<Isa::HOPKERN_ISA>;

inline constexpr int kLanes = Isa::HOPKERN_ISA == Isa::kAvx512 ? 16
                              : Isa::HOPKERN_ISA == Isa::kAvx2 ? 8
                                                               : 4;
#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// `count` rounded up to whole vectors.
constexpr int64_t padded(int64_t count) { return round_up(count, kLanes); }

template <class To, class From>
HOPKERN_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector = Floats>
HOPKERN_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// For a vector with several uses, which GCC would rather load again for each.
HOPKERN_INLINE Floats load_once(const float* from) {
  Floats vector = load(from);
#ifdef __x86_64__
  asm("" : "+v"(vector));
#endif
  return vector;
}

template <class Vector>
HOPKERN_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting zero changes no value, not even -0, so the compiler drops it.
HOPKERN_INLINE Floats splat(float value) { return value - Floats{}; }

// Where either is NaN, these give `b`.
HOPKERN_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
HOPKERN_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

inline constexpr uint32_t kSignBit = 0x80000000;

HOPKERN_INLINE Floats abs(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & ~kSignBit); }

// `magnitude` must not be negative.
HOPKERN_INLINE Floats with_sign_of(Floats x, Floats magnitude) {
  return bits_as<Floats>(bits_as<Words>(magnitude) | (bits_as<Words>(x) & kSignBit));
}

// Lane i of the result is lane pick(i) of a followed by b.
template <auto pick, size_t... lane>
HOPKERN_INLINE Floats shuffle(Floats a, Floats b, std::index_sequence<lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{pick(lane)...});
#endif
}

template <auto pick>
HOPKERN_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<pick>(a, b, std::make_index_sequence<kLanes>());
}

template <int distance>
constexpr int partner(int lane) {
  return lane ^ distance;
}

template <int distance = kLanes / 2>
HOPKERN_INLINE float sum(Floats x) {
  x += shuffle<partner<distance>>(x, x);
  if constexpr (distance > 1) return sum<distance / 2>(x);
  return x[0];
}

// Of two rows `distance` apart, these swap the off-diagonal blocks of each square of twice that.
template <int distance>
constexpr int upper_row(int lane) {
  return (lane & distance) == 0 ? lane : kLanes + lane - distance;
}

template <int distance>
constexpr int lower_row(int lane) {
  return (lane & distance) == 0 ? lane + distance : kLanes + lane;
}

// Lane i of the result is the sum of x[i]'s lanes. Far cheaper than summing each on its own.
template <int count, int distance = 1>
HOPKERN_INLINE Floats sums_of(const Floats* x) {
  if constexpr (distance == kLanes) {
    return x[0];
  } else {
    Floats pairs[(count + 1) / 2];
#pragma GCC unroll 8
    for (int i = 0; i < count; i += 2) {
      const Floats other = x[lesser(i + 1, count - 1)];
      pairs[i / 2] =
          shuffle<upper_row<distance>>(x[i], other) + shuffle<lower_row<distance>>(x[i], other);
    }
    return sums_of<(count + 1) / 2, 2 * distance>(pairs);
  }
}

// 0, 1, 2, ...
HOPKERN_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// These work on whole vectors, so the arrays must be padded: with zeros, for dot().

HOPKERN_INLINE float dot(const float* a, const float* b, int64_t count) {
  Floats total{};
  for (int64_t i = 0; i < count; i += kLanes) total += load(a + i) * load(b + i);
  return sum(total);
}

HOPKERN_INLINE void scale(float* to, const float* from, float factor, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i) * factor);
}

HOPKERN_INLINE void add_scaled(float* to, const float* from, float factor, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(to + i) + load(from + i) * factor);
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
