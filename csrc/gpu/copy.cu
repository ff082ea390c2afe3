// Copies between strided views, for the tensors that a kernel cannot use in place.
#include <cstdlib>

#include "core/arithmetic.h"
#include "core/check.h"
#include "gpu/launch.cuh"

namespace hopkern::gpu {
namespace {

constexpr int kSide = 64;  // a tile is kSide x kSide elements
constexpr int kThreads = 256;

struct Axis {
  int64_t size = 1;
  int64_t to = 0;    // stride
  int64_t from = 0;  // stride
};

// Tiles span `across`, the axis along which writes are closest, and `down`.
struct CopyParams {
  void* to;
  const void* from;
  Axis across, down;
  Axis outer[Tensor::kMaxRank];
  int outer_rank;
  int64_t tiles;
  bool transpose;  // reads are closer along `down`
};

template <class Word>
struct Staging {
  Word words[kSide][kSide + (sizeof(Word) < 4 ? 4 / sizeof(Word) : 1)];  // padded by a bank
};

template <class Word>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyParams p) {
  auto& staged = dynamic_shared<Staging<Word>>().words;
  const int64_t tiles_across = ceil_div(p.across.size, kSide);
  const int64_t tiles_down = ceil_div(p.down.size, kSide);
  const int fast = threadIdx.x % kSide;
  for (int64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const int64_t column = tile % tiles_across * kSide;
    const int64_t row = tile / tiles_across % tiles_down * kSide;
    Word* to = static_cast<Word*>(p.to) + row * p.down.to + column * p.across.to;
    const Word* from =
        static_cast<const Word*>(p.from) + row * p.down.from + column * p.across.from;
    int64_t rest = tile / tiles_across / tiles_down;
    for (int i = 0; i < p.outer_rank; ++i) {
      to += rest % p.outer[i].size * p.outer[i].to;
      from += rest % p.outer[i].size * p.outer[i].from;
      rest /= p.outer[i].size;
    }
    const auto inside = [&](int r, int c) {
      return row + r < p.down.size && column + c < p.across.size;
    };
#pragma unroll
    for (int step = 0; step < kSide; step += kThreads / kSide) {
      const int slow = step + threadIdx.x / kSide;
      const int r = p.transpose ? fast : slow;
      const int c = p.transpose ? slow : fast;
      if (inside(r, c)) staged[r][c] = from[r * p.down.from + c * p.across.from];
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSide; step += kThreads / kSide) {
      const int r = step + threadIdx.x / kSide;
      if (inside(r, fast)) to[r * p.down.to + fast * p.across.to] = staged[r][fast];
    }
    __syncthreads();
  }
}

// Removes and returns the outer axis with the smallest non-zero `stride`.
Axis take_closest(CopyParams& p, int64_t Axis::* stride) {
  if (p.outer_rank == 0) return {};
  const auto distance = [&](int i) {
    return static_cast<uint64_t>(std::abs(p.outer[i].*stride) - 1);  // broadcast axes come last
  };
  int best = 0;
  for (int i = 1; i < p.outer_rank; ++i) best = distance(i) < distance(best) ? i : best;
  const Axis axis = p.outer[best];
  p.outer[best] = p.outer[--p.outer_rank];
  return axis;
}

template <class Word>
void launch_copy(const Call& call, const CopyParams& p) {
  const int64_t blocks = lesser<int64_t>(p.tiles, 32 * call.multiprocessors());
  launch<copy_kernel<Word>, sizeof(Staging<Word>)>(call, {.grid = {blocks}, .threads = kThreads},
                                                   p);
}

}  // namespace

void copy(const Call& call, const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  CopyParams p{.to = to.data, .from = from.data};
  for (int dim = to.rank - 1; dim >= 0; --dim) {
    const Axis axis{to.shape[dim], to.strides[dim], from.strides[dim]};
    if (axis.size == 1) continue;
    Axis* inner = p.outer_rank > 0 ? &p.outer[p.outer_rank - 1] : nullptr;
    if (inner && axis.to == inner->size * inner->to && axis.from == inner->size * inner->from) {
      inner->size *= axis.size;
    } else {
      p.outer[p.outer_rank++] = axis;
    }
  }
  p.across = take_closest(p, &Axis::to);
  p.down = take_closest(p, &Axis::from);
  p.transpose = p.down.from != 0 && std::abs(p.down.from) < std::abs(p.across.from);
  p.tiles = ceil_div(p.across.size, kSide) * ceil_div(p.down.size, kSide);
  for (int i = 0; i < p.outer_rank; ++i) p.tiles *= p.outer[i].size;

  switch (size_of(to.dtype)) {
    case 1:
      return launch_copy<uint8_t>(call, p);
    case 2:
      return launch_copy<uint16_t>(call, p);
    case 4:
      return launch_copy<uint32_t>(call, p);
    default:
      fail<TypeError>("no kernel copies elements of 8 bytes");  // Indices are read in place.
  }
}

}  // namespace hopkern::gpu
