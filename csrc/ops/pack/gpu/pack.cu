// A block takes a square of one piece, and turns it in shared memory if the piece is transposed.
#include <bit>

#include "core/layout.h"
#include "core/views.h"
#include "gpu/channels.cuh"
#include "ops/pack/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kSquare = 64;
constexpr int kLanes = kSquare / kChannels;  // threads across a row
constexpr int kRowsAtOnce = kThreads / kLanes;
constexpr int kPasses = kSquare / kRowsAtOnce;
constexpr int kMostPieces = 14;  // in one launch: four adapted layers, and two more
constexpr int kWhole = 31;       // a shift that takes every row or column to the first scale

// A StoredWeight. What a format lacks is null.
struct Source {
  Parameter values;
  int64_t row_stride, column_stride;
  int rows, columns;
  bool is_aligned;
  const void* scale;
  int row_shift, column_shift, scale_columns;  // FP8: from a value's place to its scale's
  const float *levels, *scale_levels, *scale_scale, *scale_offset;
  int block_shift, scale_block_shift;
};

// As it lies in memory.
struct Destination {
  void* data;
  int64_t row_stride, column_stride;
  int rows, columns;
  bool is_aligned;
};

struct Part {
  Source from;
  Destination to;
  const float* row_scale;
  float scale;
  int first_row;
  Divisor squares;  // across the source
  bool is_transposed;
};

struct Params {
  int ends[kMostPieces];  // of each part's blocks
  Part parts[kMostPieces];
};

struct Square {
  uint32_t pairs[kSquare][kSquare / 2 + 1];  // padded against bank conflicts
};

HOPKERN_DEVICE Channels read_fp8(const Source& from, int row, int column, int64_t index) {
  const uint2 codes = static_cast<const uint2*>(from.values.data)[index / kChannels];
  const uint2 low = widen_fp8<Half>(codes.x), high = widen_fp8<Half>(codes.y);
  const float scale =
      static_cast<const float*>(from.scale)[int64_t{row >> from.row_shift} * from.scale_columns +
                                            (column >> from.column_shift)];
  Channels x = widen<Half>({low.x, low.y, high.x, high.y});
#pragma unroll
  for (float& value : x.at) value *= scale;
  return x;
}

HOPKERN_DEVICE Channels read_four_bits(const Source& from, int64_t index) {
  const uint32_t codes = static_cast<const uint32_t*>(from.values.data)[index / kChannels];
  const int64_t block = index >> from.block_shift;
  const float scale = from.scale_levels == nullptr
                          ? static_cast<const float*>(from.scale)[block]
                          : from.scale_levels[static_cast<const uint8_t*>(from.scale)[block]] *
                                    from.scale_scale[block >> from.scale_block_shift] +
                                *from.scale_offset;
  Channels x;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) x.at[i] = from.levels[(codes >> ((i ^ 1) * 4)) & 15] * scale;
  return x;
}

template <class T>
HOPKERN_DEVICE Channels read_aligned(const Source& from, int row, int column) {
  return load(static_cast<const T*>(from.values.data) + row * from.row_stride + column);
}

template <class T>
HOPKERN_DEVICE Channels read_each(const Source& from, int row, int column) {
  Channels x{};
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    if (column + i >= from.columns) continue;
    const int64_t place = row * from.row_stride + (column + i) * from.column_stride;
    x.at[i] = from.values.is_fp32
                  ? static_cast<const float*>(from.values.data)[place]
                  : static_cast<float>(static_cast<const T*>(from.values.data)[place]);
  }
  return x;
}

// The thread's rows from `first` on. The format is chosen first, so that their loads overlap.
template <class T>
HOPKERN_DEVICE void read(Channels (&x)[kPasses], const Part& part, int first, int column) {
  const Source& from = part.from;
  const auto each_row = [&](auto get) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + pass * kRowsAtOnce;
      const bool is_inside = row >= 0 && row < from.rows;
      x[pass] = get(is_inside ? row : 0);
      const float scale = part.scale * (part.row_scale && is_inside ? part.row_scale[row] : 1);
#pragma unroll
      for (float& value : x[pass].at) value = is_inside ? value * scale : 0;
    }
  };
  const auto index = [&](int row) { return int64_t{row} * from.columns + column; };
  if (column >= from.columns || from.rows == 0) {
#pragma unroll
    for (Channels& each : x) each = {};
  } else if (from.levels != nullptr) {
    each_row([&](int row) { return read_four_bits(from, index(row)); });
  } else if (from.scale != nullptr) {
    each_row([&](int row) { return read_fp8(from, row, column, index(row)); });
  } else if (!from.is_aligned) {
    each_row([&](int row) { return read_each<T>(from, row, column); });
  } else if (from.values.is_fp32) {
    each_row([&](int row) { return read_aligned<float>(from, row, column); });
  } else {
    each_row([&](int row) { return read_aligned<T>(from, row, column); });
  }
}

