// The kernels' parameters, and what both do with a pair of channels: two neighbours of one part, or
// for SwiGLU the same channel of both.
#pragma once

#include "gpu/channels.cuh"
#include "ops/project/entries.h"

namespace hopkern::projection {

using namespace gpu;

struct Part {
  const char* weight;
  const float* scale;
  int64_t row_bytes;
  int64_t scale_strides[2];
  Parameter bias, lora_b;
  float lora_scale;
  int channels, rank;
  int first_pair, first_channel, first_rank;  // among those of all parts
  int scale_shift;                            // log2 of the channels that share a scale
  DType dtype;
};

struct Params {
  Part parts[ProjectArgs::kMostParts];
  Rows x, gate, low, residual, out;
  Parameter norm_weight;
  float norm_offset, eps;
  Divisor head_chunks;  // a chunk is eight channels of x
  Divisor blocks;       // for each tile of rows
  int part_count, pairs, rows, chunks, heads;
  int split_log2;  // of the warps that share a pair
  bool is_silu, is_swiglu, is_fp32_out;
  bool has_odd_rank;  // one that is no multiple of 8
};

template <class T>
HOPKERN_DEVICE float element(const Parameter& from, int64_t index) {
  return from.is_fp32 ? static_cast<const float*>(from.data)[index]
                      : static_cast<float>(static_cast<const T*>(from.data)[index]);
}

template <class T>
struct Pair {
  const Params& p;
  int first_part = 0;
  int first_channel;

  HOPKERN_DEVICE Pair(const Params& params, int index) : p(params) {
#pragma unroll
    for (int i = 1; i < ProjectArgs::kMostParts; ++i) {
      if (!p.is_swiglu && i < p.part_count && index >= p.parts[i].first_pair) first_part = i;
    }
    first_channel = p.is_swiglu ? index : 2 * (index - part(0).first_pair);
  }

  HOPKERN_DEVICE const Part& part(int half) const {
    return p.parts[p.is_swiglu ? half : first_part];
  }

  // An odd part's last one comes twice.
  HOPKERN_DEVICE int channel(int half) const {
    return half == 0 || p.is_swiglu ? first_channel
                                    : lesser(first_channel + 1, part(0).channels - 1);
  }

  HOPKERN_DEVICE const char* weights(int half) const {
    return part(half).weight + channel(half) * part(half).row_bytes;
  }

  // Of the adapters' ranks, this thread adds `first`, `first + step` and so on.
  template <int kRows>
  HOPKERN_DEVICE void add_adapters(float (&sums)[kRows][2], int first_row, int first,
                                   int step) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part& own = part(half);
#pragma unroll 2
      for (int i = first; i < own.rank; i += step) {
        const float b =
            own.lora_scale * element<T>(own.lora_b, int64_t{channel(half)} * own.rank + i);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int row = lesser(first_row + r, p.rows - 1);
          sums[r][half] += b * *p.low.template at<float>(row, 0, own.first_rank + i);
        }
      }
    }
  }

  // All ranks, eight at a time. Neighbouring threads read other rows of B, so each load counts.
  template <int kRows>
  HOPKERN_DEVICE void add_whole_adapters(float (&sums)[kRows][2], int first_row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part& own = part(half);
      for (int i = 0; i < own.rank; i += kChannels) {
        const Channels b = load<T>(own.lora_b, int64_t{channel(half)} * own.rank + i);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int row = lesser(first_row + r, p.rows - 1);
          const Channels low = load(p.low.template at<const float>(row, 0, own.first_rank + i));
          float sum = 0;
#pragma unroll
          for (int c = 0; c < kChannels; ++c) sum += b.at[c] * low.at[c];
          sums[r][half] += own.lora_scale * sum;
        }
      }
    }
  }

  HOPKERN_DEVICE void finish(int row, float (&sums)[2]) const {
    float residuals[2]{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (part(half).bias.data) sums[half] += element<T>(part(half).bias, channel(half));
      if (p.residual.data) residuals[half] = *p.residual.template at<T>(row, 0, column(half));
    }
    if (p.is_swiglu) return write(row, column(0), silu(sums[0]) * sums[1] + residuals[0]);
    write(row, column(0), sums[0] + residuals[0]);
    write(row, column(1), sums[1] + residuals[1]);
  }

 private:
  HOPKERN_DEVICE int column(int half) const { return part(0).first_channel + channel(half); }

  HOPKERN_DEVICE void write(int row, int column, float value) const {
    if (p.is_fp32_out) {
      *p.out.template at<float>(row, 0, column) = value;
    } else {
      *p.out.template at<T>(row, 0, column) = static_cast<T>(value);
    }
  }
};

}  // namespace hopkern::projection
