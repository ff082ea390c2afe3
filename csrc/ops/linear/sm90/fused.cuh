// A split block's consumers make its part of x themselves, which saves a launch. They leave it in
// shared memory as TMA would. K is a multiple of 16.
//
// Both functions call wait() before they touch global memory, and meanwhile() under their loads.
#pragma once

#include "ops/linear/sm90/split_pipeline.cuh"

namespace hopkern::gemm::split {

inline constexpr int kChunks = kBlockBytes / 16;     // in a row of a block of K
inline constexpr int kLines = kWarpgroup / kChunks;  // such rows that the consumers take at a time
inline constexpr int kBatch = kMostNormed / 8 / kWarpgroup;  // chunks that a thread norms

// Where a row's chunk lies in the pool, counted from this block's first.
HOPKERN_DEVICE int chunk_place(const SplitLayout& layout, int row, int chunk) {
  return (chunk >> 3) * layout.x_pitch + row * kBlockBytes + ((chunk ^ row) & 7) * 16;
}

// The rows of the quantized copy of x that lie past x's.
HOPKERN_DEVICE void write_padding(const Quantization& job) {
#pragma unroll 1
  for (int64_t row = job.rows + int64_t{blockIdx.x}; row < job.padded_rows; row += gridDim.x) {
    auto* chunks = reinterpret_cast<uint4*>(job.values + row * job.values_stride);
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < job.depth / 16; i += kWarpgroup) chunks[i] = {};
  }
}

// The blocks of a cluster that need the same x each quantize a share, and send it to the others.
template <class Shared, class Wait, class Meanwhile>
HOPKERN_DEVICE void quantize_x(const Params& params, const Work& work, Shared& shared, Wait wait,
                               Meanwhile meanwhile) {
  const Quantization& job = params.quantization;
  const Cluster& cluster = params.tiling.cluster;
  const Divisor& rows = params.tile_rows[work.rows != params.tiling.tile_rows];
  // A line is a row of one block of K. They are numbered as they lie in shared memory.
  const int lines = work.rows * work.blocks;
  const int first_line = lines * work.member.channel >> Member::log2(cluster.channels);
  const int end = lines * (work.member.channel + 1) >> Member::log2(cluster.channels);
  const auto place_of = [&](int line) {
    return rows.quotient(line) * params.layout.x_pitch + rows.remainder(line) * kBlockBytes;
  };
  const int own_bytes = place_of(end) - place_of(first_line);
  if (threadIdx.x == 0) shared.quantized.arrive_expecting(place_of(lines) - own_bytes);
  const bool copies = job.values != nullptr && work.column == 0;
  const int chunk = static_cast<int>(threadIdx.x % kChunks);
  constexpr int kMost = 6;  // that the registers hold

  // kCount lines for each 8 threads, with all their loads in flight. A line past the share is read
  // as the last one, and not stored.
  const auto quantize_lines = [&]<int kCount, class T>(int first, bool begins) {
    int row[kCount];
    int column[kCount];
    int place[kCount];
    const uint4* from[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int line = first + i * kLines + static_cast<int>(threadIdx.x / kChunks);
      const int block = rows.quotient(greater(lesser(line, end - 1), 0));
      const int own_row = greater(lesser(line, end - 1), 0) - block * rows.value;
      row[i] = work.row + own_row;
      column[i] = (work.block + block) * kBlock + 16 * chunk;
      place[i] = line < end ? chunk_place(params.layout, own_row, block * kChunks + chunk) : -1;
      from[i] = reinterpret_cast<const uint4*>(
          static_cast<const T*>(job.x) + row[i] * job.x_stride + lesser(column[i], job.depth - 16));
      pin_wide(from[i]);
    }
    if (begins) wait();
    uint4 bits[kCount][2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      bits[i][0] = from[i][0];
      bits[i][1] = from[i][1];
    }
    float multipliers[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) multipliers[i] = *job.scales.at(row[i]);
    if (begins) meanwhile();
    multipliers[0] = multiplier_for(multipliers[0]);
    if (job.scales.row_stride == 0) {
#pragma unroll
      for (int i = 1; i < kCount; ++i) multipliers[i] = multipliers[0];
    } else {
#pragma unroll
      for (int i = 1; i < kCount; ++i) multipliers[i] = multiplier_for(multipliers[i]);
    }
    uint4 values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto four = [&](uint32_t low, uint32_t high) {
        const uint32_t bytes = quantize(unpack<T>(low), unpack<T>(high), multipliers[i]);
        return column[i] < job.depth ? bytes : 0;
      };
      const auto& [a, b] = bits[i];
      values[i] = {four(a.x, a.y), four(a.z, a.w), four(b.x, b.y), four(b.z, b.w)};
      if (place[i] >= 0) *reinterpret_cast<uint4*>(shared.pool(place[i])) = values[i];
    }
    if (!copies) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      uint8_t* to = job.values + row[i] * job.values_stride + column[i];
      if (place[i] >= 0 && column[i] < job.depth) *reinterpret_cast<uint4*>(to) = values[i];
    }
  };

  with_16_bit_type(params.dtype, [&]<class T>(T) {
    if (end - first_line <= 2 * kLines) {
      return quantize_lines.template operator()<2, T>(first_line, true);
    }
#pragma unroll 1
    for (int first = first_line; first < end; first += kMost * kLines) {
      quantize_lines.template operator()<kMost, T>(first, first == first_line);
    }
  });
  if (cluster.channels > 1) {
    fence_async_shared();
    named_sync(1, kWarpgroup);
    const int other = static_cast<int>(threadIdx.x % kWarp * 4 + threadIdx.x / kWarp);
    if (other > 0 && other < cluster.channels && own_bytes > 0) {
      copy_to_block(work.member.rank ^ other * cluster.split, shared.pool(place_of(first_line)),
                    shared.quantized, own_bytes);
    }
    shared.quantized.wait(0);
  }
  if (job.values != nullptr) write_padding(job);
}

