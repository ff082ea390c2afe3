// Both operands are widened to fp32, and take their scales on the way. The weights are widened as
// they are used, and never as a whole.
#include "ops/linear/entries.h"

#include <algorithm>
#include <array>

#include "arch/cpu/simd/elements.h"
#include "arch/cpu/simd/matrix.h"
#include "hopkern/invariance.h"
#include "ops/linear/cpu/epilogue.h"
#include "ops/linear/cpu/input.h"
#include "ops/linear/scales.h"

namespace hopkern::gemm {
namespace {

using namespace cpu;

constexpr int64_t kJobRows = 256;

// Few rows: dot products, with the weights widened in registers.
constexpr int kDotRows = std::min(kRegisters / 4, kLanes);
constexpr int kDotChannels = 3;
constexpr int kAhead = 2 * kDotChannels;
constexpr int kMostDotRows = std::max(8, kLanes - 4);

// Many rows: a matrix product, this deep at a time.
constexpr int64_t kDepth = 2 * kBlock;

// to = columns [first, first + count) of a row, times their scales.
void widen_row(float* to, const Row& row, const Row& scales, int64_t first, int64_t count) {
  const int64_t step = scales.step == 0 ? count : kBlock;
  for (int64_t done = 0; done < count; done += step) {
    read(to + done, row.slice(first + done, std::min(step, count - done)),
         scales.at<float>((first + done) / kBlock));
  }
}

HOPKERN_INLINE Row scales_of_channel(const Channels& projection, Granularity granularity,
                                     int64_t channel) {
  if (!projection.scale) return no_scales();
  switch (granularity) {
    case Granularity::kBlock:
      return row_at(*projection.scale, {(channel + projection.block_offset) / kBlock});
    case Granularity::kToken:
      return {row_at(*projection.scale, {channel}).data, 1, 0};
    default:
      return scales_of_row(*projection.scale, Granularity::kTensor, 0);
  }
}

// A vector of weights. FP8 ones come out kFp8Shortfall times too small.
template <DType dtype>
HOPKERN_INLINE Floats load_weights(const char* row, int64_t k) {
  if constexpr (dtype == DType::kBFloat16) return from_bf16(load<Shorts>(row + 2 * k));
  if constexpr (dtype == DType::kFloat16) return from_fp16(load<Shorts>(row + 2 * k));
  return from_fp8_short(load<Bytes>(row + k));
}

// Channels whose weights are contiguous, and padded with zeros to whole vectors.
struct DotChannels {
  const char* weights[kDotChannels];
  const char* coming[kDotChannels];  // weights that are needed soon
  const char* scales[kDotChannels];
  int64_t scale_step;  // in bytes

