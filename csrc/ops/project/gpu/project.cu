// A matrix-vector product, which DRAM bounds, so it needs no tensor cores.
//
// Each block makes h for its tile of rows in shared memory. A warp then streams the weights of two
// channels past it. Where there are too few channels to fill the chip, several warps split K.
#include <bit>

#include "gpu/warp.cuh"
#include "ops/project/gpu/params.cuh"

namespace hopkern {
namespace {

using namespace projection;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocksPerSm = 2;
constexpr int kTileRows = 4;
constexpr int kBytesInFlight = 64;  // of each channel, for each lane: 64 KB an SM
constexpr int kLineBytes = 128;

// For each row, h's chunks lie as two planes of four channels, so that a warp's reads have no bank
// conflicts. The chunks' sums of squares come after all rows.
struct Shared {
  float sums[kWarps][kTileRows][2];
  float4 planes[1];
};

constexpr int64_t shared_bytes(int rows, int64_t chunks) {
  return static_cast<int64_t>(sizeof(Shared) + rows * chunks * (kChannels + 1) * sizeof(float));
}

struct Input {
  float4* planes;
  int chunks;

  HOPKERN_DEVICE Channels get(int r, int chunk) const {
    const float4 a = planes[2 * r * chunks + chunk], b = planes[(2 * r + 1) * chunks + chunk];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  HOPKERN_DEVICE void set(int r, int chunk, const Channels& h) const {
    planes[2 * r * chunks + chunk] = {h.at[0], h.at[1], h.at[2], h.at[3]};
    planes[(2 * r + 1) * chunks + chunk] = {h.at[4], h.at[5], h.at[6], h.at[7]};
  }
};

// All but the norm's gain, so that there is one trip to memory.
template <class T, int kRows>
HOPKERN_DEVICE void read_input(const Params& p, const Input& input, float* squares, int first_row) {
#pragma unroll 2
  for (int chunk = threadIdx.x; chunk < p.chunks; chunk += kThreads) {
    const int head = p.head_chunks.quotient(chunk);
    const int channel = p.head_chunks.remainder(chunk) * kChannels;
    const Channels weight = load<T>(p.norm_weight, channel, 1);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = lesser(first_row + r, p.rows - 1);
      Channels h = load(p.x.at<T>(row, head, channel));
      const Channels gate = p.gate.data ? load(p.gate.at<T>(row, head, channel)) : Channels{};
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        sum += h.at[i] * h.at[i];
        h.at[i] *= p.norm_offset + weight.at[i];
        if (p.gate.data) h.at[i] *= sigmoid(gate.at[i]) * (p.is_silu ? gate.at[i] : 1);
      }
      squares[r * p.chunks + chunk] = sum;
      input.set(r, chunk, h);
    }
  }
  __syncthreads();
}

// A head's gain takes the place of its first sum of squares.
template <int kRows>
HOPKERN_DEVICE void normalize(const Params& p, const Input& input, float* squares) {
  const int each = p.head_chunks.value;
  for (int head = warp_index(); head < kRows * p.heads; head += kWarps) {
    float sum = 0;
    for (int i = lane_index(); i < each; i += kWarp) sum += squares[head * each + i];
    const float gain = fast_rsqrt(lane_sum(sum) / static_cast<float>(each * kChannels) + p.eps);
    if (lane_index() == 0) squares[head * each] = gain;
  }
  __syncthreads();
  for (int chunk = threadIdx.x; chunk < p.chunks; chunk += kThreads) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float gain = squares[r * p.chunks + p.head_chunks.quotient(chunk) * each];
      Channels h = input.get(r, chunk);
#pragma unroll
      for (float& value : h.at) value *= gain;
      input.set(r, chunk, h);
    }
  }
  __syncthreads();
}

// A chunk of weights as it is stored: uint2 in FP8, uint4 in 16 bits, or this.
struct Fp32Chunk {
  float4 a, b;
};

template <class T>
HOPKERN_DEVICE Channels widen_chunk(const uint2& bits) {
  const uint2 a = widen_fp8<Half>(bits.x), b = widen_fp8<Half>(bits.y);
  return widen<Half>(uint4{a.x, a.y, b.x, b.y});
}

