// All that follows the product, for one job's sums.
#pragma once

#include "arch/cpu/simd/functions.h"
#include "arch/cpu/simd/matrix.h"
#include "ops/linear/cpu/quantize.h"
#include "ops/linear/entries.h"

namespace hopkern::gemm {
inline namespace HOPKERN_ISA {

inline constexpr int64_t kJobChannels = 48;

inline cpu::Floats activate(cpu::Floats y, Activation activation) {
  using namespace cpu;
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
    case Activation::kSwiglu:
      return y * sigmoid(y);
    default:
      return y;
  }
}

// `sums`, and SwiGLU's `values`, are [rows, channels] from that row and channel on.
inline void finish(const LinearArgs& args, const cpu::Matrix& sums, const cpu::Matrix& values,
                   int64_t row, int64_t channel) {
  using namespace cpu;
  const LinearOptions& options = args.options;
  const auto part = [&](const Tensor& tensor, int64_t index = 0) {
    return nth_row(tensor, index).slice(channel, sums.columns);
  };
  float bias[kJobChannels]{}, value_bias[kJobChannels]{}, gain[kJobChannels], rest[kJobChannels];
  if (args.main.bias) read(bias, part(*args.main.bias));
  if (args.value != nullptr && args.value->bias) read(value_bias, part(*args.value->bias));
  if (options.channel_scale) read(gain, part(*options.channel_scale));
  const float factor =
      options.output_scale ? reciprocal(*static_cast<float*>(options.output_scale->data)) : 1;
  for (int64_t i = 0; i < sums.rows; ++i) {
    if (options.residual) read(rest, part(*options.residual, row + i));
    for (int64_t j = 0; j < sums.columns; j += kLanes) {
      Floats y = activate(load(sums[i] + j) + load(bias + j), options.activation);
      if (args.value != nullptr) y *= load(values[i] + j) + load(value_bias + j);
      if (options.channel_scale) y *= load(gain + j);
      if (options.residual) y += load(rest + j);
      store(sums[i] + j, y);
    }
    write(part(args.out, row + i), sums[i], factor);
  }
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::gemm
