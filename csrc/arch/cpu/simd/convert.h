// Rows of any floating dtype and stride, to and from fp32 scratch. The kernels compute on that
// alone, so none of them is compiled for each dtype.
#pragma once

#include "arch/cpu/row.h"
#include "arch/cpu/simd/vector.h"

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {

// Rows are short, and handing one over in memory costs as much as converting it.
void read(float* to, const char* from, int64_t size, int64_t step, DType dtype, float factor);
void write(char* to, int64_t size, int64_t step, DType dtype, const float* from, float factor);

// to = from * factor, followed by zeros up to a whole vector.
HOPKERN_INLINE void read(float* to, const Row& from, float factor = 1) {
  read(to, from.data, from.size, from.step, from.dtype, factor);
}

// to = from * factor, rounded once. `from` must be padded.
HOPKERN_INLINE void write(const Row& to, const float* from, float factor = 1) {
  write(to.data, to.size, to.step, to.dtype, from, factor);
}

void write_zeros(const Row& to);

float read_one(const Row& from, int64_t index = 0);
void write_one(const Row& to, int64_t index, float value);

// The scratch `data` as a row.
inline Row as_row(float* data, int64_t size) {
  return {reinterpret_cast<char*>(data), size, sizeof(float), DType::kFloat32};
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