template <class T>
HOPKERN_DEVICE Channels widen_chunk(const uint4& bits) {
  return widen<T>(bits);
}

template <class T>
HOPKERN_DEVICE Channels widen_chunk(const Fp32Chunk& x) {
  return {x.a.x, x.a.y, x.a.z, x.a.w, x.b.x, x.b.y, x.b.z, x.b.w};
}

template <class T>
HOPKERN_DEVICE const float* scale_of(const Pair<T>& pair, int half, int chunk) {
  const Part& part = pair.part(half);
  return part.scale + (pair.channel(half) >> part.scale_shift) * part.scale_strides[0] +
         chunk / (ProjectArgs::kScaleBlock / kChannels) * part.scale_strides[1];
}

// Adds the products of chunks `first`, `first + step` and so on.
template <class Chunk, class T, int kRows>
HOPKERN_DEVICE void multiply(float (&sums)[kRows][2], const Pair<T>& pair, const Input& input,
                             int first, int step) {
  constexpr int kBatch = kBytesInFlight / sizeof(Chunk);
  constexpr bool kIsFp8 = sizeof(Chunk) == kChannels;
#pragma unroll 1
  for (; first < input.chunks; first += kBatch * step) {
    Chunk stored[kBatch][2];
    float scales[kBatch][2];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int chunk = first + i * step;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool is_inside = chunk < input.chunks;
        stored[i][half] =
            is_inside ? reinterpret_cast<const Chunk*>(pair.weights(half))[chunk] : Chunk{};
        scales[i][half] = kIsFp8 && is_inside ? *scale_of(pair, half, chunk) : 1;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step >= input.chunks) break;
      const Channels weights[]{widen_chunk<T>(stored[i][0]), widen_chunk<T>(stored[i][1])};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Channels h = input.get(r, first + i * step);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float sum = 0;
#pragma unroll
          for (int c = 0; c < kChannels; ++c) sum += weights[half].at[c] * h.at[c];
          sums[r][half] += sum * scales[i][half];
        }
      }
    }
  }
}

// The lines that this warp will ask for first, half of its lanes for each channel.
template <class T>
HOPKERN_DEVICE void prefetch(const Pair<T>& pair, int chunks, int share) {
  constexpr int kLines = kWarp * kBytesInFlight / kLineBytes;
  static_assert(2 * kLines == kWarp);
  const int half = lane_index() / kLines;
  const int byte = (share * kLines + lane_index() % kLines) * kLineBytes;
  const Part& part = pair.part(half);
  if (byte < chunks * kChannels * size_of(part.dtype)) prefetch_line(pair.weights(half) + byte);
  if (byte != 0) return;
  if (part.scale) prefetch_line(scale_of(pair, half, 0));
  if (part.rank == 0) return;
  const int64_t row_bytes = part.rank * (part.lora_b.is_fp32 ? sizeof(float) : sizeof(T));
  prefetch_line(static_cast<const char*>(part.lora_b.data) + pair.channel(half) * row_bytes);
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    project_kernel(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  const Input input{shared.planes, p.chunks};
  const int first_row = p.blocks.quotient(static_cast<int>(blockIdx.x)) * kRows;
  const int split = 1 << p.split_log2, block_pairs = kWarps >> p.split_log2;
  const int first_pair = p.blocks.remainder(static_cast<int>(blockIdx.x)) * block_pairs;
  const int warp = warp_index(), own_pair = warp >> p.split_log2, share = warp & (split - 1);
  if (first_pair + own_pair < p.pairs) prefetch(Pair<T>(p, first_pair + own_pair), p.chunks, share);
  wait_for_previous_grid();
  release_next_grid();

  auto* squares = reinterpret_cast<float*>(input.planes + 2 * kRows * p.chunks);
  read_input<T, kRows>(p, input, squares, first_row);
  if (p.norm_weight.data) normalize<kRows>(p, input, squares);

  const int stride = p.blocks.value * block_pairs;
#pragma unroll 1
  for (int base = first_pair; base < p.pairs; base += stride) {
    const int index = base + own_pair;
    if (index + stride < p.pairs) prefetch(Pair<T>(p, index + stride), p.chunks, share);
    const Pair<T> pair(p, lesser(index, p.pairs - 1));
    const int first = share * kWarp + lane_index(), step = split * kWarp;
    float sums[kRows][2]{};
    if (pair.part(0).dtype == DType::kFloat8E4M3) {
      multiply<uint2>(sums, pair, input, first, step);
    } else if (pair.part(0).dtype == DType::kFloat32) {
      multiply<Fp32Chunk>(sums, pair, input, first, step);
    } else {
      multiply<uint4>(sums, pair, input, first, step);
    }
    pair.add_adapters(sums, first_row, first, step);
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const float sum = lane_sum(sums[i / 2][i % 2]);
      if (lane_index() == 0) shared.sums[warp][i / 2][i % 2] = sum;
    }
    __syncthreads();
    const int r = lane_index();
    if (share == 0 && index < p.pairs && r < kRows && first_row + r < p.rows) {
      float total[2]{};
      for (int i = 0; i < split; ++i) {
        total[0] += shared.sums[warp + i][r][0];
        total[1] += shared.sums[warp + i][r][1];
      }
      pair.finish(first_row + r, total);
    }
    __syncthreads();
  }
}