  [[nodiscard]] float scale(int channel, int64_t block) const {
    return *reinterpret_cast<const float*>(scales[channel] + block * scale_step);
  }
};

// `to` is [channels, rows]. A scale for the whole channel can wait for the sum.
template <int rows, DType dtype, bool by_block = false>
void dot_products(const Matrix& to, const Matrix& x, int64_t first_row,
                  const DotChannels& channels) {
  constexpr int kBytes = size_of(dtype);
  constexpr float kGain = dtype == DType::kFloat8E4M3 ? kFp8Shortfall : 1;
  const float* const inputs = x[first_row];
  const int64_t stride = x.stride;
  const int64_t depth = x.columns;
  Floats sums[kDotChannels][rows]{};
  for (int64_t first = 0; first < depth; first += kBlock) {
    float scales[kDotChannels];
#pragma GCC unroll 3
    for (int j = 0; j < kDotChannels; ++j) {
      scales[j] = by_block ? channels.scale(j, first / kBlock) * kGain : 1;
#pragma GCC unroll 4
      for (int line = 0; line < kBlock * kBytes; line += 64) {
        __builtin_prefetch(channels.coming[j] + std::min(first * kBytes + line, depth * kBytes));
      }
    }
    for (int64_t k = first, end = std::min(first + kBlock, depth); k < end; k += kLanes) {
      Floats weights[kDotChannels];
#pragma GCC unroll 3
      for (int j = 0; j < kDotChannels; ++j) {
        weights[j] = load_weights<dtype>(channels.weights[j], k) * scales[j];
      }
#pragma GCC unroll 8
      for (int i = 0; i < rows; ++i) {
        const Floats input = load_once(inputs + i * stride + k);
#pragma GCC unroll 3
        for (int j = 0; j < kDotChannels; ++j) sums[j][i] += input * weights[j];
      }
    }
  }
#pragma GCC unroll 3
  for (int j = 0; j < kDotChannels; ++j) {
    store(to[j] + first_row,
          sums_of<rows>(sums[j]) * (by_block ? 1 : channels.scale(j, 0) * kGain));
  }
}

template <size_t... index>
constexpr auto dot_functions(std::index_sequence<index...> /*indices*/) {
  using enum DType;
  return std::array{std::array{&dot_products<index + 1, kBFloat16>...},
                    std::array{&dot_products<index + 1, kFloat16>...},
                    std::array{&dot_products<index + 1, kFloat8E4M3>...},
                    std::array{&dot_products<index + 1, kFloat8E4M3, true>...}};
}

// By [rows - 1].
const auto& dot_functions_for(const LinearArgs& args) {
  static constexpr auto kAll = dot_functions(std::make_index_sequence<kDotRows>());
  if (!args.is_fp8()) return kAll[args.main.weight.dtype == DType::kBFloat16 ? 0 : 1];
  return kAll[args.weight_granularity == Granularity::kBlock ? 3 : 2];
}

// A thread's memory. A job's products are found as their transpose, weight x^T: then the weights
// need no transposing.
struct Worker {
  Matrix weights;  // widened ones, or room to gather those that cannot be read in place
  Matrix sums;     // [channels, rows]
  Matrix main;     // [rows, channels]
  Matrix value;
};

// Shares `out` among the threads. multiply(weights, sums, projection, row, channel) fills `sums`,
// with `weights` as its scratch.
template <class Multiply>
void run_jobs(Call& call, const LinearArgs& args, int64_t weight_rows, int64_t weight_columns,
              Multiply multiply) {
  const int64_t rows = count_rows(args.x);
  const int64_t channels = args.out.size(-1);
  const int64_t job_rows = std::min(rows, kJobRows);
  const int64_t strips = ceil_div(channels, kJobChannels);
  const auto new_worker = [&] {
    return Worker{new_matrix(call, weight_rows, weight_columns),
                  new_matrix(call, kJobChannels, job_rows + kLanes),
                  new_matrix(call, job_rows, kJobChannels),
                  args.value != nullptr ? new_matrix(call, job_rows, kJobChannels) : Matrix{}};
  };
  call.for_each(strips * ceil_div(rows, kJobRows), new_worker, [&](Worker& worker, int64_t job) {
    const int64_t channel = job % strips * kJobChannels;
    const int64_t row = job / strips * kJobRows;
    const Matrix sums = worker.sums.top(std::min(kJobChannels, channels - channel))
                            .left(std::min(kJobRows, rows - row));
    const auto product = [&](const Matrix& to, const Channels& projection) {
      multiply(worker.weights, sums, projection, row, channel);
      return transpose(to, sums);
    };
    const Matrix value = args.value != nullptr ? product(worker.value, *args.value) : Matrix{};
    finish(args, product(worker.main, args.main), value, row, channel);
  });
}

// Copies a row's elements side by side, and then zeros up to `size` of them.
const char* gather(char* to, const Row& row, int64_t size) {
  const int64_t bytes = size_of(row.dtype);
  std::fill(to + row.size * bytes, to + size * bytes, char{0});
  for (int64_t k = 0; k < row.size; ++k) {
    to[k * bytes] = row.data[k * row.step];
    if (bytes == 2) to[2 * k + 1] = row.data[k * row.step + 1];
  }
  return to;
}

void multiply_few_rows(Call& call, const LinearArgs& args, const Matrix& x) {
  const int64_t last = args.out.size(-1) - 1;
  const int64_t depth = padded(x.columns);
  const auto& functions = dot_functions_for(args);
  const auto product = [&](const Matrix& gathered, const Matrix& sums, const Channels& projection,
                           int64_t /*row*/, int64_t first) {
    const bool in_place = projection.weight.stride(1) == 1 && depth == x.columns;
    const Row top = row_at(projection.weight);
    const int64_t stride = depth == 0 ? 0 : projection.weight.stride(0) * size_of(top.dtype);
    for (int64_t done = 0; done < sums.rows; done += kDotChannels) {
      DotChannels some;
      for (int j = 0; j < kDotChannels; ++j) {
        const int64_t channel = std::min(first + done + j, last);
        const Row scales = scales_of_channel(projection, args.weight_granularity, channel);
        some.scales[j] = scales.data;
        some.scale_step = scales.step;
        some.weights[j] = top.data + channel * stride;
        some.coming[j] = top.data + std::min(channel + kAhead, last) * stride;
        if (in_place) continue;
        some.weights[j] = some.coming[j] = gather(reinterpret_cast<char*>(gathered[j]),
                                                  row_at(projection.weight, {channel}), depth);
      }
      const Matrix to = sums.some_rows(done, kDotChannels);
      for (int64_t row = 0; row < x.rows; row += kDotRows) {
        functions[std::min<int64_t>(kDotRows, x.rows - row) - 1](to, x, row, some);
      }
    }
  };
  run_jobs(call, args, kDotChannels, depth / 2, product);
}

// `panels` holds x^T as [K, kPanel] matrices, one below another.
void multiply_many_rows(Call& call, const LinearArgs& args, const Matrix& panels) {
  const int64_t depth = args.x.size(-1);
  const auto product = [&](const Matrix& widened, const Matrix& sums, const Channels& projection,
                           int64_t row, int64_t channel) {
    clear(sums);
    for (int64_t k = 0; k < depth; k += kDepth) {
      const Matrix weights = widened.top(sums.rows).left(std::min(kDepth, depth - k));
      for (int64_t j = 0; j < sums.rows; ++j) {
        const Row stored = row_at(projection.weight, {channel + j});
        const Row scales = scales_of_channel(projection, args.weight_granularity, channel + j);
        widen_row(weights[j], stored, scales, k, weights.columns);
        const int64_t next = k + weights.columns;
        stored.slice(next, std::min(kDepth, depth - next)).prefetch();
      }
      for (int64_t i = 0; i < sums.columns; i += kPanel) {
        const int64_t width = std::min<int64_t>(kPanel, sums.columns - i);
        const Matrix panel = panels.some_rows((row + i) / kPanel * depth + k, weights.columns);
        multiply(sums.some_columns(i, width), weights, panel.left(width), kAdd);
      }
    }
  };
  run_jobs(call, args, kJobChannels, kDepth, product);
}

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const LinearArgs& args) {
  Call call(context);
  const Input input = prepare_input(call, args);
  if (args.out.numel() == 0) return;
  const int64_t rows = count_rows(args.x);
  const int64_t depth = args.x.size(-1);
  // Fills `to` with x from that row and column on. All of x is read before `out` is written.
  const auto widen_input = [&](const Matrix& to, int64_t row, int64_t column) {
    for (int64_t i = 0; i < to.rows; ++i) {
      widen_row(to[i], nth_row(input.values, row + i), input.scales(row + i), column, to.columns);
    }
    return to;
  };
  if (rows <= kMostDotRows && !is_batch_invariant()) {
    return multiply_few_rows(call, args, widen_input(new_matrix(call, rows, depth), 0, 0));
  }

  const Matrix panels = new_matrix(call, ceil_div(rows, kPanel) * depth, kPanel);
  const int64_t steps = ceil_div(depth, kDepth);
  const auto new_staging = [&] { return new_matrix(call, kPanel, kDepth); };
  call.for_each(ceil_div(rows, kPanel) * steps, new_staging, [&](Matrix staging, int64_t job) {
    const int64_t row = job / steps * kPanel;
    const int64_t k = job % steps * kDepth;
    staging = staging.top(std::min<int64_t>(kPanel, rows - row)).left(std::min(kDepth, depth - k));
    transpose(panels.some_rows(job / steps * depth + k, kDepth), widen_input(staging, row, k));
  });
  multiply_many_rows(call, args, panels);
}

}  // namespace hopkern::gemm
