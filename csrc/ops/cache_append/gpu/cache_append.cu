// A warp takes a head of a query, a key or a value. A step has few, so one kernel takes every dtype
// and layout, an element at a time.
#include <algorithm>
#include <climits>

#include "core/check.h"
#include "core/indices.h"
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"
#include "ops/cache_append/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kWarps = 4;
constexpr int kInFlight = 4;  // elements of a lane

// A tensor of up to four dimensions. Strides are in bytes.
struct View {
  char* data = nullptr;
  DType dtype{};
  int64_t strides[4]{};

  HOPKERN_DEVICE char* row(int64_t first, int64_t second, int64_t third) const {
    return data + first * strides[0] + second * strides[1] + third * strides[2];
  }

  HOPKERN_DEVICE uint32_t load(const char* row, int channel) const {
    const char* place = row + channel * strides[3];
    if (dtype == DType::kFloat32) return *reinterpret_cast<const uint32_t*>(place);
    if (dtype == DType::kFloat8E4M3) return *reinterpret_cast<const uint8_t*>(place);
    return *reinterpret_cast<const uint16_t*>(place);
  }

  HOPKERN_DEVICE void store(char* row, int channel, uint32_t bits) const {
    char* place = row + channel * strides[3];
    if (dtype == DType::kFloat32) {
      *reinterpret_cast<uint32_t*>(place) = bits;
    } else if (dtype == DType::kFloat8E4M3) {
      *reinterpret_cast<uint8_t*>(place) = static_cast<uint8_t>(bits);
    } else {
      *reinterpret_cast<uint16_t*>(place) = static_cast<uint16_t>(bits);
    }
  }

  HOPKERN_DEVICE float decode(uint32_t bits) const {
    if (dtype == DType::kFloat32) return __uint_as_float(bits);
    if (dtype == DType::kBFloat16) return unpack<BFloat16>(bits).x;
    return unpack<Half>(dtype == DType::kFloat16 ? bits : widen_fp8<Half>(bits).x).x;
  }

  HOPKERN_DEVICE uint32_t encode(float value) const {
    if (dtype == DType::kFloat32) return __float_as_uint(value);
    if (dtype == DType::kFloat8E4M3) return bits_as<uint8_t>(Float8{value});
    return dtype == DType::kFloat16 ? pack<Half>(value, 0) : pack<BFloat16>(value, 0);
  }
};

// The queries, the keys or the values.
struct Side {
  View in;  // [B or 1, tokens, heads, size]
  View out;
  Indices starts;
  Divisor tokens;
  Divisor heads;
  int size;
  int pairs;
  bool advances;
  int first_warp;
};

struct Params {
  Side sides[3];
  View cos, sin;
  int64_t last_position;
  bool interleaved;
  Indices table, cached, origins;
  int64_t table_stride, pages;
  Divisor page_size;
  int capacity;
  int* lengths;
  int64_t lengths_stride;
  int batch;
  int new_keys;  // of a dense sequence
  int warps;
};

struct Place {
  int sequence;
  int64_t offset;  // within it
  bool belongs;
};

HOPKERN_DEVICE Place find_place(const Side& side, int row, int batch) {
  if (!side.starts) return {side.tokens.quotient(row), side.tokens.remainder(row), true};
  int after = 0;  // the number of offsets up to the row
  for (int end = batch + 1; after < end;) {
    const int middle = (after + end) / 2;
    side.starts[middle] <= row ? after = middle + 1 : end = middle;
  }
  const int sequence = clamp(after - 1, 0, batch - 1);
  return {sequence, row - clamp<int64_t>(side.starts[sequence], INT_MIN, INT_MAX),
          sequence == after - 1};
}

// Any value that is out of range stays so, and sums of two fit.
HOPKERN_DEVICE int64_t read_length(const Indices& lengths, int i) {
  return clamp<int64_t>(lengths[i], INT_MIN, INT_MAX);
}

HOPKERN_DEVICE void write_length(const Params& p, int sequence) {
  const Indices& starts = p.sides[1].starts;
  const int64_t cached = read_length(p.cached, sequence);
  const int64_t more =
      starts ? read_length(starts, sequence + 1) - read_length(starts, sequence) : p.new_keys;
  p.lengths[sequence * p.lengths_stride] =
      static_cast<int>(clamp<int64_t>(cached < 0 ? cached : cached + more, INT_MIN, INT_MAX));
}

// Null if the key has none.
HOPKERN_DEVICE char* find_cache_row(const Params& p, const Side& side, Place place, int head) {
  const int64_t key = read_length(p.cached, place.sequence) + place.offset;
  if (!place.belongs || key < 0 || key >= p.capacity) return nullptr;
  int64_t page = place.sequence;
  if (p.table) {
    Indices row = p.table;
    row.data = static_cast<const int*>(row.data) + (place.sequence * p.table_stride << row.wide);
    page = row[p.page_size.quotient(static_cast<int>(key))];
  }
  if (page < 0 || page >= p.pages) return nullptr;
  return side.out.row(page, p.page_size.remainder(static_cast<int>(key)), head);
}

