// The warpgroups that make h, multiply, and write the results.
//
// A panel's product has every slice of the weights with every slice of h. Only those that match
// count, so a result is a sum along that diagonal, and over both warpgroups.
#pragma once

#include "arch/sm90/tile.cuh"
#include "ops/project/sm90/input.cuh"

namespace hopkern::projection {

template <class T, bool kFp8, int kColumns>
class Consumer {
 public:
  HOPKERN_DEVICE Consumer(const Params& p, const Block& block)
      : p_(p),
        block_(block),
        input_(p, block),
        warpgroup_(warpgroup_index()),
        step_(warpgroup_),
        stage_(warpgroup_) {}

  HOPKERN_DEVICE void run() {
    release_next_grid();
    begin_tile(0);
    input_.start();
    wait_for_previous_grid();
    load_residual();
    input_.make();
    if (p_.jobs.count > 0) named_arrive(kInputMade, all_but_producer());
    for (int tile = 0;;) {
      Sums sums;
      multiply(sums, tile);
      if (tile > 0) named_sync(kSumsRead, all_but_producer());
      put(sums);
      named_sync(kSumsWritten, all_but_producer());
      finish();
      if (++tile == block_.tiles) return;
      begin_tile(tile);
      load_residual();
    }
  }

 private:
  using Element = std::conditional_t<kFp8, Float8, T>;
  using Panel = SharedTile<Element, kLines, kLineBytes / sizeof(Element)>;
  static constexpr int kTerms = Input<T, kFp8, kColumns>::kTerms;
  // In FP8 the two terms, which are neighbours, have been added.
  using Sums = Accumulator<kColumns / kTerms>;

  // Of the tile's outputs, this thread has one channel, for every `row_step()`th row.
  HOPKERN_DEVICE int own_channel() const {
    return static_cast<int>(threadIdx.x) & ((1 << p_.output_shift) - 1);
  }
  HOPKERN_DEVICE int own_row() const { return static_cast<int>(threadIdx.x) >> p_.output_shift; }
  HOPKERN_DEVICE int row_step() const { return kConsumerThreads >> p_.output_shift; }

  HOPKERN_DEVICE void begin_tile(int tile) {
    const Channel channel(p_, block_, tile, own_channel());
    const bool writes = channel.exists && own_row() < block_.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Part& part = p_.parts[block_.part + (p_.is_swiglu ? half : 0)];
      biases_[half] = writes && part.bias.data ? element<T>(part.bias, channel.index) : 0;
      if constexpr (kFp8) {
        scales_[half] =
            part.has_block_scales ? 1 : part.scale[channel.index * part.scale_strides[0]];
        if (part.has_block_scales) prefetch_line(block_scales(part, channel.index));
      }
    }
    // Opaque, so that it is worked out here, ahead of the wait.
    const int row = block_.first_row + own_row();
    place_ = static_cast<int>(
        opaque(writes ? row * p_.width + p_.parts[block_.part].first_channel + channel.index : -1));
  }

  // With few rows it is on its way early.
  HOPKERN_DEVICE void load_residual() {
    if (kColumns == kFewColumns && p_.residual && place_ >= 0) residual_ = p_.residual[place_];
  }

  HOPKERN_DEVICE static const float* block_scales(const Part& part, int channel) {
    return part.scale + channel / ProjectArgs::kScaleBlock * part.scale_strides[0];
  }

  HOPKERN_DEVICE void multiply(Sums& sums, int tile) {
    sums.fill(0);
#pragma unroll 1
    for (; step_ < p_.steps[kFp8]; step_ += kConsumers) {
      if constexpr (kFp8) {
        float scales[kPanels][2];
        load_block_scales(scales, tile);
        Accumulator<kColumns> products[kPanels];
        multiply_stage(products[0], products[1], false);
        promote(sums, products, scales);
      } else {
        multiply_stage(sums, sums, true);
      }
      empty_barrier(p_, stage_).arrive();
      stage_ += kConsumers;
      if (stage_ >= p_.plan.stages) stage_ = warpgroup_, parity_ ^= 1;
    }
    step_ -= p_.steps[kFp8];
  }

  // Each panel's product with h.    [64, 128 bytes] x [128 bytes, columns]
  HOPKERN_DEVICE void multiply_stage(Accumulator<kColumns>& first, Accumulator<kColumns>& second,
                                     bool accumulates) {
    Panel* const panels = shared_at<Panel>(uniform(stage_) * kStageBytes);
    const int step = uniform(step_);
    full_barrier(p_, stage_).wait(parity_);
    begin_products(first, second);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint64_t h = input_.descriptor(kPanels * step + panel);
#pragma unroll
      for (int i = 0; i < kLineBytes / 32; ++i) {
        wgmma<Element, kColumns, false, false>(
            (panel == 0 ? first : second).values, panels[panel].operand().descriptor(i),
            h + i * input_.descriptor_step(), accumulates || i > 0);
      }
    }
    wgmma_commit();
    finish_products(first, second);
  }

  // For each panel, those of this thread's two lines.
  HOPKERN_DEVICE void load_block_scales(float (&scales)[kPanels][2], int tile) const {
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) scales[i / 2][i % 2] = 1;
    if (!p_.parts[block_.part].has_block_scales) return;
    const int shift = p_.output_shift + p_.is_swiglu,
              last = (p_.chunks * kChannels - 1) / ProjectArgs::kScaleBlock;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = Sums::row(2 * half);
      const Channel channel(p_, block_, tile, line & (p_.plan.tile_channels - 1));
      const Part& part = p_.parts[channel.part];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int k_block = (kPanels * step_ + panel) * p_.plan.slices + (line >> shift);
        scales[panel][half] =
            block_scales(part, channel.index)[lesser(k_block, last) * part.scale_strides[1]];
      }
    }
  }

  HOPKERN_DEVICE void promote(Sums& sums, const Accumulator<kColumns> (&products)[kPanels],
                              const float (&scales)[kPanels][2]) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float* factors = input_.factors(kPanels * step_ + panel);
