// Stores from an accumulator's registers straight to the output.
#pragma once

#include "arch/sm90/tile.cuh"

namespace hopkern::gemm {

// Where a thread's two rows of 16-bit results go. Whole groups of 8 channels are written.
class Destination {
 public:
  // `rows` and `channels` count those of the output from `offset` on, and may be negative.
  HOPKERN_DEVICE Destination(int64_t offset, int rows, int channels)
      : offset_(offset), room_(clamp(rows, 0, 16) << 16 | greater(channels, 0)) {
    // Or the compiler moves this arithmetic from the idle start of the kernel to its end.
    sm90::pin_wide(offset_);
    sm90::pin(room_);
  }

  HOPKERN_DEVICE bool has_rows() const { return rows() > 0; }

  template <int kColumns>
  HOPKERN_DEVICE void store(const sm90::Accumulator<kColumns>& values, uint16_t* out,
                            int64_t stride, bool half) const {
    if (half) {
      store(sm90::narrow<gpu::Half>(values), out, stride);
    } else {
      store(sm90::narrow<gpu::BFloat16>(values), out, stride);
    }
  }

 private:
  template <class T, int kColumns>
  HOPKERN_DEVICE void store(const sm90::Fragment<T, kColumns>& pairs, uint16_t* out,
                            int64_t stride) const {
    const int quarter = static_cast<int>(threadIdx.x % 4);
    const bool odd = quarter % 2 == 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint16_t* row = out + offset_ + half * 8 * stride;
      const int channels = rows() > half * 8 ? static_cast<int>(room_ & 0xffff) : 0;
      // Neighbouring lanes trade pairs, so that four lanes fill a sector of 32 bytes.
#pragma unroll
      for (int column = 0; column + 16 <= kColumns; column += 16) {
        const uint32_t left = pairs.values[column / 4 + half];
        const uint32_t right = pairs.values[column / 4 + 2 + half];
        const uint32_t other = __shfl_xor_sync(gpu::kAllLanes, odd ? left : right, 1);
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

  HOPKERN_DEVICE int rows() const { return static_cast<int>(room_ >> 16); }

  int64_t offset_;
  uint32_t room_;  // rows and channels, in one register since it lives through the main loop
};

}  // namespace hopkern::gemm