__global__ void __launch_bounds__(kWarps* kWarp)
    cache_append_kernel(const __grid_constant__ Params p) {
  wait_for_previous_grid();
  release_next_grid();
  const int warp = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  if (warp < p.batch && lane_index() == 0) write_length(p, warp);
  if (warp >= p.warps) return;
  const int which = warp < p.sides[1].first_warp ? 0 : warp < p.sides[2].first_warp ? 1 : 2;
  const Side& side = p.sides[which];
  const int row = side.heads.quotient(warp - side.first_warp);
  const int head = side.heads.remainder(warp - side.first_warp);
  const Place place = find_place(side, row, p.batch);
  const int outer = side.tokens.quotient(row), token = side.tokens.remainder(row);
  const char* from = side.in.row(outer, token, head);
  const int64_t position =
      clamp<int64_t>(read_length(p.origins, place.sequence) + (side.advances ? place.offset : 0), 0,
                     p.last_position);
  char* to = which == 0 ? side.out.row(outer, token, head) : find_cache_row(p, side, place, head);
  if (to == nullptr) return;

#pragma unroll 1
  for (int first = lane_index(); first < side.size; first += kInFlight * kWarp) {
    const auto is_low = [&](int channel) {
      return p.interleaved ? channel % 2 == 0 : channel < side.pairs;
    };
    uint32_t own[kInFlight]{}, partner[kInFlight]{}, cos[kInFlight]{}, sin[kInFlight]{};
#pragma unroll
    for (int i = 0, channel = first; i < kInFlight; ++i, channel += kWarp) {
      if (channel < side.size) own[i] = side.in.load(from, channel);
      if (channel >= 2 * side.pairs) continue;
      const int gap = p.interleaved ? 1 : side.pairs;
      const int low = is_low(channel) ? channel : channel - gap;
      partner[i] = side.in.load(from, is_low(channel) ? channel + gap : low);
      cos[i] = p.cos.load(p.cos.row(0, 0, position), p.interleaved ? low / 2 : low);
      sin[i] = p.sin.load(p.sin.row(0, 0, position), p.interleaved ? low / 2 : low);
    }
#pragma unroll
    for (int i = 0, channel = first; i < kInFlight; ++i, channel += kWarp) {
      if (channel < 2 * side.pairs) {
        // Rounded as PyTorch's operations would, which a traced call takes.
        const float along = __fmul_rn(side.in.decode(own[i]), p.cos.decode(cos[i]));
        const float across = __fmul_rn(side.in.decode(partner[i]), p.sin.decode(sin[i]));
        own[i] = side.in.encode(__fadd_rn(along, is_low(channel) ? -across : across));
      }
      if (channel < side.size) side.out.store(to, channel, own[i]);
    }
  }
}

View view_of(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  View view{static_cast<char*>(tensor->data), tensor->dtype};
  for (int back = 1; back <= tensor->rank; ++back) {
    view.strides[4 - back] = tensor->stride(-back) * size_of(tensor->dtype);
  }
  return view;
}

int64_t count_heads(const Tensor& rows) {
  return rows.numel() / std::max<int64_t>(rows.size(-1), 1);
}

int64_t capacity_of(const CacheAppendArgs& args) {
  return args.k_cache.size(1) * (args.table ? args.table->size(1) : 1);
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const CacheAppendArgs& args) {
  for (const auto [tensor] : std::initializer_list<Operand>{args.q, args.k, args.cos}) {
    if (tensor == nullptr) continue;
    const DType dtype = tensor->dtype;
    if (dtype != DType::kFloat16 && dtype != DType::kBFloat16 && dtype != DType::kFloat32 &&
        dtype != DType::kFloat8E4M3) {
      return text("the kernel does not take ", dtype);
    }
  }
  constexpr int64_t kMost = 1 << 29;
  if (std::max({count_heads(args.q), count_heads(args.k), args.cached.size(0), args.k_cache.size(1),
                capacity_of(args), args.q.size(-1), args.v.size(-1)}) > kMost) {
    return "the kernel takes at most 2^29 heads, sequences and positions";
  }
  return {};
}

void run(gpu::Target /*target*/, const Context& context, const CacheAppendArgs& args) {
  const auto batch = static_cast<int>(args.cached.size(0));
  if (batch == 0) return;
  const auto divisor = [](int64_t n) { return Divisor(static_cast<int>(std::max<int64_t>(n, 1))); };
  int warps = 0;
  const auto side = [&](const Tensor& in, const std::optional<Tensor>& out,
                        const std::optional<Tensor>& starts, bool turns, bool advances) {
    const int first = warps;
    if (out) warps += static_cast<int>(count_heads(in));
    return Side{.in = view_of(in),
                .out = view_of(out),
                .starts = Indices(starts),
                .tokens = divisor(in.size(-3)),
                .heads = divisor(in.size(-2)),
                .size = static_cast<int>(in.size(-1)),
                .pairs = turns && args.cos ? static_cast<int>(args.cos->size(1)) : 0,
                .advances = advances,
                .first_warp = first};
  };
  const Params p{.sides = {side(args.q, args.out, args.q_starts, true, args.queries_advance),
                           side(args.k, args.k_cache, args.k_starts, true, true),
                           side(args.v, args.v_cache, args.k_starts, false, true)},
                 .cos = view_of(args.cos),
                 .sin = view_of(args.sin),
                 .last_position = args.cos ? args.cos->size(0) - 1 : 0,
                 .interleaved = args.interleaved,
                 .table = Indices(args.table),
                 .cached = Indices(args.cached),
                 .origins = Indices(args.origins.value_or(args.cached)),
                 .table_stride = args.table ? args.table->stride(0) : 0,
                 .pages = args.k_cache.size(0),
                 .page_size = divisor(args.k_cache.size(1)),
                 .capacity = static_cast<int>(capacity_of(args)),
                 .lengths = static_cast<int*>(args.lengths.data),
                 .lengths_stride = args.lengths.stride(0),
                 .batch = batch,
                 .new_keys = static_cast<int>(args.k.size(-3)),
                 .warps = warps};
  const Call call(context, args.q.device);
  const LaunchShape shape{.grid = {ceil_div(std::max(warps, batch), kWarps)},
                          .threads = kWarps * kWarp,
                          .dependent_launch = true};
  launch<cache_append_kernel>(call, shape, p);
}

}  // namespace hopkern
