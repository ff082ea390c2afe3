// The CUDA C++ keywords and built-in functions that the kernels use, for a host compiler.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "machine.h"

#undef __global__
#undef __grid_constant__
#undef __launch_bounds__
#undef __maxnreg__
#undef __forceinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __forceinline__ inline

using std::isfinite;
using std::isinf;
using std::isnan;

inline void __syncthreads() { hopkern::emulator::named_barrier(0, -1, true); }
inline void __syncwarp(unsigned = ~0U) { hopkern::emulator::exchange(0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { hopkern::emulator::crash("trap"); }

inline int __syncthreads_or(int vote) {
  static bool votes[8];  // one for each block of the running cluster
  bool& any = votes[hopkern::emulator::cluster_rank()];
  any = false;
  __syncthreads();
  any |= vote != 0;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result ? 1 : 0;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  if (mask != ~0U) hopkern::emulator::crash("the emulator shuffles whole warps only");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits =
      hopkern::emulator::exchange(bits)[threadIdx.x % 32 / width * width + (source & (width - 1))];
  std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x) ^ flip, width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int step, int width = 32) {
  const int lane = static_cast<int>(threadIdx.x) % width;
  return __shfl_sync(mask, value, lane >= step ? lane - step : lane, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int step, int width = 32) {
  const int lane = static_cast<int>(threadIdx.x) % width;
  return __shfl_sync(mask, value, lane + step < width ? lane + step : lane, width);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = 0;
  int lane = 0;
  for (const uint64_t each : hopkern::emulator::exchange(vote ? 1 : 0)) votes |= each << lane++;
  return votes;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == ~0U; }

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  for (const uint64_t each : hopkern::emulator::exchange(value))
    value = each > value ? each : value;
  return value;
}

// Fibers never run at the same time.
template <class T>
T atomicAdd(T* place, T value) {
  static_assert(std::is_integral_v<T>, "floating-point atomics are not deterministic");
  return std::exchange(*place, *place + value);
}

template <class T>
T atomicMax(T* place, T value) {
  return std::exchange(*place, *place < value ? value : *place);
}

#define HOPKERN_PLAIN_LOAD(name) \
  template <class T>             \
  T name(const T* place) {       \
    return *place;               \
  }
HOPKERN_PLAIN_LOAD(__ldg)
HOPKERN_PLAIN_LOAD(__ldcg)
HOPKERN_PLAIN_LOAD(__ldcs)

template <class T>
void __stcs(T* place, T value) {
  *place = value;
}

template <class T>
void __stcg(T* place, T value) {
  *place = value;
}

inline void* __cvta_shared_to_generic(size_t address) {
  return hopkern::emulator::shared_at(hopkern::emulator::cluster_rank(), address & 0xffffff, 1);
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float a) { return 1 / a; }
inline float rsqrtf(float a) { return 1 / std::sqrt(a); }
