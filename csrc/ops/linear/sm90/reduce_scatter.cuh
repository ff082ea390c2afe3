// The partial sums of a split meet through the cluster's shared memory.
#pragma once

#include "arch/sm90/tile.cuh"

namespace hopkern::gemm::split {

// Block r of kSplit gets the whole sums of the r-th part of the columns, in the same threads. Each
// thread has a float4 at `inbox`, and more every kThreads. `first_rank` is block 0's rank in the
// cluster.
template <int kSplit, int kThreads, int kColumns>
HOPKERN_DEVICE auto reduce_scatter(const sm90::Accumulator<kColumns>& partial, int rank,
                                   int first_rank, float4* inbox, sm90::Barrier& gathered) {
  sm90::Accumulator<kColumns / kSplit> sum;
  constexpr int kSize = kColumns / kSplit / 2;
  // `peer` is the XOR of the sender's and the receiver's ranks.
  const auto slot = [&](int peer, int i) {
    return inbox + ((peer - 1) * kSize + i) / 4 * kThreads;
  };
  sum.fill(0.0F);
#pragma unroll
  for (int owner = 0; owner < kSplit; ++owner) {
    const float* part = &partial.values[owner * kSize];
    if (kSplit == 1 || owner == rank) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) sum[i] = part[i];
      continue;
    }
    float4* first = slot(1, 0) + ((owner ^ rank) - 1) * (kSize / 4 * kThreads);
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const float4 four{part[i], part[i + 1], part[i + 2], part[i + 3]};
      sm90::store_to_block(first_rank + owner, first + i / 4 * kThreads, gathered,
                           gpu::bits_as<uint4>(four));
    }
  }
  if constexpr (kSplit > 1) {
    gathered.wait(0);
    // As (0 + 1) + (2 + 3), whose bits are the same whichever block adds them.
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const auto add = [&](float4 four) {
        sum[i] += four.x;
        sum[i + 1] += four.y;
        sum[i + 2] += four.z;
        sum[i + 3] += four.w;
      };
      add(*slot(1, i));
      if constexpr (kSplit == 4) {
        const float4 a = *slot(2, i);
        const float4 b = *slot(3, i);
        add({a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
      }
    }
  }
  return sum;
}

}  // namespace hopkern::gemm::split
