// The main loops. 16-bit products add up in the tensor cores. FP8 products start from zero for each
// block b of 128 values along K, and are promoted to an fp32 sum:
//   S[m, n] = Σ_b bx[m, b] bw[n / 128, b] (x[m, b] · w[n, b])
// Scales per tensor, token or channel belong to the epilogue.
//
// A `reader` is a consumer's end of the pipeline. fetch() waits for the next block of K, release()
// frees the oldest one, and left() counts those not yet fetched. A loop calls near_end() once, when
// it has released all blocks but the last.
#pragma once

#include "arch/sm90/tile.cuh"
#include "ops/linear/sm90/kernels.h"

namespace hopkern::gemm {

inline constexpr int kSteps = kBlockBytes / 32;  // wgmmas in a block of K

// Rows of one block of K in shared memory, whatever their dtype.
using StagedRows = sm90::Operand<uint8_t, false, kBlockBytes, 0>;

HOPKERN_DEVICE StagedRows staged_rows(const void* first) {
  return {gpu::shared_address(first) / 16};
}

// The same object in shared memory. The compiler then keeps its address in a register, instead of
// asking for the block's rank again on the way to each product.
template <class T>
HOPKERN_DEVICE T& held(T& object) {
  const uint32_t address = gpu::uniform(static_cast<int>(gpu::shared_address(&object)));
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// What multiplies each of a thread's FP8 products: nothing, or a scale for each row and part.
struct NoScale {
  HOPKERN_DEVICE float operator[](int /*i*/) const { return 1.0F; }
};

struct BlockScale {
  HOPKERN_DEVICE float operator[](int i) const { return values[i / 2 % 4]; }

  float values[4];
};

// The operands of one block of K, in wgmma's order.
template <class Scale = NoScale>
struct Block {
  StagedRows first;
  StagedRows second;
  Scale scale;
};

// The pass-th 64 rows from `rows` on.
HOPKERN_DEVICE StagedRows in_pass(StagedRows rows, int pass) {
  return {rows.address + pass * kGroupRows * kBlockBytes / 16};
}

// ---- 16 bits, and FP8 with coarse sums

// `when_issued` runs once the last product is on its way.
template <class T, int kN, int kPasses, class Reader, class Callback>
HOPKERN_DEVICE void accumulate_16_bit(sm90::Accumulator<kN> (&sums)[kPasses], Reader& reader,
                                      Callback when_issued) {
  if (reader.left() == 0) return;
#pragma unroll
  for (auto& sum : sums) sm90::pin_tile(sum);
  bool holds_stage = false;
#pragma unroll 1
  do {
    const auto block = reader.fetch();
    sm90::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        sm90::wgmma<T, kN, false, false>(sums[pass].values,  // S += A Bᵀ    [64, kN]
                                         in_pass(block.first, pass).descriptor(step),
                                         block.second.descriptor(step), true);
      }
    }
    sm90::wgmma_commit();
    sm90::wgmma_wait<1>();
    if (holds_stage) reader.release();
    holds_stage = true;
  } while (reader.left() > 0);
  when_issued();
  reader.near_end();
  sm90::wgmma_wait<0>();
#pragma unroll
  for (auto& sum : sums) sm90::pin_tile(sum);
  reader.release();
}

// ---- FP8

// The block scales of a thread's sums, block after block. Four neighbouring lanes need the same
// four: those of their two rows, and of the weight's two parts. Each loads one, a block ahead.
class BlockScales {
 public:
  BlockScales() = default;

  HOPKERN_DEVICE BlockScales(const BlockScaling& scaling, const Tiling& tiling, bool gated, int row,
                             int channel, int block) {
    const int which = gpu::lane_index() % 2;
    const bool of_x = gpu::lane_index() % 4 < 2;
    const Scales& scales = of_x ? scaling.input : scaling.weights[which];
    const int own = output_channel(lesser(channel, tiling.channels - 1), gated);
    const int index =
        of_x ? lesser(row + 8 * which, tiling.rows - 1) : (own + scaling.offsets[which]) / kBlock;
    place_ = scales.at(index, block);
    stride_ = scales.block_stride;
    if (tiling.blocks > 0 && place_ != nullptr) value_ = *place_;
  }

