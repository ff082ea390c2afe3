// Small fp32 matrices in scratch, and the one matrix product that all the CPU kernels share.
#pragma once

#include "arch/cpu/call.h"
#include "arch/cpu/simd/vector.h"

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {

// The columns of a product that one pass over its left factor computes.
inline constexpr int kPanel = kLanes * kRegisters / 8;

// Rows are padded to whole vectors.
struct Matrix {
  float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }

  [[nodiscard]] Matrix some_rows(int64_t first, int64_t count) const {
    return {data + first * stride, count, columns, stride};
  }
  [[nodiscard]] Matrix some_columns(int64_t first, int64_t count) const {
    return {data + first, rows, count, stride};
  }
  [[nodiscard]] Matrix top(int64_t count) const { return some_rows(0, count); }
  [[nodiscard]] Matrix left(int64_t count) const { return some_columns(0, count); }
};

// Uninitialised.
Matrix new_matrix(Call& call, int64_t rows, int64_t columns);

// A product reads its left factor one number at a time, so transposing that is free.
struct LeftFactor {
  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  bool zeros_above = false;  // the diagonal: a product then skips most of them
  bool zeros_below = false;

  LeftFactor(const Matrix& matrix)
      : data(matrix.data),
        rows(matrix.rows),
        columns(matrix.columns),
        row_stride(matrix.stride),
        column_stride(1) {}
};

inline LeftFactor lower_triangle(LeftFactor factor) {
  factor.zeros_above = true;
  return factor;
}

inline LeftFactor transposed(LeftFactor factor) {
  std::swap(factor.zeros_above, factor.zeros_below);
  std::swap(factor.rows, factor.columns);
  std::swap(factor.row_stride, factor.column_stride);
  return factor;
}

// What a product keeps of its target: nothing, or row i times factors[i * step].
struct Keep {
  const float* factors = nullptr;
  int64_t step = 1;
  const float* from = nullptr;  // if given, the rows come from here, at the target's stride
};

inline constexpr float kOne = 1;
inline constexpr Keep kAdd{&kOne, 0};

// to = keep * to + a b. The factors give the sizes. b's padding reaches only that of `to`.
void multiply(const Matrix& to, const LeftFactor& a, const Matrix& b, Keep keep = {});

// to -= the sum of row i of `rows` times factors[i * step]: one step of a substitution.
void subtract_rows(float* to, const float* factors, int64_t step, const Matrix& rows);

// Returns the part of `to` that it has filled, with zeros for padding.
Matrix transpose(const Matrix& to, const Matrix& from);

// That includes the padding.
void clear(const Matrix& matrix);

// Row i of `to` becomes row i of `from` times factors[i]. Returns the part of `to` that it filled.
Matrix scale_rows(const Matrix& to, const Matrix& from, const float* factors);

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
