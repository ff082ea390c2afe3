// What every kernel's launch derives from a product and its plan.
#include <algorithm>
#include <limits>

#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {

Tiling::Tiling(const Product& product, const Plan& plan)
    : rows(product.problem.rows),
      channels(product.problem.channels),
      blocks(product.problem.blocks()),
      tile_rows(plan.tile_rows),
      tile_channels(plan.tile_channels),
      last_row(std::numeric_limits<int>::max()),
      last_channel(last_row),
      cluster(plan.cluster) {
  // In place, a tile that moved back would add its neighbour's result instead of the residual.
  if (product.output.residual == product.output.data) return;
  last_row = std::max(rows - tile_rows, 0);
  if (product.problem.block_channels > 0) return;
  // Stores begin at a multiple of 8 channels and of 16 bytes.
  const int step = (product.out.dtype == DType::kFloat8E4M3 ? 16 : 8) << product.problem.gated;
  last_channel = round_up(std::max(channels - tile_channels, 0), step);
}

Operands::Operands(const Product& product, const Plan& plan)
    : x_bytes(plan.fused ? 0 : std::min(plan.tile_rows, product.problem.rows) * kBlockBytes),
      block_columns(kBlockBytes / size_of(product.weight.dtype)),
      eviction(plan.streams ? sm90::Eviction::kFirst : sm90::Eviction::kNormal),
      gated(product.problem.gated) {
  const int channels = product.problem.channels;
  const int depth = product.problem.depth;
  if (depth == 0) return;
  if (!plan.fused) x = sm90::tensor_map(product.x, {x_bytes / kBlockBytes, block_columns});
  const int size = size_of(product.weight.dtype);
  const int64_t stride = product.weight.stride(0);
  sm90::TensorMapShape shape{.data = product.weight.data,
                             .element_bytes = size,
                             .rank = gated ? 4 : 2,
                             .sizes = {depth, channels},
                             .strides = {1, stride},
                             .box = {block_columns, plan.tile_channels}};
  if (gated) {
    shape.sizes = {depth, 8, 2, channels / 16};
    shape.strides = {1, stride, product.gap / size, 8 * stride};
    shape.box = {block_columns, 8, 2, plan.tile_channels / 16};
  }
  weight = sm90::encode(shape);
}

Prefetch prefetch_of(const Product& product, const Prefetching& prefetching) {
  if (prefetching.blocks == 0) return {};
  return {.weight = static_cast<const uint8_t*>(product.weight.data),
          .stride = product.weight.stride(0) * size_of(product.weight.dtype),
          .gap = product.gap,
          .channels = product.problem.channels,
          .last_block = product.problem.blocks() - 1,
          .blocks = Divisor(prefetching.blocks),
          .pause = prefetching.pause};
}

void launch_product(const gpu::Call& call, const Product& product, const Plan& plan) {
  const bool fp8 = product.problem.fp8;
  if (plan.kernel == Kernel::kPromoting) {
    launch_promoting(call, product, plan);
  } else if (plan.coarse) {
    launch_swapped_coarse(call, product, plan);
  } else if (plan.kernel == Kernel::kSwapped) {
    (fp8 ? launch_swapped_fp8 : launch_swapped_16_bit)(call, product, plan);
  } else {
    // A prefetch of the lines that the stages are about to load only delays them.
    const bool repeats = product.settled && plan.prefetching.pause == 0 &&
                         plan.early_stages == SplitLayout::kMaxStages;
    Plan own = plan;
    if (repeats) own.prefetching = {};
    (fp8 ? launch_split_fp8 : launch_split_16_bit)(call, product, own);
  }
}

}  // namespace hopkern::gemm
