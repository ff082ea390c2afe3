// All that comes before a block's linear layers, in one launch: the norm, the rounding or
// quantizing of its result, the packing and rounding of weights, and a scale for the layers' FP8
// result. Only blocks call it, so it is not among the installed headers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/tensor.h"

namespace hopkern {

// weight * f(x) + bias over each row. The parameters are bf16, fp16 or fp32.
struct RowNorm {
  enum Kind : uint8_t {
    kLayer,  // f = (x - mean) / sqrt(variance + epsilon)
    kRms,    // f = x / sqrt(mean(x^2) + epsilon)
    kDyt,    // f = tanh(alpha * x), or with a shift, erf(alpha * x + shift)
  };

  Kind kind = kLayer;
  float epsilon = 0;
  std::optional<Tensor> weight;  // [K]
  std::optional<Tensor> bias;    // [K]
  std::optional<Tensor> alpha;   // one element
  std::optional<Tensor> shift;   // one element
};

// to = from * factor, for vectors or matrices. FP8 is copied as it is.
struct Conversion {
  std::optional<Tensor> from;  // ones if absent
  Tensor to;                   // contiguous
  float factor = 1;
};

// Some channels y = weight * norm(x) + bias of an FP8 layer.
struct Fp8Channels {
  Tensor weight;  // [N, K]
  // An fp32 matrix. That of weight[n, k] is at [(first + n) / rows_per_scale, k / 128].
  Tensor scales;
  int64_t first = 0;
  int rows_per_scale = 1;      // or 128
  std::optional<Tensor> bias;  // [N]
};

// An FP8 scale that no x can overflow, since a layer or RMS norm's rows are no longer than sqrt(K).
// bound.h has the formulas.
struct ResultBound {
  enum Kind : uint8_t {
    kTight,  // reads the weights, and raises `scale`, which an earlier launch must have set to 0
    kLoose,  // reads only their scales, and is about six times as high
    // On a GPU, for DyT, whose rows can be any number of times shorter. It leaves the loose bound's
    // terms, and the launch that norms the layer's input then raises the scale for each row.
    kByRows,
  };

  static constexpr int kTerms = 3;  // the scale, then its slope and offset in a row's size

  Fp8Channels channels;
  Kind kind = kLoose;
  Tensor scale;  // fp32: the bound on |y| over 448, or for kByRows, [kTerms]
};

struct LinearInputArgs {
  static constexpr int kMaxConversions = 24;
  static constexpr int kMaxStaticScales = 3;
  static constexpr int kMaxGpuDepth = 4096;  // There K is a multiple of 8, too.

  Tensor x;  // [..., K], bf16, fp16 or fp32
  const RowNorm& norm;
  Tensor h;  // norm(x) * gain, in bf16, fp16 or FP8
  float gain = 1;

  // For an FP8 h: [..., 1] fp32, contiguous. It receives each row's scale, which is amax / 448, or
  // the largest of the static ones. Those have one fp32 element each, and exclude the gain.
  std::optional<Tensor> scales;
  std::span<const Tensor> static_scales;

  std::span<const Conversion> conversions;
  const ResultBound* bound = nullptr;  // of this launch's h, or for kByRows, of a later one's
  std::optional<Tensor> raised;        // the `scale` of an earlier launch's kByRows

  // Whether no launch that may still be running writes a parameter, or uses what the conversions
  // and the bound write. All but x's rows are then done beside it, on the SMs that it leaves idle.
  bool is_settled = false;
};

void linear_input(const Context& context, const LinearInputArgs& args);
template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const LinearInputArgs& args);
void run(gpu::Target target, const Context& context, const LinearInputArgs& args);
std::string obstacle(gpu::Target target, const LinearInputArgs& args);

}  // namespace hopkern
