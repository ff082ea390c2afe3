// A block writes one row of the packed matrix.
#include <bit>

#include "gpu/channels.cuh"
#include "ops/pack_linears/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kWhole = 31;  // a shift that takes every row or column to the first scale

// A StoredWeight, or an adapter's matrix. What a format lacks is null.
struct Source {
  Parameter values;
  const void* scale;
  int row_shift, column_shift, scale_columns;  // FP8: from a value's place to its scale's
  const float *levels, *scale_levels, *scale_scale, *scale_offset;
  int block_shift, scale_block_shift;
};

struct Part {
  Source weight, a;
  Parameter b;
  float scale;
  int first_row, rows;
  int first_rank, rank;
};

struct Params {
  Part parts[kMostPackedLinears];  // those not in use are empty
  Rows out;
  int rows, width;  // of the stacked weights
  int margin;       // R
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
HOPKERN_DEVICE Channels read(const Source& from, int row, int column, int width) {
  const int64_t index = int64_t{row} * width + column;
  if (from.levels != nullptr) return read_four_bits(from, index);
  return from.scale != nullptr ? read_fp8(from, row, column, index) : load<T>(from.values, index);
}

template <class T>
HOPKERN_DEVICE float element(const Parameter& parameter, int64_t index) {
  if (parameter.is_fp32) return static_cast<const float*>(parameter.data)[index];
  return static_cast<float>(static_cast<const T*>(parameter.data)[index]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_linears_kernel(const __grid_constant__ Params p) {
  const int row = static_cast<int>(blockIdx.x);
  const bool is_weight = row < p.rows;  // Else it is an a's, or zeros.
  int index = 0, source_row = -1;
#pragma unroll
  for (int i = 0; i < kMostPackedLinears; ++i) {
    const Part& part = p.parts[i];
    const int within = is_weight ? row - part.first_row : row - p.rows - part.first_rank;
    if (within >= 0 && within < (is_weight ? part.rows : part.rank)) {
      index = i;
      source_row = within;
    }
  }
  const Part& part = p.parts[index];
  const Source left = source_row < 0 ? Source{} : (is_weight ? part.weight : part.a);
  T* out = p.out.at<T>(row, 0, 0);
  for (int first = threadIdx.x * kChannels; first < p.width; first += kThreads * kChannels) {
    store(out + first, read<T>(left, source_row, first, p.width));
  }
  for (int column = threadIdx.x; column < p.margin; column += kThreads) {
    const int in_b = column - part.first_rank;
    const bool has_value = is_weight && in_b >= 0 && in_b < part.rank;
    const int64_t place = int64_t{source_row} * part.rank + in_b;
    out[p.width + column] = static_cast<T>(has_value ? element<T>(part.b, place) * part.scale : 0);
  }
}

Source source_of(Call& call, const StoredWeight& weight) {
  Source source{.values = parameter_of(call, weight.values)};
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

}  // namespace

std::string obstacle(gpu::Target /*target*/, const PackLinearsArgs& args) {
  for (const auto& [weight, a, b, scale] : args.linears) {
    if (weight.width() % kChannels != 0) {
      return text("the kernel takes multiples of 8 channels, not ", weight.width());
    }
    if (std::string reason = dtype_obstacle(args.out, {a, b}); !reason.empty()) return reason;
  }
  return {};
}

void run(gpu::Target /*target*/, const Context& context, const PackLinearsArgs& args) {
  const Tensor& out = args.out;
  if (out.numel() == 0) return;
  Call call(context, out.device);
  Params p{.out = output_rows(call, out),
           .width = static_cast<int>(args.linears[0].weight.width())};
  p.margin = static_cast<int>(out.size(1)) - p.width;
  Part* part = p.parts;
  int ranks = 0;
  for (const auto& [weight, a, b, scale] : args.linears) {
    *part = {.weight = source_of(call, weight),
             .a = {.values = a ? parameter_of(call, *a) : Parameter{}},
             .b = b ? parameter_of(call, *b) : Parameter{},
             .scale = static_cast<float>(scale),
             .first_row = p.rows,
             .rows = static_cast<int>(weight.values.size(0)),
             .first_rank = ranks,
             .rank = a ? static_cast<int>(a->size(0)) : 0};
    p.rows += part->rows;
    ranks += part++->rank;
  }
  launch_last<pack_linears_kernel<Half>, pack_linears_kernel<BFloat16>>(call, out.dtype,
                                                                        out.size(0), kThreads, p);
}

}  // namespace hopkern