// Every block takes whole rows' statistics. A thread's chunks all lie in one row.
template <class Shared, class Wait, class Meanwhile>
HOPKERN_DEVICE void norm_x(const Params& params, const Work& work, Shared& shared, Wait wait,
                           Meanwhile meanwhile) {
  const FusedNorm& norm = params.norm;
  const int threads = 1 << norm.row_shift;
  const int row = static_cast<int>(threadIdx.x) >> norm.row_shift;
  const int first = static_cast<int>(threadIdx.x) & (threads - 1);
  const int chunks = row < work.rows ? norm.depth / 8 : 0;
  const auto for_each_chunk = [&](auto visit) {
    for_each_register<kBatch, 1, 1>(
        (params.tiling.blocks * kChunks + threads - 1) >> norm.row_shift,
        [&](int i) { visit(i, first + i * threads); });
  };
  // The chunk's number within this block's part of K, or -1.
  const auto own = [&](int chunk) {
    const int along = chunk - work.block * kChunks;
    return row < work.rows && along >= 0 && along < work.blocks * kChunks ? along : -1;
  };
  const auto load = [&](const uint16_t* values, int chunk, bool wanted) {
    const auto* from = reinterpret_cast<const uint4*>(values) + chunk;
    return values != nullptr && chunk < chunks && wanted ? *from : uint4{};
  };
  if (first * 64 < norm.depth) {
    if (norm.weight != nullptr) prefetch_line(norm.weight + first * 64);
    if (norm.bias != nullptr) prefetch_line(norm.bias + first * 64);
  }
  wait();
  uint4 x[kBatch];
  uint4 weight[kBatch];
  uint4 bias[kBatch];
  for_each_chunk([&](int i, int chunk) {
    x[i] = load(norm.x + row * norm.x_stride, chunk, true);
    weight[i] = load(norm.weight, chunk, own(chunk) >= 0);
    bias[i] = load(norm.bias, chunk, own(chunk) >= 0);
  });
  meanwhile();

  const bool half = params.dtype == DType::kFloat16;
  const auto pair = [&](const uint4& bits, int j) {
    const uint32_t word = j == 0 ? bits.x : j == 1 ? bits.y : j == 2 ? bits.z : bits.w;
    return half ? unpack<Half>(word) : unpack<BFloat16>(word);
  };
  // The row's mean of x - shift, or of its square.
  const auto mean_of = [&](float shift, int squares) {
    float sum = 0;
    for_each_chunk([&](int i, int chunk) {
      float part = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float a = pair(x[i], j).x - shift;
        const float b = pair(x[i], j).y - shift;
        part += squares != 0 ? a * a + b * b : a + b;
      }
      sum += chunk < chunks ? part : 0.0F;
    });
    sum = threads < kWarp ? lane_sum<kWarp / 2>(sum) : lane_sum(sum);
    if (threads > kWarp) {
      float* partials = shared.partials[squares];
      if (lane_index() == 0) partials[threadIdx.x / kWarp] = sum;
      named_sync(1, kWarpgroup);
      sum = partials[2 * row] + partials[2 * row + 1];
      if (threads == kWarpgroup) sum += partials[2] + partials[3];
    }
    return sum / norm.depth;
  };
  const float mean = norm.centered ? mean_of(0.0F, 0) : 0.0F;
  const float factor = rsqrtf(mean_of(mean, 1) + norm.epsilon);
  for_each_chunk([&](int i, int chunk) {
    if (own(chunk) < 0) return;
    const auto word = [&](int j) {
      const float2 value = pair(x[i], j);
      const float2 gain = pair(weight[i], j);
      const float2 offset = pair(bias[i], j);
      const float a = (value.x - mean) * factor * (gain.x + norm.weight_offset) + offset.x;
      const float b = (value.y - mean) * factor * (gain.y + norm.weight_offset) + offset.y;
      return half ? pack<Half>(a, b) : pack<BFloat16>(a, b);
    };
    *reinterpret_cast<uint4*>(shared.pool(chunk_place(params.layout, row, own(chunk)))) =
        chunk < chunks ? uint4{word(0), word(1), word(2), word(3)} : uint4{};
  });
}

}  // namespace hopkern::gemm::split
