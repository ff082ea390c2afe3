// Integer helpers shared by host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HOPKERN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOPKERN_HOST_DEVICE inline
#endif

namespace hopkern {

template <class A, class B>
HOPKERN_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
HOPKERN_HOST_DEVICE constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class T>
HOPKERN_HOST_DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HOPKERN_HOST_DEVICE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
HOPKERN_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return greater(low, lesser(value, high));
}

// Division by a run-time constant as a multiply and a shift. Exact for 0 <= n < 2^31.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1U << 31;
  int shift = 31;

  constexpr Divisor() = default;
  constexpr explicit Divisor(int divisor) : value(divisor) {
    while ((int64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE constexpr int quotient(int n) const {
    return static_cast<int>((uint64_t{static_cast<uint32_t>(n)} * multiplier) >> shift);
  }
  [[nodiscard]] HOPKERN_HOST_DEVICE constexpr int remainder(int n) const {
    return n - quotient(n) * value;
  }
};

}  // namespace hopkern
