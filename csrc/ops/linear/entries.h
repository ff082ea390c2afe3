// The calls, checked, and the machines that serve them (core/dispatch.h).
#pragma once

#include <optional>
#include <string>

#include "core/machines.h"
#include "hopkern/fp8_linear.h"
#include "hopkern/linear.h"

namespace hopkern::gemm {

// A projection with one row, bias and per-channel scale for each of out's channels.
struct Channels {
  const Tensor& weight;
  const std::optional<Tensor>& scale;
  const std::optional<Tensor>& bias;
  // Channel c's block scales are in row (c + block_offset) / 128. It is 0 but for a value that
  // begins inside a block of the gate's weight.
  int block_offset = 0;
};

// Where a product stands among the launches of a block, which the GPU runs back to back.
enum class Chain : uint8_t {
  kNone,
  kChained,  // The launches beside it are of other kernels.
  kSettled,  // Also, none that may still be running writes its weight.
};

struct LinearArgs {
  const Tensor& x;
  const Tensor& out;
  Channels main;          // SwiGLU's gate
  const Channels* value;  // SwiGLU's value, whether it came as a half or apart. Else null
  const LinearOptions& options;
  Granularity input_granularity;  // these two only for FP8 weights
  Granularity weight_granularity;
  Chain chain;

  [[nodiscard]] bool is_fp8() const { return main.weight.dtype == DType::kFloat8E4M3; }
};

// For blocks: as linear().
void linear_in_chain(const Context& context, const Tensor& x, const Projection& projection,
                     const Tensor& out, const LinearOptions& options, Chain chain);

// For blocks: SwiGLU on FP8 operands, which quantizes its result with a scale for each row and
// 128 channels. `out` is FP8 with aligned rows. Each row has room for its scales in fp32, which
// follow it at the next multiple of 16 bytes.
struct SwigluToFp8 {
  const LinearArgs& args;
};

void swiglu_to_fp8(const Context& context, const Tensor& x, const Projection& projection,
                   const Tensor& out, const LinearOptions& options);
void run(sm90::Target target, const Context& context, const SwigluToFp8& call);

struct QuantizeArgs {
  const Tensor& x;
  const Tensor& values;
  const Tensor& scale;
  const QuantizeFp8Options& options;
};

template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const LinearArgs& args);
void run(sm80::Target target, const Context& context, const LinearArgs& args);
void run(sm90::Target target, const Context& context, const LinearArgs& args);
std::string obstacle(sm90::Target target, const LinearArgs& args);

template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const QuantizeArgs& args);
void run(gpu::Target target, const Context& context, const QuantizeArgs& args);

}  // namespace hopkern::gemm
