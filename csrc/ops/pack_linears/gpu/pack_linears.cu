// A block writes one row of the packed matrix.
#include "gpu/channels.cuh"
#include "ops/pack_linears/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

struct Part {
  Parameter weight, a, b;
  float scale;
  int first_row, rows;
  int first_rank, rank;
};

struct Params {
  Part parts[kMostPackedLinears];  // those not in use are empty
  Rows out;
  int rows, width;  // of the stacked weights
  int margin;       // R
};

template <class T>
HOPKERN_DEVICE float element(const Parameter& parameter, int64_t index) {
  if (parameter.is_fp32) return static_cast<const float*>(parameter.data)[index];
  return static_cast<float>(static_cast<const T*>(parameter.data)[index]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_linears_kernel(const __grid_constant__ Params p) {
  const int row = static_cast<int>(blockIdx.x);
  Parameter left{};  // a weight, an a, or zeros
  Part right{};      // whose b goes beside it, if any
  int64_t source_row = 0;
#pragma unroll
  for (const Part& part : p.parts) {
    const int in_weight = row - part.first_row, in_a = row - p.rows - part.first_rank;
    if (in_weight >= 0 && in_weight < part.rows) {
      left = part.weight;
      right = part;
      source_row = in_weight;
    } else if (in_a >= 0 && in_a < part.rank) {
      left = part.a;
      source_row = in_a;
    }
  }
  T* out = p.out.at<T>(row, 0, 0);
  for (int first = threadIdx.x * kChannels; first < p.width; first += kThreads * kChannels) {
    store(out + first, load<T>(left, source_row * p.width + first));
  }
  for (int column = threadIdx.x; column < p.margin; column += kThreads) {
    const int in_b = column - right.first_rank;
    const bool has_value = in_b >= 0 && in_b < right.rank;
    const float value = has_value ? element<T>(right.b, source_row * right.rank + in_b) : 0;
    out[p.width + column] = static_cast<T>(value * right.scale);
  }
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const PackLinearsArgs& args) {
  for (const auto& [weight, a, b, scale] : args.linears) {
    if (std::string reason = channels_obstacle(weight, {a, b}); !reason.empty()) return reason;
  }
  return {};
}

void run(gpu::Target /*target*/, const Context& context, const PackLinearsArgs& args) {
  const Tensor& out = args.out;
  if (out.numel() == 0) return;
  Call call(context, out.device);
  Params p{.out = output_rows(call, out),
           .width = static_cast<int>(args.linears[0].weight.size(1))};
  p.margin = static_cast<int>(out.size(1)) - p.width;
  Part* part = p.parts;
  int ranks = 0;
  for (const auto& [weight, a, b, scale] : args.linears) {
    *part = {.weight = parameter_of(call, weight),
             .a = a ? parameter_of(call, *a) : Parameter{},
             .b = b ? parameter_of(call, *b) : Parameter{},
             .scale = static_cast<float>(scale),
             .first_row = p.rows,
             .rows = static_cast<int>(weight.size(0)),
             .first_rank = ranks,
             .rank = a ? static_cast<int>(a->size(0)) : 0};
    p.rows += part->rows;
    ranks += part++->rank;
  }
  launch_last<pack_linears_kernel<Half>, pack_linears_kernel<BFloat16>>(call, out.dtype,
                                                                        out.size(0), kThreads, p);
}

}  // namespace hopkern