// Without weights, a thread takes a pair for a tile of rows.
template <class T>
__global__ void __launch_bounds__(kThreads) adapt_kernel(const __grid_constant__ Params p) {
  const int first_row = p.blocks.quotient(static_cast<int>(blockIdx.x)) * kTileRows;
  const int index =
      p.blocks.remainder(static_cast<int>(blockIdx.x)) * kThreads + static_cast<int>(threadIdx.x);
  wait_for_previous_grid();
  release_next_grid();
  if (index >= p.pairs) return;
  const Pair<T> pair(p, index);
  float sums[kTileRows][2];
#pragma unroll
  for (int i = 0; i < 2 * kTileRows; ++i) {
    const int column = pair.part(i % 2).first_channel + pair.channel(i % 2);
    sums[i / 2][i % 2] = *p.x.at<T>(lesser(first_row + i / 2, p.rows - 1), 0, column);
  }
  if (p.has_odd_rank) {
    pair.add_adapters(sums, first_row, 0, 1);
  } else {
    pair.add_whole_adapters(sums, first_row);
  }
#pragma unroll
  for (int r = 0; r < kTileRows; ++r) {
    if (first_row + r < p.rows) pair.finish(first_row + r, sums[r]);
  }
}

// `part` comes with its first pair, channel and rank.
void describe(Call& call, const ProjectArgs::Part& given, Part& part) {
  part.channels = static_cast<int>(given.channels);
  if (given.weight) {
    const Tensor weight = call.aligned(*given.weight);
    part.weight = static_cast<const char*>(weight.data);
    part.row_bytes = weight.stride(0) * size_of(weight.dtype);
    part.dtype = weight.dtype;
  }
  if (const std::optional<Tensor>& scale = given.scale) {
    part.scale = static_cast<const float*>(scale->data);
    for (const int dim : {0, 1})
      part.scale_strides[dim] = scale->size(dim) > 1 ? scale->stride(dim) : 0;
    if (scale->size(0) != given.channels) {
      part.scale_shift = std::countr_zero(unsigned{ProjectArgs::kScaleBlock});
    }
  }
  if (given.bias) part.bias = parameter_of(call, *given.bias);
  if (given.lora_b) {
    part.lora_b = parameter_of(call, *given.lora_b);
    part.rank = static_cast<int>(given.lora_b->size(1));
    part.lora_scale = static_cast<float>(given.lora_scale);
  }
}

