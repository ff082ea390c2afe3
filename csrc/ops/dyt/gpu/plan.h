// Strides -> matrices whose columns each belong to one channel -> blocks. Pure host code.
#pragma once

#include <array>
#include <cstdint>

#include "core/arithmetic.h"
#include "hopkern/tensor.h"

namespace hopkern::dynamic_tanh {

inline constexpr int kThreadBits = 9;
inline constexpr int kThreads = 1 << kThreadBits;
inline constexpr int kVectorBytes = 16;
inline constexpr int kBackwardBlocksPerSm = 2;
inline constexpr int kForwardBlocksPerSm = 4;
inline constexpr int kScalarRows = 8;  // loaded at once by a thread that takes single elements
inline constexpr int kSumThreadBits = 8;
inline constexpr int kSumThreads = 1 << kSumThreadBits;
inline constexpr int kSumRows = 4;  // of partial sums, loaded at once by a thread

// The tensors of x's shape. The forward pass has no incoming gradient, and repeats x there.
enum Operand : uint8_t { kX, kGradOut, kResult, kOperands };
using Operands = std::array<Tensor, kOperands>;

// How a thread reaches its elements.
enum class Access : uint8_t {
  kMatrix,  // 16 bytes at a time, one slab, a channel per column, 32-bit sizes and strides
  kVector,  // 16 bytes at a time, any layout
  kScalar,  // an element at a time
};

// Rows that a thread of the forward pass takes. One is fastest where addresses are cheap.
HOPKERN_HOST_DEVICE constexpr int forward_rows(Access access) {
  if (access == Access::kMatrix) return 1;
  return access == Access::kVector ? 4 : kScalarRows;
}

struct Axis {
  int64_t size = 1;
  int64_t strides[kOperands] = {};
};

// The operands as a stack of matrices, the slabs. Column c * span + i holds element i of channel
// c's contiguous run, which is one element if the channels come last. The rows follow the longest
// other axis. If that is the run itself, each row is a segment of it, and the last may be short.
struct Layout {
  Access access = Access::kMatrix;
  int width = 1;  // columns that a thread takes
  int span = 1;
  int slab_rank = 0;
  int64_t run = 1;
  int64_t slabs = 1;
  Axis channels;
  Axis rows;
  Axis slab_axes[Tensor::kMaxRank - 2];  // innermost first

  [[nodiscard]] HOPKERN_HOST_DEVICE int64_t columns() const { return channels.size * span; }
};

// A block is `lanes` threads wide and threads / lanes high. It takes one tile of columns and one
// group: consecutive rows of one slab.
struct Tiling {
  int lane_bits = 0;
  int64_t tiles = 0;
  int64_t groups = 0;  // of all slabs, interleaved
  int group_rows = 0;
  int first_wave = 0;  // groups that have a block among the first to run

  [[nodiscard]] HOPKERN_HOST_DEVICE int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] HOPKERN_HOST_DEVICE int height() const { return kThreads >> lane_bits; }
  [[nodiscard]] HOPKERN_HOST_DEVICE int64_t blocks() const { return tiles * groups; }
};

// Reorders the dimensions of all operands as the result's lie in memory, and drops those of size 1.
// Returns where `channel_dim` went.
int sort_dimensions(Operands& operands, int channel_dim);

// The operands are sorted and not empty, and their last dimension is contiguous.
Layout plan_layout(const Operands& operands, int channel_dim);

Tiling plan_forward(const Layout& layout, int multiprocessors);
Tiling plan_backward(const Layout& layout, int multiprocessors);

// log2 of the columns that a block of kSumThreads takes, when it adds up `rows` partial sums.
int plan_sum_lane_bits(int64_t rows);

}  // namespace hopkern::dynamic_tanh