#pragma unroll
      for (int i = 0; i < Sums::kSize; ++i) {
        sums[i] += scales[panel][i % 2] * factors[column_of(i)] *
                   (products[panel][2 * i] + products[panel][2 * i + 1]);
      }
    }
  }

  HOPKERN_DEVICE static int column_of(int i) {
    return Accumulator<kColumns>::column(kTerms * i) / kTerms;
  }

  HOPKERN_DEVICE int used_columns() const { return p_.plan.slices * p_.plan.block_rows; }

  // As [column, warpgroup, line].
  HOPKERN_DEVICE void put(const Sums& sums) const {
    float* const first = shared_at<float>(p_.plan.offsets.sums) + column_of(0) * kSumPitch +
                         warpgroup_ * kLines + Sums::row(0);
    const int columns = used_columns() - column_of(0);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) {
      const int column = Accumulator<kColumns>::column_step(kTerms * i) / kTerms;
      if (column < columns)
        first[column * kSumPitch + 8 * Accumulator<kColumns>::half(kTerms * i)] = sums[i];
    }
  }

  // Before the gain, for kBatch rows.
  template <int kSlices, int kBatch>
  HOPKERN_DEVICE void add_up(float (&y)[kBatch], const int (&rows)[kBatch], int half) const {
    const int channel = own_channel() + (half << p_.output_shift);
    const int step = p_.plan.block_rows * kSumPitch + kLines / kSlices;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* first = shared_at<float>(p_.plan.offsets.sums) + rows[i] * kSumPitch + channel;
      y[i] = first[0] + first[kLines];
#pragma unroll
      for (int slice = 1; slice < kSlices; ++slice)
        y[i] += first[slice * step] + first[slice * step + kLines];
      y[i] *= kFp8 ? scales_[half] : input_.unit();
    }
    if (p_.jobs.count == 0) return;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      y[i] += shared_at<float>(p_.plan.offsets.adapted)[rows[i] * (kLines / kSlices) + channel];
  }

  // All of this thread's rows at once, so that their latencies overlap.
  template <int kSlices>
  HOPKERN_DEVICE void finish() const {
    constexpr int kRows = kColumns == kFewColumns ? kFewRows : kColumns / kTerms / kSlices;
    constexpr int kEach = ceil_div(kRows, kConsumerThreads / kLines * kSlices);
    const int stride = row_step() * p_.width;
    const auto exists = [&](int i) { return i == 0 || own_row() + i * row_step() < block_.rows; };
    int rows[kEach];
    uint32_t residuals[kEach];
    float y[kEach], gains[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      rows[i] = exists(i) ? own_row() + i * row_step() : own_row();
      const bool is_late = kColumns != kFewColumns && p_.residual && exists(i);
      residuals[i] = is_late ? p_.residual[place_ + i * stride] : residual_;
    }
    add_up<kSlices>(y, rows, 0);
    input_.find_gains(gains, rows);
#pragma unroll
    for (int i = 0; i < kEach; ++i) y[i] = fmaf(y[i], gains[i], biases_[0]);
    if (p_.is_swiglu) {
      float values[kEach];
      add_up<kSlices>(values, rows, 1);
#pragma unroll
      for (int i = 0; i < kEach; ++i) y[i] = silu(y[i]) * fmaf(values[i], gains[i], biases_[1]);
    }
    const auto write = [&]<class Out>(Out* out) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const auto value = static_cast<Out>(y[i] + unpack<T>(residuals[i]).x);
        if (exists(i)) out[place_ + i * stride] = value;
      }
    };
    p_.is_fp32_out ? write(static_cast<float*>(p_.out)) : write(static_cast<T*>(p_.out));
  }

  HOPKERN_DEVICE void finish() const {
    if (place_ < 0) return;
    if (p_.plan.slices <= 2) return p_.plan.slices == 1 ? finish<1>() : finish<2>();
    p_.plan.slices == 4 ? finish<4>() : finish<kMostSlices>();
  }

  const Params& p_;
  Block block_;
  Input<T, kFp8, kColumns> input_;
  int warpgroup_;
  int step_, stage_, parity_ = 0;  // of the next one that this warpgroup takes
  // For the present tile. The second of each is for SwiGLU's value.
  float biases_[2]{}, scales_[2]{};
  int place_ = 0;  // in `out`, of this thread's first result, or -1
  uint32_t residual_ = 0;
};

}  // namespace hopkern::projection
