#include "arch/cpu/simd/matrix.h"

#include <array>

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {
namespace {

// A tile's sums take three quarters of the registers, which leaves room for a row of b.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kPanel / kLanes;

struct Product {
  const Matrix& to;
  const LeftFactor& a;
  const Matrix& b;
  Keep keep;
};

template <int rows, int vectors>
void multiply_tile(const Product& product, int64_t first_row, int64_t first_column) {
  const int64_t row_stride = product.a.row_stride;
  const int64_t column_stride = product.a.column_stride;
  const int64_t b_stride = product.b.stride;
  const float* a = product.a.data + first_row * row_stride;
  const float* b = product.b.data + first_column;
  Floats sums[rows][vectors]{};
  const int64_t end = product.a.zeros_above ? first_row + rows : product.a.columns;
  for (int64_t k = product.a.zeros_below ? first_row : 0; k < end; ++k) {
    Floats b_row[vectors];
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) b_row[j] = load(b + k * b_stride + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) {
      const Floats number = splat(a[k * column_stride + i * row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) sums[i][j] += number * b_row[j];
    }
  }

  const Keep keep = product.keep;
  const Matrix to = product.to;
#pragma GCC unroll 6
  for (int i = 0; i < rows; ++i) {
    float* row = to[first_row + i] + first_column;
    if (keep.factors != nullptr) {
      const float factor = keep.factors[(first_row + i) * keep.step];
      const float* kept = keep.from == nullptr ? row : keep.from + (row - to.data);
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) sums[i][j] += factor * load(kept + j * kLanes);
    }
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) store(row + j * kLanes, sums[i][j]);
  }
}

template <size_t... index>
constexpr auto tile_functions(std::index_sequence<index...> /*indices*/) {
  return std::array{&multiply_tile<index % kTileRows + 1, index / kTileRows + 1>...};
}

// By (vectors - 1) * kTileRows + rows - 1.
constexpr auto kTiles = tile_functions(std::make_index_sequence<kTileRows * kTileVectors>());

// Takes `vectors` at a time from `column` on, and leaves the rest to narrower passes.
template <int vectors>
void subtract_columns(float* to, const float* factors, int64_t step, Matrix rows, int64_t column) {
  for (; column + vectors * kLanes <= padded(rows.columns); column += vectors * kLanes) {
    Floats sums[vectors]{};
    for (int64_t i = 0; i < rows.rows; ++i) {
      const float* row = rows[i] + column;
#pragma GCC unroll 8
      for (int j = 0; j < vectors; ++j) sums[j] += factors[i * step] * load(row + j * kLanes);
    }
    float* at = to + column;
#pragma GCC unroll 8
    for (int j = 0; j < vectors; ++j) store(at + j * kLanes, load(at + j * kLanes) - sums[j]);
  }
  if constexpr (vectors > 1) subtract_columns<vectors / 2>(to, factors, step, rows, column);
}

template <int distance = kLanes / 2>
HOPKERN_INLINE void transpose_square(Floats (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & distance) != 0) continue;
    const Floats upper = square[i];
    square[i] = shuffle<upper_row<distance>>(upper, square[i | distance]);
    square[i | distance] = shuffle<lower_row<distance>>(upper, square[i | distance]);
  }
  if constexpr (distance > 1) transpose_square<distance / 2>(square);
}

}  // namespace

Matrix new_matrix(Call& call, int64_t rows, int64_t columns) {
  // Rows a multiple of 512 bytes apart would crowd into a few of the cache's sets.
  const int64_t stride = padded(columns) + (padded(columns) % 128 == 0 ? 16 : 0);
  return {call.scratch<float>(rows * stride), rows, columns, stride};
}

void multiply(const Matrix& to, const LeftFactor& a, const Matrix& b, Keep keep) {
  const Product product{to, a, b, keep};
  for (int64_t column = 0; column < b.columns; column += kPanel) {
    const int64_t vectors = lesser<int64_t>(kTileVectors, ceil_div(b.columns - column, kLanes));
    for (int64_t row = 0; row < a.rows;) {
      // Two tiles of four rows hide more latency than one of six and one of two.
      const int64_t rest = a.rows - row;
      const int64_t rows = rest <= kTileRows ? rest : rest < kTileRows + 3 ? 4 : kTileRows;
      kTiles[(vectors - 1) * kTileRows + rows - 1](product, row, column);
      row += rows;
    }
  }
}

void subtract_rows(float* to, const float* factors, int64_t step, const Matrix& rows) {
  subtract_columns<8>(to, factors, step, rows, 0);
}

Matrix transpose(const Matrix& to, const Matrix& from) {
  const Matrix source = from;
  const Matrix target = to.top(from.columns).left(from.rows);
  for (int64_t row = 0; row < source.rows; row += kLanes) {
    for (int64_t column = 0; column < source.columns; column += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = row + i < source.rows ? load(source[row + i] + column) : Floats{};
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (column + i < target.rows) store(target[column + i] + row, square[i]);
      }
    }
  }
  return target;
}

void clear(const Matrix& matrix) {
  for (int64_t i = 0; i < matrix.rows; ++i) std::fill_n(matrix[i], padded(matrix.columns), 0.0F);
}

Matrix scale_rows(const Matrix& to, const Matrix& from, const float* factors) {
  for (int64_t i = 0; i < from.rows; ++i) scale(to[i], from[i], factors[i], from.columns);
  return to.top(from.rows).left(from.columns);
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