HOPKERN_DEVICE void write(const Destination& to, int row, int column, const uint32_t (&pairs)[4]) {
  if (row >= to.rows || column >= to.columns) return;
  uint16_t* place = static_cast<uint16_t*>(to.data) + row * to.row_stride;
  if (to.is_aligned && column + kChannels <= to.columns) {
    *reinterpret_cast<uint4*>(place + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    return;
  }
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    if (column + i < to.columns) {
      place[(column + i) * to.column_stride] = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Params p) {
  int index = 0, block = static_cast<int>(blockIdx.x);
  while (block >= p.ends[index]) ++index;
  block -= index > 0 ? p.ends[index - 1] : 0;
  const Part& part = p.parts[index];
  const int top = part.squares.quotient(block) * kSquare;
  const int left = part.squares.remainder(block) * kSquare;
  const int row = static_cast<int>(threadIdx.x / kLanes);
  const int column = static_cast<int>(threadIdx.x % kLanes) * kChannels;
  wait_for_previous_grid();
  release_next_grid();

  Channels x[kPasses];
  read<T>(x, part, top + row - part.first_row, left + column);
  auto& square = dynamic_shared<Square>().pairs;
  uint32_t pairs[4];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = gpu::pack<T>(x[pass].at[2 * i], x[pass].at[2 * i + 1]);
      if (part.is_transposed) square[row + pass * kRowsAtOnce][column / 2 + i] = pairs[i];
    }
    if (!part.is_transposed) write(part.to, top + row + pass * kRowsAtOnce, left + column, pairs);
  }
  if (!part.is_transposed) return;
  __syncthreads();
#pragma unroll
  for (int turned = row; turned < kSquare + row; turned += kRowsAtOnce) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = __byte_perm(square[column + 2 * i][turned / 2],
                             square[column + 2 * i + 1][turned / 2], row % 2 ? 0x7632 : 0x5410);
    }
    write(part.to, left + turned, top + column, pairs);
  }
}

Source source_of(Call& call, const StoredWeight& weight) {
  const Tensor values = weight.scale ? call.contiguous(weight.values) : weight.values;
  Source source{.values = {values.data, values.dtype == DType::kFloat32},
                .row_stride = values.stride(0),
                .column_stride = values.stride(1),
                .rows = static_cast<int>(values.size(0)),
                .columns = static_cast<int>(weight.width()),
                .is_aligned = has_aligned_rows(values) && weight.width() % kChannels == 0};
  if (!weight.scale) return source;
  const Tensor& scale = *weight.scale;
  source.scale = call.contiguous(scale).data;
  if (const std::optional<FourBits>& format = weight.four_bits) {
    const auto floats = [&](const std::optional<Tensor>& x) {
      return x ? static_cast<const float*>(call.contiguous(*x).data) : nullptr;
    };
    source.levels = floats(format->levels);
    source.scale_levels = floats(format->scale_levels);
    source.scale_scale = floats(format->scale_scale);
    source.scale_offset = floats(format->scale_offset);
    source.block_shift = std::countr_zero(static_cast<uint64_t>(format->block));
    source.scale_block_shift = std::countr_zero(static_cast<uint64_t>(format->scale_block));
    return source;
  }
  const bool per_tensor = scale.numel() == 1;
  const bool per_channel =
      !per_tensor && scale.numel() == weight.values.size(0) && scale.size(0) == scale.numel();
  const int shift = std::countr_zero(unsigned{kFp8Block});
  source.row_shift = per_tensor ? kWhole : (per_channel ? 0 : shift);
  source.column_shift = per_tensor || per_channel ? kWhole : shift;
  source.scale_columns = per_tensor || per_channel ? 1 : static_cast<int>(scale.size(1));
  return source;
}

Part part_of(Call& call, const Piece& piece) {
  const bool is_transposed = piece.to.stride(0) == 1 && piece.to.stride(1) != 1;
  const Tensor to = is_transposed ? transposed(piece.to) : piece.to;
  return {.from = source_of(call, piece.from),
          .to = {to.data, to.stride(0), to.stride(1), static_cast<int>(to.size(0)),
                 static_cast<int>(to.size(1)), has_aligned_rows(to)},
          .row_scale = piece.row_scale
                           ? static_cast<const float*>(call.contiguous(*piece.row_scale).data)
                           : nullptr,
          .scale = static_cast<float>(piece.scale),
          .first_row = static_cast<int>(piece.first_row),
          .squares = Divisor(static_cast<int>(ceil_div(piece.to.size(1), kSquare))),
          .is_transposed = is_transposed};
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const PackArgs& args) {
  for (const Piece& piece : args.pieces) {
    if (piece.from.scale && piece.from.width() % kChannels != 0) {
      return text("the kernel takes multiples of 8 channels, not ", piece.from.width());
    }
  }
  return dtype_obstacle(args.pieces[0].to);
}

void run(gpu::Target /*target*/, const Context& context, const PackArgs& args) {
  Call call(context, args.pieces[0].to.device);
  Params p{};
  int count = 0, blocks = 0;
  const auto flush = [&] {
    const LaunchShape shape{.grid = {blocks}, .threads = kThreads, .dependent_launch = true};
    with_half(args.pieces[0].to.dtype,
              [&]<class T>(T) { launch<pack_kernel<T>, sizeof(Square)>(call, shape, p); });
    count = blocks = 0;
  };
  for (const Piece& piece : args.pieces) {
    if (piece.to.numel() == 0) continue;
    const Part& part = p.parts[count] = part_of(call, piece);
    blocks += static_cast<int>(ceil_div(piece.to.size(0), kSquare)) * part.squares.value;
    p.ends[count++] = blocks;
    if (count == kMostPieces) flush();
  }
  if (count > 0) flush();
}

}  // namespace hopkern
