// Both operands are widened to fp32, and take their scales on the way. The weights are widened as
// they are used, and never as a whole.
#include "ops/linear/entries.h"

#include <algorithm>
#include <array>

#include "arch/cpu/simd/elements.h"
#include "arch/cpu/simd/functions.h"
#include "arch/cpu/simd/matrix.h"
#include "core/dispatch.h"
#include "ops/linear/cpu/quantize.h"
#include "ops/linear/scales.h"

namespace hopkern::gemm {
namespace {

using namespace cpu;

constexpr int64_t kJobChannels = 48;
constexpr int64_t kJobRows = 256;

// Few rows: dot products, with the weights widened in registers.
constexpr int kDotRows = std::min(kRegisters / 4, kLanes);
constexpr int kDotChannels = 3;
constexpr int kAhead = 2 * kDotChannels;
constexpr int kMostDotRows = std::max(8, kLanes - 4);

// Many rows: a matrix product, this deep at a time.
constexpr int64_t kDepth = 2 * kBlock;

// to = columns [first, first + count) of an FP8 row, times their scales.
void dequantize(float* to, const Row& row, const Row& scales, int64_t first, int64_t count) {
  const int64_t step = scales.step == 0 ? count : kBlock;
  for (int64_t done = 0; done < count; done += step) {
    read(to + done, row.slice(first + done, std::min(step, count - done)),
         scales.at<float>((first + done) / kBlock));
  }
}

HOPKERN_INLINE Row scales_of_channel(const LinearArgs& args, int64_t channel) {
  switch (args.weight_granularity) {
    case Granularity::kBlock:
      return row_at(*args.main.scale, {channel / kBlock});
    case Granularity::kToken:
      return {row_at(*args.main.scale, {channel}).data, 1, 0};
    default:
      return scales_of_row(*args.main.scale, Granularity::kTensor, 0);
  }
}

// x in FP8, with its scales.
struct Quantized {
  Tensor values;
  Tensor scale;
};

Quantized quantize_input(Call& call, const LinearArgs& args) {
  const Tensor& x = args.x;
  const auto& input_scale = args.options.input_scale;
  const auto& input_fp8 = args.options.input_fp8;
  if (x.dtype == DType::kFloat8E4M3 && input_scale) return {x, *input_scale};
  const int64_t rows = count_rows(x);
  const int64_t depth = x.size(-1);
  const int64_t blocks = std::max<int64_t>(1, ceil_div(depth, kBlock));
  const Quantized result{
      input_fp8 ? *input_fp8
                : Tensor::contiguous(call.scratch<char>(rows * depth), DType::kFloat8E4M3, x.device,
                                     {rows, depth}),
      input_scale ? *input_scale
                  : Tensor::contiguous(call.scratch<float>(rows * blocks + 1), DType::kFloat32,
                                       x.device, {rows, blocks})};
  quantize_rows(call, x, result.values, result.scale, {args.input_granularity, !input_scale});
  for (int64_t row = rows; row < result.values.size(0); ++row) {
    write_zeros(nth_row(result.values, row));
  }
  return result;
}

Floats activate(Floats y, Activation activation) {
  switch (activation) {
    case Activation::kGelu: {
      const Floats z = y * (1 / std::numbers::sqrt2_v<float>);
      const Floats tail = 0.5F * cpu::exp(-z * z) * scaled_erfc(z);
      return y * (y < 0 ? tail : 1 - tail);
    }
    case Activation::kGeluTanh: {
      constexpr float kGain = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
      return y * sigmoid(kGain * y * (1 + 0.044715F * y * y));
    }
    case Activation::kSilu:
      return y * sigmoid(y);
    default:
      return y;
  }
}

// `sums` is [rows, channels] from that row and channel on.
void finish(const LinearArgs& args, const Matrix& sums, int64_t row, int64_t channel) {
  float bias[kJobChannels]{};
  if (args.main.bias) read(bias, row_at(*args.main.bias).slice(channel, sums.columns));
  for (int64_t i = 0; i < sums.rows; ++i) {
    for (int64_t j = 0; j < sums.columns; j += kLanes) {
      store(sums[i] + j, activate(load(sums[i] + j) + load(bias + j), args.options.activation));
    }
    write(nth_row(args.out, row + i).slice(channel, sums.columns), sums[i]);
  }
}

// Channels whose weights are contiguous, and padded with zeros to whole vectors.
struct DotChannels {
  const char* weights[kDotChannels];
  const char* coming[kDotChannels];  // weights that are needed soon
  const char* scales[kDotChannels];
  int64_t scale_step;  // in bytes

