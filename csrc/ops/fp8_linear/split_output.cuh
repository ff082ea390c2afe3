// The end of the split kernel: partial sums meet across the cluster and go straight from registers
// to memory. One warp runs on each scheduler here, so every dependent instruction is latency.
#pragma once

#include "sm90/tile.cuh"

namespace hopkern::fp8::split {

// Block r of kSplit gets the whole sums of the r-th part of the columns, in the same threads. Each
// thread has a float4 at `inbox`, and more every kThreads.
template <int kSplit, int kThreads, int kColumns>
HOPKERN_DEVICE auto reduce_scatter(const sm90::Accumulator<kColumns>& partial, int rank,
                                   float4* inbox, sm90::Barrier& gathered) {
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
      sm90::store_to_block(owner, first + i / 4 * kThreads, gathered, sm90::bits_as<uint4>(four));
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

// Where a thread's two rows of 16-bit results go. Whole groups of 8 channels are written.
class Destination {
 public:
  // `rows` and `channels` count those of the output from `offset` on, and may be negative.
  HOPKERN_DEVICE Destination(int64_t offset, int rows, int channels)
      : offset_(sm90::bits_as<uint2>(offset)),
        room_(clamp(rows, 0, 16) << 16 | greater(channels, 0)) {
    // Or the compiler moves this arithmetic from the idle start of the kernel to its end.
    sm90::pin(offset_.x);
    sm90::pin(offset_.y);
    sm90::pin(room_);
  }

  HOPKERN_DEVICE bool has_rows() const { return rows() > 0; }

  template <class T, int kColumns>
  HOPKERN_DEVICE void store(const sm90::Fragment<T, kColumns>& pairs, uint16_t* out,
                            int64_t stride) const {
    const int quarter = static_cast<int>(threadIdx.x % 4);
    const bool odd = quarter % 2 == 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint16_t* row = out + sm90::bits_as<int64_t>(offset_) + half * 8 * stride;
      const int channels = rows() > half * 8 ? static_cast<int>(room_ & 0xffff) : 0;
      // Neighbouring lanes trade pairs, so that four lanes fill a sector of 32 bytes.
#pragma unroll
      for (int column = 0; column + 16 <= kColumns; column += 16) {
        const uint32_t left = pairs.values[column / 4 + half];
        const uint32_t right = pairs.values[column / 4 + 2 + half];
        const uint32_t other = __shfl_xor_sync(sm90::kAllLanes, odd ? left : right, 1);
        const int group = odd ? 8 : 0;
        if (column + group < channels) {
          *reinterpret_cast<uint2*>(row + (group + quarter / 2 * 4) + column) =
              odd ? uint2{other, right} : uint2{left, other};
        }
      }
      if constexpr (kColumns % 16 != 0) {
        constexpr int kLast = kColumns - 8;
        if (kLast < channels) {
          *reinterpret_cast<uint32_t*>(row + quarter * 2 + kLast) = pairs.values[kLast / 4 + half];
        }
      }
    }
  }

 private:
  HOPKERN_DEVICE int rows() const { return static_cast<int>(room_ >> 16); }

  uint2 offset_;
  uint32_t room_;  // rows and channels, in one register since it lives through the main loop
};

}  // namespace hopkern::fp8::split
