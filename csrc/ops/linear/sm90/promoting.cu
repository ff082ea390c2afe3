// Persistent FP8 tiles whose promotion does more: it applies block scales, or comes after every
// step. x is wgmma's first operand here, so that a thread needs only two rows' scales.
#define HOPKERN_MORE_WGMMA_WIDTHS
#include <numeric>

#include "ops/linear/sm90/destination.cuh"
#include "ops/linear/sm90/persistent.cuh"

namespace hopkern::gemm::persistent {
namespace {

template <int kGroups, int kWidth>
struct Promoting {
  static constexpr bool kSwapped = false;
  static constexpr int kWarpgroups = kGroups == 4 ? 2 : kGroups;
  static constexpr int kPasses = kGroups / kWarpgroups;
  static constexpr bool kPingPongs = false;
  static constexpr bool kCoarse = false;
  static constexpr bool kHasSpare = false;
  using Tables = EpilogueTables<kGroups * kGroupRows, kWidth, true>;
  // Its panels are as wide as divides the tile.
  using Slot = SharedTile<uint16_t, kGroupRows, kWidth, 2 * std::gcd(kWidth, 64)>;

  HOPKERN_DEVICE static int table_size(const Tiling& /*tiling*/) { return kGroups * kGroupRows; }

  template <class Visit>
  HOPKERN_DEVICE static void for_each_box(const Params& /*params*/, unsigned char* slot,
                                          const Tile& tile, int group, Visit visit) {
#pragma unroll
    for (int panel = 0; panel < Slot::kPanels; ++panel) {
      visit(slot + panel * Slot::kPanelBytes, tile.channel + panel * Slot::kPanelColumns,
            tile.row + group * kGroupRows);
    }
  }

  // `row` is the thread's upper one in the first pass.
  template <bool kFine>
  HOPKERN_DEVICE static void sum_blocks(const Params& params, Reader<Promoting>& reader, int row,
                                        int channel, Accumulator<kWidth> (&sums)[kPasses]) {
    BlockScales scales[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      scales[pass] = {params.block_scales,     params.tiling, params.output.gated(),
                      row + pass * kGroupRows, channel,       0};
      sums[pass].fill(0.0F);
    }
    Accumulator<kWidth> part;
    part.fill(0.0F);
#pragma unroll 1
    while (reader.left() > 0) {
      const bool more = reader.left() > 1;
      Block<> block;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const BlockScale scale = scales[pass].next(more);
        if (pass == 0) block = reader.fetch();
        const Block<BlockScale> scaled{in_pass(block.first, pass), block.second, scale};
        accumulate_block<kFine>(sums[pass], part, scaled, [&] {
          if (pass == kPasses - 1) reader.release();
        });
      }
    }
  }

  HOPKERN_DEVICE static void consume_tile(const Params& params, Shared<Promoting>& shared,
                                          Reader<Promoting>& reader, const Tile& tile,
                                          int warpgroup) {
    const Output& output = params.output;
    Accumulator<kWidth> sums[kPasses];
    Accumulator<kWidth>& sum = sums[0];
    const int first_row = warpgroup * kPasses * kGroupRows + sum.row(0);
    if (output.needs_fine_sums()) {
      sum_blocks<true>(params, reader, tile.row + first_row, tile.channel, sums);
    } else {
      sum_blocks<false>(params, reader, tile.row + first_row, tile.channel, sums);
    }
    shared.epilogue.full[0].wait(tile.turn % 2);
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tile.row + first_row + pass * kGroupRows;
      const Destination to(output, row, tile.channel, params.tiling.rows - row,
                           lesser(kWidth, params.tiling.channels - tile.channel));
      scale_and_add_bias(sum, shared.tables, row - tile.row, 0);
      to.finish(sum, sum.kSize, output, shared.tables.output_scales, row, tile.channel);
      if (pass > 0) shared.epilogue.full[pass].wait(tile.turn % 2);
      if (params.stages_output) {
        auto& slot = *reinterpret_cast<Slot*>(shared.slot(params, warpgroup));
        with_16_bit_type(output.dtype, [&]<class T>(T) { store(slot, narrow<T>(sum)); });
        fence_async_shared();
      } else {
        to.store(sum, sum.kSize, output);
      }
      __syncwarp();  // or ptxas takes the main loop's addresses for divergent
      shared.epilogue.empty[pass].arrive();
      sum = sums[kPasses - 1];
    }
  }
};

template <int kGroups, int kWidth>
void launch_for(const Call& call, const Product& product, const Plan& plan) {
  using C = Promoting<kGroups, kWidth>;
  const Output& output = product.output;
  if (!output.is_16_bit() || output.gated()) return launch_tiles<C>(call, product, plan, {});
  launch_tiles<C>(call, product, plan, {kGroupRows, C::Slot::kPanelColumns});
}

}  // namespace
}  // namespace hopkern::gemm::persistent

namespace hopkern::gemm {

void launch_promoting(const gpu::Call& call, const Product& product, const Plan& plan) {
  using persistent::launch_for;
  if (plan.groups == 2) return launch_for<2, 128>(call, product, plan);
  if (plan.groups == 3) return launch_for<3, 128>(call, product, plan);
  if (plan.width == 80) return launch_for<4, 80>(call, product, plan);
  if (plan.width == 96) return launch_for<4, 96>(call, product, plan);
  launch_for<4, 112>(call, product, plan);
}

}  // namespace hopkern::gemm
