// A block takes a row. It reads it once for the log-sum-exp, and again as it writes the gradient.
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "gpu/warp.cuh"
#include "ops/cross_entropy/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
// Finite, so that the difference of two of them is not NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct Params {
  Rows logits;
  Indices labels;
  int64_t ignored;
  float* losses;
  int classes;
  float gradient_scale;
};

// The sum of exp(x - most).
struct Exponentials {
  float most, sum;
};

struct Shared {
  Exponentials warps[kWarps];
};

HOPKERN_DEVICE Exponentials across_warp(const Exponentials& own) {
  const float most = lane_max(own.most);
  return {most, lane_sum(own.sum * exponential(own.most - most))};
}

template <class T>
HOPKERN_DEVICE Channels read(const T* row, int first, int classes) {
  if (first + kChannels <= classes) return load(row + first);
  Channels x;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    x.at[i] = first + i < classes ? static_cast<float>(row[first + i]) : kLowest;
  }
  return x;
}

template <class T>
HOPKERN_DEVICE void write(T* row, int first, int classes, const Channels& x) {
  if (first + kChannels <= classes) return store(row + first, x);
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    if (first + i < classes) row[first + i] = static_cast<T>(x.at[i]);
  }
}

template <class T>
HOPKERN_DEVICE Exponentials sum_row(const T* row, int classes) {
  Exponentials own{kLowest, 0};
  for (int first = threadIdx.x * kChannels; first < classes; first += kThreads * kChannels) {
    const Channels x = read(row, first, classes);
    float most = own.most;
#pragma unroll
    for (const float value : x.at) most = fmaxf(most, value);
    own = {most, own.sum * exponential(own.most - most)};
#pragma unroll
    for (const float value : x.at) own.sum += exponential(value - most);
  }
  Shared& shared = dynamic_shared<Shared>();
  own = across_warp(own);
  if (lane_index() == 0) shared.warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  return across_warp(lane_index() < kWarps ? shared.warps[lane_index()] : Exponentials{kLowest, 0});
}

template <class T>
__global__ void __launch_bounds__(kThreads) cross_entropy_kernel(const __grid_constant__ Params p) {
  T* row = p.logits.at<T>(blockIdx.x, 0, 0);
  const int64_t label = p.labels[blockIdx.x];
  const bool is_ignored = label == p.ignored, is_class = label >= 0 && label < p.classes;
  const Exponentials all = is_class && !is_ignored ? sum_row(row, p.classes) : Exponentials{0, 1};
  // Kept apart from the largest logit, whose rounding would swamp a small loss.
  const float log_sum = is_ignored || is_class ? logf(all.sum) : kNaN;
  if (threadIdx.x == 0 && (is_ignored || !is_class)) p.losses[blockIdx.x] = log_sum;

  for (int first = threadIdx.x * kChannels; first < p.classes; first += kThreads * kChannels) {
    Channels gradient{};
    if (!is_ignored) {
      const Channels x = read(row, first, p.classes);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const bool is_label = is_class && first + i == static_cast<int>(label);
        const float loss = log_sum + (all.most - x.at[i]);
        gradient.at[i] = (exponential(-loss) - (is_label ? 1 : 0)) * p.gradient_scale;
        if (is_label) p.losses[blockIdx.x] = loss;
      }
    }
    write(row, first, p.classes, gradient);
  }
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const CrossEntropyArgs& args) {
  if (greater(args.logits.size(0), args.logits.size(1)) >= 1 << 30) {
    return "the kernel takes fewer than 2^30 rows and classes";
  }
  return dtype_obstacle(args.logits);
}

void run(gpu::Target /*target*/, const Context& context, const CrossEntropyArgs& args) {
  const Tensor& logits = args.logits;
  if (logits.numel() == 0) return;
  Call call(context, logits.device);
  const Params p{.logits = rows_of(call.aligned_output(logits, true)),
                 .labels = Indices(args.labels),
                 .ignored = args.ignored,
                 .losses = static_cast<float*>(call.contiguous_output(args.losses).data),
                 .classes = static_cast<int>(logits.size(1)),
                 .gradient_scale = static_cast<float>(args.gradient_scale)};
  launch_last<cross_entropy_kernel<Half>, cross_entropy_kernel<BFloat16>, sizeof(Shared)>(
      call, logits.dtype, logits.size(0), kThreads, p);
}

}  // namespace hopkern
