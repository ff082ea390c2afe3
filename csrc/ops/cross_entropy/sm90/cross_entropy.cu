// A cluster takes a row, and keeps it in shared memory between its log-sum-exp and its gradient.
// What does not fit there is read twice.
#include "arch/sm90/instructions.cuh"
#include "core/indices.h"
#include "gpu/channels.cuh"
#include "gpu/warp.cuh"
#include "ops/cross_entropy/entries.h"

namespace hopkern {
namespace {

using namespace sm90;

constexpr int kThreads = 256;
constexpr int kKept = 16;       // runs of eight logits in a thread. Three blocks then fit in an SM
constexpr int kMostBlocks = 8;  // in a portable cluster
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
  Divisor blocks;  // in a cluster
  float gradient_scale;
};

// The sum of exp(x - most).
struct Exponentials {
  float most, sum;
};

struct Shared {
  uint4 kept[kKept][kThreads];
  Exponentials warps[kWarps];
  Exponentials blocks[kMostBlocks];
  Barrier landed;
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

// A thread's runs of a row.
template <class T>
struct Share {
  T* row;
  int first, step, classes;

  // A last run that is not whole is never kept.
  HOPKERN_DEVICE void start_loads(Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const int at = first + i * step;
      if (at + kChannels <= classes) copy_async(&shared.kept[i][threadIdx.x], row + at);
    }
    commit_copies();
  }

  // Calls visit(the first class, the logits).
  template <class Visit>
  HOPKERN_DEVICE void for_runs(const Shared& shared, Visit visit) const {
    int at = first;
#pragma unroll 4
    for (int i = 0; i < kKept && at + kChannels <= classes; ++i, at += step) {
      visit(at, widen<T>(shared.kept[i][threadIdx.x]));
    }
    for (; at < classes; at += step) visit(at, read(row, at, classes));
  }
};

template <class T>
HOPKERN_DEVICE Exponentials sum_row(const Share<T>& share, Shared& shared, int blocks) {
  share.start_loads(shared);
  wait_copies();
  Exponentials own{kLowest, 0};
  share.for_runs(shared, [&](int, const Channels& x) {
    float most = own.most;
#pragma unroll
    for (const float value : x.at) most = fmaxf(most, value);
    own = {most, own.sum * exponential(own.most - most)};
#pragma unroll
    for (const float value : x.at) own.sum += exponential(value - most);
  });
  own = across_warp(own);
  if (lane_index() == 0) shared.warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  own = across_warp(lane_index() < kWarps ? shared.warps[lane_index()] : Exponentials{kLowest, 0});
  if (blocks == 1) return own;

  cluster_wait();  // Every block's barrier is set up.
  if (threadIdx.x == 0) shared.landed.arrive_expecting(blocks * int{sizeof(Exponentials)});
  if (const int to = static_cast<int>(threadIdx.x); to < blocks) {
    Exponentials& place = shared.blocks[cluster_rank()];
    store_to_block(to, &place.most, shared.landed, bits_as<uint32_t>(own.most));
    store_to_block(to, &place.sum, shared.landed, bits_as<uint32_t>(own.sum));
  }
  shared.landed.wait(0);
  return across_warp(lane_index() < blocks ? shared.blocks[lane_index()]
                                           : Exponentials{kLowest, 0});
}

template <class T>
__global__ void __launch_bounds__(kThreads) cross_entropy_kernel(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  const int block = static_cast<int>(blockIdx.x), blocks = p.blocks.value;
  const int row = p.blocks.quotient(block);
  const int thread = p.blocks.remainder(block) * kThreads + static_cast<int>(threadIdx.x);
  const Share<T> share{p.logits.at<T>(row, 0, 0), thread * kChannels, blocks * kThreads * kChannels,
                       p.classes};
  wait_for_previous_grid();
  release_next_grid();

  const int64_t label = p.labels[row];
  if (label == p.ignored || label < 0 || label >= p.classes) {
    const float x = label == p.ignored ? 0 : kNaN;
    if (thread == 0) p.losses[row] = x;
    for (int at = share.first; at < p.classes; at += share.step) {
      write(share.row, at, p.classes, {x, x, x, x, x, x, x, x});
    }
    return;
  }
  if (blocks > 1) {
    if (threadIdx.x == 0) {
      shared.landed.init(1);
      fence_barrier_init();
    }
    __syncwarp();
    cluster_arrive_relaxed();
  }
  const Exponentials all = sum_row(share, shared, blocks);
  // Kept apart from the largest logit, whose rounding would swamp a small loss.
  const float log_sum = logf(all.sum), factor = p.gradient_scale / all.sum;
  share.for_runs(shared, [&](int at, const Channels& x) {
    Channels gradient;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) gradient.at[i] = exponential(x.at[i] - all.most) * factor;
    if (at == (static_cast<int>(label) & -kChannels)) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        if (at + i != static_cast<int>(label)) continue;
        gradient.at[i] -= p.gradient_scale;
        p.losses[row] = log_sum + (all.most - x.at[i]);
      }
    }
    write(share.row, at, p.classes, gradient);
  });
}

}  // namespace

std::string obstacle(sm90::Target /*target*/, const CrossEntropyArgs& args) {
  if (args.logits.size(0) >= 1 << 28 || args.logits.size(1) >= 1 << 30) {
    return "the kernel takes fewer than 2^28 rows and 2^30 classes";
  }
  return dtype_obstacle(args.logits);
}

void run(sm90::Target /*target*/, const Context& context, const CrossEntropyArgs& args) {
  const Tensor& logits = args.logits;
  if (logits.numel() == 0) return;
  Call call(context, logits.device);
  const int64_t needed = ceil_div(logits.size(1), kThreads * kKept * kChannels);
  LaunchShape shape{.threads = kThreads,
                    .cluster = static_cast<int>(lesser<int64_t>(needed, kMostBlocks)),
                    .dependent_launch = true,
                    .balances_clusters = true};
  Params p{.logits = rows_of(call.aligned_output(logits, true)),
           .labels = Indices(args.labels),
           .ignored = args.ignored,
           .losses = static_cast<float*>(call.contiguous_output(args.losses).data),
           .classes = static_cast<int>(logits.size(1)),
           .gradient_scale = static_cast<float>(args.gradient_scale)};
  with_half(logits.dtype, [&]<class T>(T) {
    // A part of a GPU may hold no large cluster.
    while (shape.cluster > 1 &&
           max_active_clusters<cross_entropy_kernel<T>, sizeof(Shared)>(call, shape) == 0) {
      shape.cluster /= 2;
    }
    p.blocks = Divisor(shape.cluster);
    shape.grid = {logits.size(0) * shape.cluster};
    launch<cross_entropy_kernel<T>, sizeof(Shared)>(call, shape, p);
  });
  call.finish();
}

}  // namespace hopkern