Params params_of(Call& call, const ProjectArgs& args) {
  const Tensor& x = args.x;
  Params p{.x = input_rows(call, x),
           .gate = input_rows(call, args.gate),
           .residual = input_rows(call, args.residual),
           .norm_weight = args.norm_weight ? parameter_of(call, *args.norm_weight) : Parameter{},
           .norm_offset = args.norm_weight ? static_cast<float>(args.norm_offset) : 0,
           .eps = static_cast<float>(args.eps),
           .head_chunks = Divisor(static_cast<int>(ceil_div(x.size(-1), kChannels))),
           .rows = static_cast<int>(x.size(0)),
           .chunks = static_cast<int>(args.depth() / kChannels),
           .heads = heads_of(x),
           .is_silu = args.is_silu,
           .is_swiglu = args.is_swiglu,
           .is_fp32_out = args.out.dtype == DType::kFloat32};
  // Any width will do for these two.
  if (args.low) p.low = rows_of(call.contiguous(*args.low));
  p.out = rows_of(call.contiguous_output(args.out));
  int channels = 0, ranks = 0;
  for (const ProjectArgs::Part& given : args.parts) {
    Part& part = p.parts[p.part_count++];
    part = {.first_pair = p.pairs, .first_channel = channels, .first_rank = ranks};
    describe(call, given, part);
    p.pairs += ceil_div(part.channels, 2);
    channels += part.channels;
    ranks += part.rank;
    p.has_odd_rank |= part.rank % kChannels != 0;
  }
  if (args.is_swiglu) p.pairs = channels / 2;
  return p;
}

template <class T, int kRows>
void launch_product(const Call& call, Params& p) {
  const int64_t tiles = ceil_div(p.rows, kRows);
  const int64_t resident = int64_t{kBlocksPerSm} * call.multiprocessors();
  // Warps split K for as long as all blocks run at once, and every lane has a chunk.
  const auto may_split = [&](int split) {
    return split <= kWarps && split * kWarp <= p.chunks &&
           tiles * ceil_div(p.pairs, kWarps / split) <= resident;
  };
  while (may_split(2 << p.split_log2)) ++p.split_log2;
  const int64_t blocks = ceil_div(p.pairs, kWarps >> p.split_log2);
  const int64_t rounds = ceil_div(blocks, ceil_div(resident, tiles));
  p.blocks = Divisor(static_cast<int>(ceil_div(blocks, rounds)));
  const LaunchShape shape{.grid = {tiles * p.blocks.value},
                          .threads = kThreads,
                          .shared_bytes = static_cast<int>(shared_bytes(kRows, p.chunks)),
                          .dependent_launch = true};
  launch<project_kernel<T, kRows>, kMaxSharedBytes>(call, shape, p);
}

template <class T>
void launch_adapt(const Call& call, Params& p) {
  p.blocks = Divisor(ceil_div(p.pairs, kThreads));
  const LaunchShape shape{.grid = {int64_t{ceil_div(p.rows, kTileRows)} * p.blocks.value},
                          .threads = kThreads,
                          .dependent_launch = true};
  launch<adapt_kernel<T>>(call, shape, p);
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const ProjectArgs& args) {
  int64_t channels = 0;
  for (const ProjectArgs::Part& part : args.parts) {
    std::string reason = dtype_obstacle(args.x, {part.bias, part.lora_b});
    if (!reason.empty()) return reason;
    channels += part.channels;
  }
  if (greater(args.x.size(0), channels) >= 1 << 30) {
    return "the kernel takes fewer than 2^30 rows and channels";
  }
  if (!args.parts.front().weight) return {};
  if (shared_bytes(1, args.depth() / kChannels) > kMaxSharedBytes) {
    return text("a row of ", args.depth(), " channels does not fit in shared memory");
  }
  return channels_obstacle(args.x, {args.norm_weight});
}

void run(gpu::Target /*target*/, const Context& context, const ProjectArgs& args) {
  if (args.x.size(0) == 0) return;
  Call call(context, args.x.device);
  Params p = params_of(call, args);
  with_half(args.x.dtype, [&]<class T>(T) {
    if (!args.parts.front().weight) {
      launch_adapt<T>(call, p);
    } else if (p.rows > 1 && shared_bytes(kTileRows, p.chunks) <= kMaxSharedBytes) {
      launch_product<T, kTileRows>(call, p);
    } else {
      launch_product<T, 1>(call, p);
    }
  });
  call.finish();
}

}  // namespace hopkern
