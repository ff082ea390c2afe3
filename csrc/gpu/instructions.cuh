// The instructions that every GPU has, one function each. Kernels use no PTX or CuTe outside this
// header and their machine's, so the tests' emulator can run them by replacing those.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/config.hpp>

#include "gpu/elements.cuh"

namespace hopkern::gpu {

template <auto kFunction>
const void* entry_point() {
  return reinterpret_cast<const void*>(kFunction);
}

// Keeps the compiler from moving memory accesses across this point. Costs no instruction.
HOPKERN_DEVICE void order_accesses() { asm volatile("" ::: "memory"); }

// ---- Threads and shared memory

// The block's dynamic shared memory, aligned for 128-byte swizzles. Kernels have no static kind.
template <class Storage>
HOPKERN_DEVICE Storage& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

// In a cluster, the top byte is the block's rank.
HOPKERN_DEVICE uint32_t shared_address(const void* pointer) {
  return cute::cast_smem_ptr_to_uint(pointer);
}

// The SM's cycles, which wrap around.
HOPKERN_DEVICE uint32_t cycles() { return static_cast<uint32_t>(clock()); }

// ---- Programmatic dependent launch

// Until this returns, the previous kernel in the stream may still read and write global memory.
HOPKERN_DEVICE void wait_for_previous_grid() {
  order_accesses();
  cudaGridDependencySynchronize();
  order_accesses();
}

// Lets the next kernel's blocks start, once every block has called this or exited.
HOPKERN_DEVICE void release_next_grid() { cudaTriggerProgrammaticLaunchCompletion(); }

// ---- Global memory

// Brings the line at `place` into the L2 cache. Safe before wait_for_previous_grid().
HOPKERN_DEVICE void prefetch_line(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
}

// 16 bytes from global to shared memory. If not `valid`, zeros, and `from` is not read.
HOPKERN_DEVICE void copy_async(void* to, const void* from, bool valid = true) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*static_cast<const uint4*>(from),
                                                     *static_cast<uint4*>(to), valid);
}

// The same for 8 bytes, which go through the L1 cache.
HOPKERN_DEVICE void copy_async_8(void* to, const void* from, bool valid = true) {
  cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint2>::copy(*static_cast<const uint2*>(from),
                                                     *static_cast<uint2*>(to), valid);
}

HOPKERN_DEVICE void commit_copies() { cute::cp_async_fence(); }

template <int kPending = 0>
HOPKERN_DEVICE void wait_copies() {
  cute::cp_async_wait<kPending>();
  order_accesses();
}

// ---- ldmatrix: four 8 x 8 matrices of 16-bit values, one a register. Lane l points
// at row l % 8 of matrix l / 8

template <bool kTransposed = false>
HOPKERN_DEVICE void load_matrices(uint32_t* r, const void* row) {
  using Atom = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Atom::copy(*static_cast<const cute::uint128_t*>(row), r[0], r[1], r[2], r[3]);
}

// ---- The special function unit: one instruction each. Denormals count as zero

#define HOPKERN_SPECIAL_FUNCTION(name, instruction) \
  HOPKERN_DEVICE float name(float x) {              \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }

HOPKERN_SPECIAL_FUNCTION(fast_exp2, "ex2.approx.ftz.f32")        // relative error 2^-22
HOPKERN_SPECIAL_FUNCTION(fast_log2, "lg2.approx.ftz.f32")        // absolute error 2^-22
HOPKERN_SPECIAL_FUNCTION(fast_reciprocal, "rcp.approx.ftz.f32")  // relative error 2^-23
HOPKERN_SPECIAL_FUNCTION(fast_rsqrt, "rsqrt.approx.ftz.f32")     // relative error 2^-22
HOPKERN_SPECIAL_FUNCTION(fast_tanh, "tanh.approx.f32")           // relative error 2^-11 at most
HOPKERN_SPECIAL_FUNCTION(fast_sin, "sin.approx.ftz.f32")         // absolute error 2^-20 within +-pi
HOPKERN_SPECIAL_FUNCTION(fast_cos, "cos.approx.ftz.f32")         // the same

#undef HOPKERN_SPECIAL_FUNCTION

}  // namespace hopkern::gpu
