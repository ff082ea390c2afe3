// The epilogue when x is wgmma's first operand. A thread then holds two rows, and of each a pair of
// channels in every 8. It reads the residual and writes the output straight from its registers.
#pragma once

#include "ops/linear/sm90/epilogue.cuh"

namespace hopkern::gemm {

// `row` is the thread's upper one in the tile, and the sums begin at the tile's `channel`.
template <int kColumns, class Tables>
HOPKERN_DEVICE void scale_and_add_bias(sm90::Accumulator<kColumns>& sum, const Tables& tables,
                                       int row, int channel) {
#pragma unroll
  for (int i = 0; i < sum.kSize; i += 2) {
    const int column = channel + sum.column(i);
    const float2 bias = two_at(&tables.biases[column]);
    if constexpr (Tables::kHasScales) {
      const float row_scale = tables.row_scales[row + 8 * sum.half(i)];
      const float2 scale = two_at(&tables.weight_scales[column]);
      sum[i] = fmaf(sum[i] * row_scale, scale.x, bias.x);
      sum[i + 1] = fmaf(sum[i + 1] * row_scale, scale.y, bias.y);
    } else {
      sum[i] += bias.x;
      sum[i + 1] += bias.y;
    }
  }
}

// Where a thread's results go. Whole groups of 8 channels of 16 bits are written, or whole pairs.
class Destination {
 public:
  // The sums begin at (row, channel). `rows` and `channels` count those that are to be written, and
  // may be negative.
  HOPKERN_DEVICE Destination(const Output& output, int row, int channel, int rows, int channels)
      : offset_(row * output.stride + (channel >> output.gated())),
        room_(output.is_plain() << 24 | clamp(rows, 0, 16) << 16 |
              greater(channels, 0) >> output.gated()) {
    // Or the compiler moves this arithmetic from the idle start of the kernel to its end.
    sm90::pin_wide(offset_);
    sm90::pin(room_);
  }

  HOPKERN_DEVICE bool has_rows() const { return rows() > 0; }
  HOPKERN_DEVICE bool is_plain() const { return room_ >> 24 != 0; }

  // All between the bias and the rounding, on the first `count` sums. SwiGLU leaves half as many.
  // `row` and `channel` are the constructor's, and `output_scales` begins at that channel.
  template <int kColumns>
  HOPKERN_DEVICE void finish(sm90::Accumulator<kColumns>& sum, int count, const Output& output,
                             const float* output_scales, int row, int channel) const {
    constexpr int kSize = kColumns / 2;
    if (output.activation == Activation::kNone && !output.scaled && output.residual == nullptr)
        [[likely]] {
      return;
    }
    activate<4>(sum, count, output);
    if (output.scaled) {
      for_each_register<kSize, 2, 4>(count, [&](int i) {
        const float2 scale = two_at(&output_scales[sum.column(i)]);
        sum[i] *= scale.x;
        sum[i + 1] *= scale.y;
      });
    }
    if (output.gated()) {
#pragma unroll
      for (int i = 4; i < kSize / 2; ++i) sum[i] = sum[i / 4 * 8 + i % 4];
    }
    if (output.residual == nullptr) return;
    const int64_t first = row * output.residual_stride + (channel >> output.gated());
    const auto add = [&](auto pair, auto unpack) {
      const auto* residual = static_cast<const decltype(pair)*>(output.residual) + first / 2;
      for_each_pair(sum, count, residual, output.residual_stride,
                    [&](int i, auto* place, bool exists) {
                      const float2 two = unpack(exists ? *place : pair);
                      sum[i] += two.x;
                      sum[i + 1] += two.y;
                    });
    };
    if (output.dtype == DType::kFloat32) return add(float2{}, [](float2 two) { return two; });
    const bool half = output.dtype == DType::kFloat16;
    add(uint32_t{}, [&](uint32_t two) {
      return half ? gpu::unpack<gpu::Half>(two) : gpu::unpack<gpu::BFloat16>(two);
    });
  }

  template <int kColumns>
  HOPKERN_DEVICE void store(const sm90::Accumulator<kColumns>& sum, int count,
                            const Output& output) const {
    if (output.is_16_bit()) [[likely]] {
      with_16_bit_type(output.dtype, [&]<class T>(T) { store_16_bit<T>(sum, count, output); });
    } else if (output.dtype == DType::kFloat32) {
      auto* out = static_cast<float2*>(output.data) + offset_ / 2;
      for_each_pair(sum, count, out, output.stride, [&](int i, float2* place, bool exists) {
        if (exists) *place = {sum[i], sum[i + 1]};
      });
    } else {
      auto* out = static_cast<uint16_t*>(output.data) + offset_ / 2;
      for_each_pair(sum, count, out, output.stride, [&](int i, uint16_t* place, bool exists) {
        if (exists) *place = to_fp8(sum[i], sum[i + 1]);
      });
    }
  }

  template <class T, int kColumns>
  HOPKERN_DEVICE void store_16_bit(const sm90::Accumulator<kColumns>& sum, int count,
                                   const Output& output) const {
    const int quarter = static_cast<int>(threadIdx.x % 4);
    const bool odd = quarter % 2 == 1;
    const int group = odd ? 8 : 0;
    auto* upper = static_cast<uint16_t*>(output.data) + offset_ + (group + quarter / 2 * 4);
    uint16_t* lower = upper + 8 * output.stride;
    // Neighbouring lanes trade pairs, so that four lanes fill a sector of 32 bytes.
    for_each_register<kColumns / 2, 8, 16>(count, [&](int i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t left = gpu::pack<T>(sum[i + 2 * half], sum[i + 2 * half + 1]);
        const uint32_t right = gpu::pack<T>(sum[i + 2 * half + 4], sum[i + 2 * half + 5]);
        const uint32_t other = __shfl_xor_sync(gpu::kAllLanes, odd ? left : right, 1);
        if (2 * i + group < channels(half)) {
          *reinterpret_cast<uint2*>((half == 0 ? upper : lower) + 2 * i) =
              odd ? uint2{other, right} : uint2{left, other};
        }
      }
    });
  }

 private:
  // Calls visit(i, the place of sums i and i + 1, whether they are part of the output).
  template <int kColumns, class Pair, class Visit>
  HOPKERN_DEVICE void for_each_pair(const sm90::Accumulator<kColumns>& sum, int count, Pair* first,
                                    int64_t stride, Visit visit) const {
    Pair* upper = first + sum.column(0) / 2;
    Pair* lower = upper + 4 * stride;
    const int room[2]{channels(0) - sum.column(0), channels(1) - sum.column(0)};
    for_each_register<kColumns / 2, 2, 32>(count, [&](int i) {
      visit(i, (sum.half(i) == 0 ? upper : lower) + sum.column_step(i) / 2,
            sum.column_step(i) < room[sum.half(i)]);
    });
  }

  HOPKERN_DEVICE int rows() const { return static_cast<int>(room_ >> 16 & 0xff); }
  HOPKERN_DEVICE int channels(int half) const {
    return rows() > half * 8 ? static_cast<int>(room_ & 0xffff) : 0;
  }

  int64_t offset_;
  uint32_t
      room_;  // plainness, rows and channels, in one register since it lives through the main loop
};

}  // namespace hopkern::gemm
