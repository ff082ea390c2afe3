// One warp's matrix instructions, which every GPU has. The tests' emulator replaces this header.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "gpu/instructions.cuh"

namespace hopkern::gpu {

// d[16, 8] += a[16, 16] * b[8, 16]^T, synchronously. a has 4 registers and b has 2.
template <class T>
HOPKERN_DEVICE void warp_mma(float* d, const uint32_t* a, const uint32_t* b) {
  using Atom = std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], d[0], d[1], d[2], d[3]);
}

// movmatrix: of an 8 x 8 matrix of 16-bit values, lane l holds row l / 4, from column l % 4 * 2 on.
HOPKERN_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace hopkern::gpu