  // `more` says whether another block follows.
  HOPKERN_DEVICE BlockScale next(bool more) {
    const auto of_lane = [&](int lane) { return __shfl_sync(gpu::kAllLanes, value_, lane, 4); };
    const float rows[2]{of_lane(0), of_lane(1)};
    const float parts[2]{of_lane(2), of_lane(3)};
    place_ += stride_;
    gpu::order_accesses();  // or the load needs a second register, and the copy from it waits
    if (more && place_ != nullptr) value_ = *place_;
    return {{rows[0] * parts[0], rows[1] * parts[0], rows[0] * parts[1], rows[1] * parts[1]}};
  }

 private:
  const float* place_;
  int64_t stride_;
  float value_ = 1.0F;
};

// Starts part = first * second^T over kCount steps.
template <int kCount, int kN, class Scale>
HOPKERN_DEVICE void start_product(sm90::Accumulator<kN>& part, const Block<Scale>& block,
                                  int from = 0) {
  sm90::begin_products(part);
#pragma unroll
  for (int step = from; step < from + kCount; ++step) {
    sm90::wgmma<gpu::Float8, kN, false, false>(part.values, block.first.descriptor(step),
                                               block.second.descriptor(step), step > from);
  }
  sm90::wgmma_commit();
}

template <int kN, class Scale>
HOPKERN_DEVICE void promote(sm90::Accumulator<kN>& sum, const sm90::Accumulator<kN>& part,
                            const Scale& scale) {
#pragma unroll
  for (int i = 0; i < sum.kSize; ++i) sum[i] = fmaf(part[i], scale[i], sum[i]);
}

// Adds one block to `sum`, with kFine after every step. `part` is scratch. `when_read` runs as soon
// as the operands' shared memory is free.
template <bool kFine, int kN, class Scale, class Callback>
HOPKERN_DEVICE void accumulate_block(sm90::Accumulator<kN>& sum, sm90::Accumulator<kN>& part,
                                     Block<Scale> block, Callback when_read) {
  constexpr int kInterval = kFine ? 1 : kSteps;
  start_product<kInterval>(part, block);  // P = A Bᵀ    [64, kN]
#pragma unroll
  for (int step = kInterval; step <= kSteps; step += kInterval) {
    sm90::finish_products(part);
    if (step == kSteps) when_read();
    promote(sum, part, block.scale);  // S += bx bw P
    if (step < kSteps) start_product<kInterval>(part, block, step);
  }
}

// All the blocks that `reader` has left, one product at a time.
template <bool kFine, int kN, class Reader>
HOPKERN_DEVICE void accumulate_in_turn(sm90::Accumulator<kN>& sum, Reader& reader) {
  sm90::Accumulator<kN> part;
  part.fill(0.0F);
#pragma unroll 1
  while (reader.left() > 0) {
    if (reader.left() == 1) reader.near_end();
    accumulate_block<kFine>(sum, part, reader.fetch(), [&] { reader.release(); });
  }
}

// The same bits as without kFine. Each product runs while the one before is promoted.
template <int kN, class Reader>
HOPKERN_DEVICE void accumulate_overlapped(sm90::Accumulator<kN>& sum, Reader& reader) {
  struct InFlight {
    decltype(reader.fetch()) block;
    sm90::Accumulator<kN> part;
  };
  const auto follow = [&](InFlight& previous, InFlight& next) {
    next.block = reader.fetch();
    start_product<kSteps>(next.part, next.block);  // P = A Bᵀ    [64, kN]
    sm90::finish_products<1>(previous.part);
    reader.release();
    promote(sum, previous.part, previous.block.scale);  // S += bx bw P
  };
  const auto finish = [&](InFlight& last) {
    reader.near_end();
    sm90::finish_products(last.part);
    reader.release();
    promote(sum, last.part, last.block.scale);
  };
  if (reader.left() == 0) return;
  InFlight even;
  InFlight odd;
  even.part.fill(0.0F);
  odd.part.fill(0.0F);
  even.block = reader.fetch();
  start_product<kSteps>(even.part, even.block);
#pragma unroll 1
  while (reader.left() >= 2) {
    follow(even, odd);
    follow(odd, even);
  }
  if (reader.left() == 0) return finish(even);
  follow(even, odd);
  finish(odd);
}

}  // namespace hopkern::gemm
