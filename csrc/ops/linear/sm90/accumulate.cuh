// The product over one block b of 128 values along K, promoted to fp32:
//   y[m, n] = activation(sx[m] sw[n] Σ_b bx[m, b] bw[n / 128, b] (x[m, b] · w[n, b]) + bias[n])
// sx and sw, the scales per tensor, token or channel, belong to the epilogue.
#pragma once

#include "arch/sm90/tile.cuh"
#include "ops/linear/sm90/quantize.cuh"

namespace hopkern::gemm {

inline constexpr int kStep = 32;  // of K in one wgmma
inline constexpr int kSteps = kBlock / kStep;

template <class T, int kRows>
using BlockTile = sm90::SharedTile<T, kRows, kBlock>;

// The tensor cores keep 14 bits of a sum and truncate the rest. Over a block, that stays far below
// bf16's rounding. It is above fp16's when x has outliers or the products have one sign.
template <class Out>
inline constexpr int kStepsPerPromotion = std::is_same_v<Out, gpu::Half> ? 1 : kSteps;

// The tile's row that stands in row `row` of the product, when x is quantized in registers. A half
// warp reads 32 bytes of four rows at once, and under the swizzle only alternate rows miss each
// other's banks.
HOPKERN_DEVICE int interleaved_row(int row) { return row / 8 * 8 + row % 4 * 2 + row / 4 % 2; }

using QuantizedRows = sm90::Fragment<gpu::Float8, kBlock>;

// Fills the registers of one of the thread's two rows. `row` is the upper one's place in the tile.
template <int kHalf, class Tile>
HOPKERN_DEVICE void quantize_row(QuantizedRows& rows, Tile& tile, int row, float multiplier) {
  using T = typename Tile::Element;
#pragma unroll
  for (int i = 0; i < QuantizedRows::kSize / 2; ++i) {
    // The swizzle repeats every 8 rows and in each panel, so four addresses serve all 16 loads.
    const int column = i % 4 * 16 + static_cast<int>(threadIdx.x % 4) * 4;
    const T* from = tile.at(row, column) + (i / 4 * Tile::kRows + kHalf * 8) * Tile::kPanelColumns;
    const uint2 four = *reinterpret_cast<const uint2*>(from);
    rows.values[2 * i + kHalf] =
        quantize(gpu::unpack<T>(four.x), gpu::unpack<T>(four.y), multiplier);
  }
}

// Starts part = rows * weights^T over kCount steps. `rows` is in shared memory or in registers.
template <int kCount, int kN, class Rows, class Weights>
HOPKERN_DEVICE void start_product(sm90::Accumulator<kN>& part, Rows& rows, Weights weights,
                                  int first = 0) {
  constexpr bool kInRegisters = std::is_same_v<Rows, QuantizedRows>;
  if constexpr (kInRegisters) sm90::pin_tile(rows);
  sm90::wgmma_begin();
#pragma unroll
  for (int step = first; step < first + kCount; ++step) {
    if constexpr (kInRegisters) {
      sm90::wgmma<gpu::Float8, kN, false>(part.values, &rows.values[4 * step],
                                          weights.descriptor(step), step > first);
    } else {
      sm90::wgmma<gpu::Float8, kN, false, false>(part.values, rows.descriptor(step),
                                                 weights.descriptor(step), step > first);
    }
  }
  sm90::wgmma_commit();
}

// There is a scale for each of the thread's two rows.
template <int kN>
HOPKERN_DEVICE void promote(sm90::Accumulator<kN>& sum, const sm90::Accumulator<kN>& part,
                            float2 scale) {
#pragma unroll
  for (int i = 0; i < sum.kSize; ++i) {
    sum[i] = fmaf(part[i], sum.half(i) == 0 ? scale.x : scale.y, sum[i]);
  }
}

// sum += scale * rows * weights^T over a block. `part` is scratch. `when_read` runs as soon as the
// operands' shared memory is free.
template <class Out, int kN, class Rows, class Weights, class Callback>
HOPKERN_DEVICE void accumulate_block(sm90::Accumulator<kN>& sum, sm90::Accumulator<kN>& part,
                                     Rows rows, Weights weights, float2 scale, Callback when_read) {
  constexpr int kInterval = kStepsPerPromotion<Out>;
#pragma unroll
  for (int step = 0; step < kSteps; step += kInterval) {
    sm90::pin_tile(part);
    start_product<kInterval>(part, rows, weights, step);  // P = X Wᵀ    [64, kN]
    sm90::finish_products(part);
    if (step + kInterval == kSteps) when_read();
    promote(sum, part, scale);  // S += bx bw P
  }
}

// The operands of one block of K.
template <class Rows, class Weights>
struct Block {
  Rows rows;
  Weights weights;
  float2 scale;
};

template <class Rows, class Weights>
Block(Rows, Weights, float2) -> Block<Rows, Weights>;

// The same bits as accumulate_block gives for bf16, over all the blocks that `reader` has left.
// Each product runs while the next block is fetched and the last is promoted.
template <int kN, class Reader>
HOPKERN_DEVICE void accumulate_overlapped(sm90::Accumulator<kN>& sum, Reader& reader) {
  struct InFlight {
    decltype(reader.fetch()) block;
    sm90::Accumulator<kN> part;

    HOPKERN_DEVICE void start(Reader& reader) {
      block = reader.fetch();
      sm90::pin_tile(part);
      start_product<kSteps>(part, block.rows, block.weights);  // P = X Wᵀ    [64, kN]
    }

    HOPKERN_DEVICE void finish(Reader& reader, sm90::Accumulator<kN>& sum, bool last) {
      last ? sm90::finish_products<0>(part) : sm90::finish_products<1>(part);
      reader.release();
      promote(sum, part, block.scale);  // S += bx bw P
    }
  };
  if (reader.left() == 0) return;
  InFlight even;
  InFlight odd;
  even.part.fill(0.0F);
  odd.part.fill(0.0F);
  even.start(reader);
#pragma unroll 1
  while (reader.left() >= 2) {
    odd.start(reader);
    even.finish(reader, sum, false);
    even.start(reader);
    odd.finish(reader, sum, false);
  }
  if (reader.left() == 1) {
    odd.start(reader);
    even.finish(reader, sum, false);
    odd.finish(reader, sum, true);
  } else {
    even.finish(reader, sum, true);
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

}  // namespace hopkern::gemm
