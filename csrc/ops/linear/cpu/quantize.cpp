#include "ops/linear/cpu/quantize.h"

#include <algorithm>

#include "ops/linear/entries.h"
#include "ops/linear/scales.h"

namespace hopkern::gemm {

using namespace cpu;

namespace {

Row block_of(const Row& row, int64_t block) {
  return row.slice(block * kBlock, lesser<int64_t>(kBlock, row.size - block * kBlock));
}

// The bits of the largest magnitude. They order as the numbers do, and NaN comes above them all.
int32_t largest_bits(const Row& row) {
  Ints largest{};
  float values[kBlock];
  for (int64_t block = 0; block * kBlock < row.size; ++block) {
    const Row part = block_of(row, block);
    read(values, part);
    for (int64_t i = 0; i < part.size; i += kLanes) {
      const auto bits = bits_as<Ints>(cpu::abs(load(values + i)));
      largest = bits > largest ? bits : largest;
    }
  }
  int32_t result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result = greater<int32_t>(result, largest[lane]);
  return result;
}

float scale_for(int32_t largest) { return bits_as<float>(largest) / kLargest; }

}  // namespace

inline namespace HOPKERN_ISA {

void quantize_rows(Call& call, const Tensor& x, const Tensor& values, const Tensor& scale,
                   const QuantizeFp8Options& options) {
  const int64_t rows = count_rows(x);
  const int64_t columns = x.size(-1);
  const auto finds = [&](Granularity wanted) {
    return options.dynamic && options.granularity == wanted;
  };
  if (finds(Granularity::kTensor)) {
    auto* largest = call.scratch<int32_t>(rows + 1);
    largest[rows] = 0;
    for_each_row(call, rows, columns,
                 [&](int64_t row) { largest[row] = largest_bits(nth_row(x, row)); });
    *static_cast<float*>(scale.data) = scale_for(*std::max_element(largest, largest + rows + 1));
  }
  for_each_row(call, rows, columns, [&](int64_t row) {
    const Row from = nth_row(x, row);
    const Row to = nth_row(values, row);
    const Row scales = scales_of_row(scale, options.granularity, row);
    if (finds(Granularity::kToken)) scales.at<float>(0) = scale_for(largest_bits(from));
    float numbers[kBlock];
    for (int64_t block = 0; block * kBlock < columns; ++block) {
      const Row part = block_of(from, block);
      if (finds(Granularity::kBlock)) scales.at<float>(block) = scale_for(largest_bits(part));
      read(numbers, part);
      write(block_of(to, block), numbers, reciprocal(scales.at<float>(block)));
    }
  });
}

}  // namespace HOPKERN_ISA

template <>
void run(ThisTarget /*target*/, const Context& context, const QuantizeArgs& args) {
  const auto& [x, values, scale, options] = args;
  Call call(context);
  quantize_rows(call, x, values, scale, options);
}

}  // namespace hopkern::gemm
