// The product over one block of K, promoted to fp32.
#pragma once

#include "ops/fp8_linear/quantize.cuh"
#include "sm90/tile.cuh"

namespace hopkern::fp8 {

inline constexpr int kStep = 32;  // of K in one wgmma
inline constexpr int kSteps = kBlock / kStep;

template <class T, int kRows>
using BlockTile = sm90::SharedTile<T, kRows, kBlock>;

// The tensor cores keep 14 bits of a sum and truncate the rest. Over a block, that stays far below
// bf16's rounding. It is above fp16's when x has outliers or the products have one sign.
template <class Out>
inline constexpr int kStepsPerPromotion = std::is_same_v<Out, sm90::Half> ? 1 : kSteps;

// 64 rows of FP8, which wgmma reads from shared memory.
template <class Tile>
struct StoredRows {
  Tile& tile;
  int first;

  template <int kN, class Weights>
  HOPKERN_DEVICE void multiply(sm90::Accumulator<kN>& part, Weights weights, int step,
                               bool accumulate) {
    if (!accumulate) sm90::begin_products(part);
    sm90::wgmma<sm90::Float8, kN, false, false>(part.values, tile.operand(first).descriptor(step),
                                                weights.descriptor(step), accumulate);
  }
};

// The tile's row that stands in row `row` of the product, when x is quantized in registers. A half
// warp reads 32 bytes of four rows at once, and under the swizzle only alternate rows miss each
// other's banks.
HOPKERN_DEVICE int interleaved_row(int row) { return row / 8 * 8 + row % 4 * 2 + row / 4 % 2; }

// 64 rows of 16-bit values, quantized on their way into wgmma's registers.
template <class Tile>
struct QuantizedRows {
  Tile& tile;
  int row;            // this thread's upper one
  float2 multiplier;  // for that row, and for the one 8 below
  sm90::Fragment<sm90::Float8, kBlock> fragment;

  template <int kN, class Weights>
  HOPKERN_DEVICE void multiply(sm90::Accumulator<kN>& part, Weights weights, int step,
                               bool accumulate) {
    using T = typename Tile::Element;
    uint32_t* registers = &fragment.values[4 * step];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The swizzle repeats every 8 rows and in each panel, so four addresses serve all 16 loads.
      const int column = step % 2 * kStep + i / 2 * 16 + static_cast<int>(threadIdx.x % 4) * 4;
      const T* from =
          tile.at(row, column) + (step / 2 * Tile::kRows + i % 2 * 8) * Tile::kPanelColumns;
      const uint2 four = *reinterpret_cast<const uint2*>(from);
      registers[i] = quantize(sm90::unpack<T>(four.x), sm90::unpack<T>(four.y),
                              i % 2 == 0 ? multiplier.x : multiplier.y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sm90::pin(registers[i]);
    if (!accumulate) sm90::pin_tile(part);
    sm90::wgmma_begin();
    sm90::wgmma<sm90::Float8, kN, false>(part.values, registers, weights.descriptor(step),
                                         accumulate);
  }
};

// sum += scale * rows * weights^T, with a scale for each of the thread's two rows. `part` is
// scratch. `when_read` runs as soon as the operands' shared memory is free.
template <class Out, int kN, class Rows, class Weights, class Callback>
HOPKERN_DEVICE void accumulate_block(sm90::Accumulator<kN>& sum, sm90::Accumulator<kN>& part,
                                     Rows rows, Weights weights, float2 scale, Callback when_read) {
  constexpr int kInterval = kStepsPerPromotion<Out>;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    rows.multiply(part, weights, step, step % kInterval > 0);
    if ((step + 1) % kInterval != 0) continue;
    sm90::wgmma_commit();
    sm90::finish_products(part);
    if (step == kSteps - 1) when_read();
#pragma unroll
    for (int i = 0; i < sum.kSize; ++i) {
      sum[i] = fmaf(part[i], sum.half(i) == 0 ? scale.x : scale.y, sum[i]);
    }
  }
}

// The scales of a thread's two rows in a tile, block after block. Loads run one block ahead.
class BlockScales {
 public:
  BlockScales() = default;

  HOPKERN_DEVICE BlockScales(const ScalePair& scales, const Extents& extents, int row, int channel,
                             int block)
      : upper_{scales.input.at(lesser(row, extents.rows - 1), block)},
        lower_{scales.input.at(lesser(row + 8, extents.rows - 1), block)},
        weight_{scales.weight.at(lesser(channel, extents.channels - 1) / kBlock, block)} {
    load(scales, extents.depth > 0);
  }

  // `more` says whether another block follows.
  HOPKERN_DEVICE float2 next(const ScalePair& scales, bool more) {
    const float2 scale{upper_.value * weight_.value, lower_.value * weight_.value};
    upper_.place += scales.input.block_stride;
    lower_.place += scales.input.block_stride;
    weight_.place += scales.weight.block_stride;
    load(scales, more);
    return scale;
  }

 private:
  struct Reader {
    const float* place;
    float value = 1.0F;
  };

  HOPKERN_DEVICE void load(const ScalePair& scales, bool exists) {
    if (exists && scales.input.data != nullptr) {
      upper_.value = *upper_.place;
      lower_.value = *lower_.place;
    }
    if (exists && scales.weight.data != nullptr) weight_.value = *weight_.place;
  }

  Reader upper_;
  Reader lower_;
  Reader weight_;
};

}  // namespace hopkern::fp8