  [[nodiscard]] float scale(int channel, int64_t block) const {
    return *reinterpret_cast<const float*>(scales[channel] + block * scale_step) * kFp8Shortfall;
  }
};

// `to` is [channels, rows]. A scale for the whole channel can wait for the sum.
template <int rows, bool by_block>
void dot_products(const Matrix& to, const Matrix& x, int64_t first_row,
                  const DotChannels& channels) {
  const float* const inputs = x[first_row];
  const int64_t stride = x.stride;
  const int64_t depth = x.columns;
  Floats sums[kDotChannels][rows]{};
  for (int64_t first = 0; first < depth; first += kBlock) {
    float scales[kDotChannels];
#pragma GCC unroll 3
    for (int j = 0; j < kDotChannels; ++j) {
      scales[j] = by_block ? channels.scale(j, first / kBlock) : 1;
      __builtin_prefetch(channels.coming[j] + first);
      __builtin_prefetch(channels.coming[j] + std::min(first + 64, depth));
    }
    for (int64_t k = first, end = std::min(first + kBlock, depth); k < end; k += kLanes) {
      Floats weights[kDotChannels];
#pragma GCC unroll 3
      for (int j = 0; j < kDotChannels; ++j) {
        weights[j] = from_fp8_short(load<Bytes>(channels.weights[j] + k)) * scales[j];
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
    store(to[j] + first_row, sums_of<rows>(sums[j]) * (by_block ? 1 : channels.scale(j, 0)));
  }
}

template <size_t... index>
constexpr auto dot_functions(std::index_sequence<index...> /*indices*/) {
  return std::array{std::array{&dot_products<index + 1, false>...},
                    std::array{&dot_products<index + 1, true>...}};
}

// By [by_block][rows - 1].
constexpr auto kDotProducts = dot_functions(std::make_index_sequence<kDotRows>());

void multiply_few_rows(Call& call, const LinearArgs& args, const Matrix& x) {
  struct Worker {
    Matrix sums;  // [channels, rows]
    Matrix out;
    char* gathered;  // weights that cannot be read in place
  };
  const int64_t channels = args.main.weight.size(0);
  const int64_t depth = padded(x.columns);
  const bool in_place = args.main.weight.stride(1) == 1 && depth == x.columns;
  const auto& functions = kDotProducts[args.weight_granularity == Granularity::kBlock ? 1 : 0];
  const auto new_worker = [&] {
    return Worker{new_matrix(call, kJobChannels, x.rows + kLanes).left(x.rows),
                  new_matrix(call, x.rows, kJobChannels),
                  call.scratch<char>(in_place ? 0 : kDotChannels * depth)};
  };
  call.for_each(ceil_div(channels, kJobChannels), new_worker, [&](Worker& worker, int64_t job) {
    const int64_t first = job * kJobChannels;
    const Matrix sums = worker.sums.top(std::min(kJobChannels, channels - first));
    const Row weights = row_at(args.main.weight);
    const int64_t stride = depth == 0 ? 0 : args.main.weight.stride(0);
    for (int64_t done = 0; done < sums.rows; done += kDotChannels) {
      DotChannels some;
      for (int j = 0; j < kDotChannels; ++j) {
        const int64_t channel = std::min(first + done + j, channels - 1);
        const Row scales = scales_of_channel(args, channel);
        some.scales[j] = scales.data;
        some.scale_step = scales.step;
        some.weights[j] = weights.data + channel * stride;
        some.coming[j] = weights.data + std::min(channel + kAhead, channels - 1) * stride;
        if (in_place) continue;
        char* gathered = worker.gathered + j * depth;
        for (int64_t k = 0; k < depth; ++k) {
          gathered[k] = k < weights.size ? some.weights[j][k * weights.step] : char{0};
        }
        some.weights[j] = some.coming[j] = gathered;
      }
      const Matrix to = sums.some_rows(done, kDotChannels);
      for (int64_t row = 0; row < x.rows; row += kDotRows) {
        functions[std::min<int64_t>(kDotRows, x.rows - row) - 1](to, x, row, some);
      }
    }
    finish(args, transpose(worker.out, sums), 0, first);
  });
}

// It is the transpose, weight x^T, that is computed: then the weights need no transposing.
// `panels` holds x^T as [K, kPanel] matrices, one below another.
void multiply_many_rows(Call& call, const LinearArgs& args, const Matrix& panels, int64_t rows) {
  struct Worker {
    Matrix weights;
    Matrix sums;  // [channels, rows]
    Matrix out;
  };
  const int64_t channels = args.main.weight.size(0);
  const int64_t depth = args.main.weight.size(1);
  const int64_t strips = ceil_div(channels, kJobChannels);
  const auto new_worker = [&] {
    return Worker{new_matrix(call, kJobChannels, kDepth), new_matrix(call, kJobChannels, kJobRows),
                  new_matrix(call, kJobRows, kJobChannels)};
  };
  call.for_each(strips * ceil_div(rows, kJobRows), new_worker, [&](Worker& worker, int64_t job) {
    const int64_t channel = job % strips * kJobChannels;
    const int64_t row = job / strips * kJobRows;
    const Matrix sums = worker.sums.top(std::min(kJobChannels, channels - channel))
                            .left(std::min(kJobRows, rows - row));
    clear(sums);
    for (int64_t k = 0; k < depth; k += kDepth) {
      const Matrix weights = worker.weights.top(sums.rows).left(std::min(kDepth, depth - k));
      for (int64_t j = 0; j < sums.rows; ++j) {
        const Row stored = row_at(args.main.weight, {channel + j});
        dequantize(weights[j], stored, scales_of_channel(args, channel + j), k, weights.columns);
        const int64_t next = k + weights.columns;
        stored.slice(next, std::min(kDepth, depth - next)).prefetch();
      }
      for (int64_t i = 0; i < sums.columns; i += kPanel) {
        const int64_t width = std::min<int64_t>(kPanel, sums.columns - i);
        const Matrix panel = panels.some_rows((row + i) / kPanel * depth + k, weights.columns);
        multiply(sums.some_columns(i, width), weights, panel.left(width), kAdd);
      }
    }
    finish(args, transpose(worker.out, sums), row, channel);
  });
}

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const LinearArgs& args) {
  const LinearOptions& options = args.options;
  if (!args.is_fp8() || args.value != nullptr || options.norm || options.channel_scale ||
      options.residual || options.output_scale) {
    return decline(context, "the kernels serve FP8 weights with a bias and an activation");
  }
  Call call(context);
  const Quantized input = quantize_input(call, args);
  if (args.out.numel() == 0) return;
  const int64_t rows = count_rows(args.x);
  const int64_t depth = args.x.size(-1);
  // Fills `to` with x from that row and column on.
  const auto widen_input = [&](const Matrix& to, int64_t row, int64_t column) {
    for (int64_t i = 0; i < to.rows; ++i) {
      dequantize(to[i], nth_row(input.values, row + i),
                 scales_of_row(input.scale, args.input_granularity, row + i), column, to.columns);
    }
    return to;
  };
  if (rows <= kMostDotRows) {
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
  multiply_many_rows(call, args, panels, rows);
}

}  // namespace hopkern::gemm
