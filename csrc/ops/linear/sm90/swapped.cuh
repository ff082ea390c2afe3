// Persistent tiles with the weight as wgmma's first operand. That comes in 64s and the second in
// 8s, so a tile can fit any number of x's rows. The sums are transposed: a thread holds two
// channels, 8 apart, and of each a pair of rows in every 8.
#pragma once

#include "ops/linear/sm90/persistent.cuh"

namespace hopkern::gemm::persistent {

// A group's output in shared memory: [rows, 64 channels], or 32 after SwiGLU, swizzled.
class Slot {
 public:
  HOPKERN_DEVICE Slot(const Params& params, unsigned char* bytes)
      : params_(params),
        bytes_(bytes),
        pitch_(kGroupRows * params.element_bytes >> params.output.gated()) {}

  // Adds the residual that lies in the slot, and takes its place.
  template <class T, bool kPlain = false, int kWidth>
  HOPKERN_DEVICE void write_16_bit(Accumulator<kWidth>& sum, int count) {
    // The upper channels are matrices 0 and 2. After SwiGLU the lower ones hold nothing, and go to
    // the half of the slot that is then unused.
    const int lower = lane_index() / 8 % 2;
    unsigned char* first = at(lane_index() / 16 * 8 + lane_index() % 8,
                              2 * (first_channel() + (params_.output.gated() ? 0 : 8 * lower)));
    if (params_.output.gated()) first += lower * (params_.layout.slot_bytes / 2);
    if (!kPlain && params_.residual_bytes > 0) {
      for_each_register<kWidth / 2, 8, 32>(count, [&](int i) {
        uint32_t pairs[4];
        load_matrices<true>(pairs, i < count ? first + 2 * i * pitch_ : first);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sum[i + 2 * j] += unpack<T>(pairs[j]).x;
          sum[i + 2 * j + 1] += unpack<T>(pairs[j]).y;
        }
      });
    }
    for_each_register<kWidth / 2, 8, 32>(count, [&](int i) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = pack<T>(sum[i + 2 * j], sum[i + 2 * j + 1]);
      if (i < count) store_matrices<true>(first + 2 * i * pitch_, pairs);
    });
  }

  template <int kWidth>
  HOPKERN_DEVICE void write_fp8(const Accumulator<kWidth>& sum, int count) {
    if (params_.output.gated()) return write_upper_fp8(sum, count);
    // Lanes trade their channels for two neighbours, which then move as one value of 16 bits. Rows
    // past the tile's go to the half of the slot that FP8 leaves unused.
    unsigned char* first = at(lane_index(), first_channel());
    const int source = lane_index() / 4 % 4 * 8 + lane_index() % 4;
    const uint32_t bytes = lane_index() < kWarp / 2 ? 0x5140 : 0x7362;
    for_each_register<kWidth / 2, 16, 16>(count, [&](int i) {
      uint32_t pairs[4]{};
#pragma unroll
      for (int j = 0, k = i; j < 4 && k < kWidth / 2; ++j, k += 4) {
        const uint32_t own = to_fp8(sum[k], sum[k + 1]) | uint32_t{to_fp8(sum[k + 2], sum[k + 3])}
                                                              << 16;
        pairs[j] = __byte_perm(__shfl_sync(kAllLanes, own, source),
                               __shfl_sync(kAllLanes, own, source + 4), bytes);
      }
      store_matrices<true>(first + 2 * i * pitch_, pairs);
    });
  }

 private:
  // After SwiGLU, a thread's lower channel holds nothing.
  template <int kWidth>
  HOPKERN_DEVICE void write_upper_fp8(const Accumulator<kWidth>& sum, int count) {
    unsigned char* first = at(sum.column(0), first_channel() + lane_index() / 4);
    for_each_register<kWidth / 2, 4, 8>(count, [&](int i) {
      const uint16_t two = to_fp8(sum[i], sum[i + 1]);
      unsigned char* place = first + sum.column_step(i) * pitch_;
      place[0] = static_cast<unsigned char>(two);
      place[pitch_] = static_cast<unsigned char>(two >> 8);
    });
  }

  // This warp's.
  HOPKERN_DEVICE int first_channel() const {
    return static_cast<int>(threadIdx.x % kWarpgroup / kWarp) * 16 >> params_.output.gated();
  }

  // The swizzle repeats every 8 rows.
  HOPKERN_DEVICE unsigned char* at(int row, int byte) const {
    const int plain = row * pitch_ + byte;
    return bytes_ + (plain ^ (plain >> 3 & (pitch_ - 16)));
  }

  const Params& params_;
  unsigned char* bytes_;
  int pitch_;
};

// In fp32, eight lanes fill a sector without help. `channel` is the thread's upper one. It has
// kLoads of the residual in flight.
template <int kLoads, int kWidth>
HOPKERN_DEVICE void write_fp32(const Params& params, Accumulator<kWidth>& sum, int count,
                               int first_row, int channel) {
  const Output& output = params.output;
  const Tiling& tiling = params.tiling;
  const int row = first_row + sum.column(0);
  const int rows = lesser(tiling.tile_rows, tiling.rows - first_row) - sum.column(0);
  const int room[2]{output_channel(channel, output.gated()) < params.factors.width ? rows : 0,
                    channel + 8 < tiling.channels && !output.gated() ? rows : 0};
  // Calls visit(sum, its place, whether it is part of the output).
  const auto for_each = [&](auto* matrix, int64_t stride, auto visit) {
    auto* place = matrix + row * stride + output_channel(channel, output.gated());
    for_each_register<kWidth / 2, 4, kLoads>(count, [&](int i) {
#pragma unroll
      for (int j = i; j < i + 4; ++j) {
        visit(sum[j], place + j % 2 * stride + 8 * sum.half(j),
              sum.column_step(j) < room[sum.half(j)]);
      }
      place += 8 * stride;
    });
  };
  if (output.residual != nullptr) {
    for_each(static_cast<const float*>(output.residual), output.residual_stride,
             [](float& value, const float* place, bool exists) { value += exists ? *place : 0; });
  }
  for_each(static_cast<float*>(output.data), output.stride,
           [](float value, float* place, bool exists) {
             if (exists) *place = value;
           });
}

// The tile's width is chosen at run time: each has a main loop of its own, and all share the rest.
template <bool kFp8, int kConsumers, int kTilePasses, bool kCoarseSums>
struct Swapped {
  static constexpr bool kSwapped = true;
  static constexpr int kWarpgroups = kConsumers;
  static constexpr int kPasses = kTilePasses;
  static constexpr bool kCoarse = kCoarseSums;
  static constexpr bool kPromotes = kFp8 && !kCoarse;
  static constexpr bool kPingPongs = !kPromotes && kWarpgroups == 2;
  static constexpr bool kHasSpare = !kPromotes && kWarpgroups == 3;  // where a tile needs two
  static constexpr Widths kOwnWidths = swapped_widths(kPromotes, kWarpgroups, kPasses);
  static constexpr Widths kWidths{kHasSpare ? swapped_widths(false, 2, 1).least : kOwnWidths.least,
                                  kOwnWidths.most, kOwnWidths.fine};
  static constexpr int kMostWidth = kWidths.most;
  using Tables =
      EpilogueTables<kMostWidth, kWarpgroups * kPasses * kGroupRows, kFp8, kPingPongs || kHasSpare>;
  using Sums = Accumulator<kMostWidth>;

  HOPKERN_DEVICE static int table_size(const Tiling& tiling) {
    return greater(tiling.tile_channels, kFp8 ? tiling.tile_rows : 0);
  }

  template <class Visit>
  HOPKERN_DEVICE static void for_each_box(const Params& params, unsigned char* slot,
                                          const Tile& tile, int group, Visit visit) {
    visit(slot, (tile.channel + group * kGroupRows) >> params.output.gated(), tile.row);
  }

  // By halves, since each jump past a main loop may miss the instruction caches.
  template <int kLow = kWidths.least, int kHigh = kMostWidth, class Visit>
  HOPKERN_DEVICE static bool with_width(int rows, Visit visit) {
    if constexpr (kLow == kHigh) {
      return visit(std::integral_constant<int, kLow>{});
    } else {
      constexpr int kMiddle = Widths(kWidths).middle(kLow, kHigh);
      return rows <= kMiddle ? with_width<kLow, kMiddle>(rows, visit)
                             : with_width<Widths(kWidths).after(kMiddle), kHigh>(rows, visit);
    }
  }

  // Returns whether it has written the tile too.
  template <int kWidth>
  HOPKERN_DEVICE static bool sum_blocks(const Params& params, Shared<Swapped>& shared,
                                        Reader<Swapped>& reader, const Tile& tile, int warpgroup,
                                        Sums (&wide)[kPasses]) {
    Accumulator<kWidth> sums[kPasses];
#pragma unroll
    for (auto& sum : sums) sum.fill(0.0F);
    if constexpr (!kPromotes) {
      // Ping-pong: this warpgroup's products run while the other one does its epilogue.
      const bool ping_pong = kPingPongs && params.ping_pong;
      if (ping_pong && tile.turn > 0) named_sync(1 + warpgroup, 2 * kWarpgroup);
      const auto accumulate = [&]<class T>(T) {
        accumulate_16_bit<T>(sums, reader, [&] {
          if (ping_pong && !tile.is_last) named_arrive(2 - warpgroup, 2 * kWarpgroup);
        });
      };
      if constexpr (kFp8) {
        accumulate(gpu::Float8{});
      } else {
        with_16_bit_type(params.dtype, accumulate);
      }
    } else if constexpr (kWarpgroups == 1 || (kWarpgroups == 2 && kWidth <= 128)) {
      accumulate_overlapped(sums[0], reader);  // these have the registers for two products
      // They also serve the shortest launches, where jumps through cold code would show.
      if (params.output.is_plain()) {
        Accumulator<round_up(kWidth, 16)> sum;
        widen(sum, sums[0]);
        shared.epilogue.full[0].wait(tile.turn % 2);
        scale_and_add_bias(shared.tables, sum, sum.kSize, warpgroup * kGroupRows + sum.row(0));
        Slot(params, shared.slot(params, warpgroup)).write_16_bit<BFloat16, true>(sum, sum.kSize);
        fence_async_shared();
        shared.epilogue.empty[0].arrive();
        return true;
      }
    } else {
      accumulate_in_turn<false>(sums[0], reader);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) widen<!kPromotes>(wide[pass], sums[pass]);
    return false;
  }

  // Gives a function from i to sum i, scaled and with its bias. `channel` is the place of the
  // thread's upper one in the tables, and `row` that of the first.
  template <int kWidth>
  HOPKERN_DEVICE static auto with_bias(const Tables& tables, const Accumulator<kWidth>& sum,
                                       int channel, int row) {
    const float biases[2]{tables.biases[channel], tables.biases[channel + 8]};
    if constexpr (kFp8) {
      const float scales[2]{tables.weight_scales[channel], tables.weight_scales[channel + 8]};
      return [=, &tables, &sum](int i) {
        const float2 rows = two_at(&tables.row_scales[row + sum.column(i / 2 * 2)]);
        return fmaf(sum[i] * (i % 2 == 0 ? rows.x : rows.y), scales[sum.half(i)],
                    biases[sum.half(i)]);
      };
    } else {
      return [=, &sum](int i) { return sum[i] + biases[sum.half(i)]; };
    }
  }

  template <int kWidth>
  HOPKERN_DEVICE static void scale_and_add_bias(const Tables& tables, Accumulator<kWidth>& sum,
                                                int count, int channel, int row = 0) {
    const auto biased = with_bias(tables, sum, channel, row);
    for_each_register<kWidth / 2, 1, 32>(count, [&](int i) { sum[i] = biased(i); });
  }

  // All between the product and the residual.
  HOPKERN_DEVICE static void finish(const Output& output, const Tables& tables, Sums& sum,
                                    int count, int channel, int row, bool rehearses) {
    // Instructions come slowly while the operands are loading, so a rehearsal of all the activation
    // could outlast a tile. Each warp takes a quarter.
    const int first = rehearses ? count * (warp_index() % 4) / 4 : 0;
    const int end = rehearses ? count * (warp_index() % 4 + 1) / 4 : count;
    if (kCoarse && output.dtype == DType::kFloat8E4M3 && output.activation != Activation::kNone &&
        !output.gated()) {
      return activate_coarsely(sum, first, end, output.activation,
                               {tables.output_scales[channel], tables.output_scales[channel + 8]},
                               with_bias(tables, sum, channel, row));
    }
    scale_and_add_bias(tables, sum, count, channel, row);
    activate<2>(sum, end, output, first);
    if (output.scaled) [[unlikely]] {
      const float scales[2]{tables.output_scales[channel], tables.output_scales[channel + 8]};
      for_each_register<Sums::kSize, 1, 32>(count, [&](int i) { sum[i] *= scales[sum.half(i)]; });
    }
  }

  HOPKERN_DEVICE static void consume_tile(const Params& params, Shared<Swapped>& shared,
                                          Reader<Swapped>& reader, const Tile& tile,
                                          int warpgroup) {
    Sums sums[kPasses];
    const auto sum_all = [&](auto width) __attribute__((always_inline)) {
      return sum_blocks<decltype(width)::value>(params, shared, reader, tile, warpgroup, sums);
    };
    if (with_width(params.tiling.tile_rows, sum_all)) return;
    const Roles<Swapped> roles(params);
    const Output& output = params.output;
    const int count = params.tiling.tile_rows / 2;
    Sums& sum = sums[0];
    const bool rehearses = (kPingPongs || kHasSpare) && tile.is_rehearsal();
    if (!rehearses) {
      wait_for_previous_grid();  // No sooner, so that the main loop's code comes ahead of the
                                 // loads.
      shared.epilogue.full[roles.barrier(tile, 0)].wait(roles.parity(tile));
    }
    const bool second = roles.ping_pong && warpgroup == 1;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int channel = roles.group(warpgroup, pass) * kGroupRows + sum.row(0);
      finish(output, shared.tables, sum, count, channel + second * kPasses * kGroupRows,
             (second || rehearses) * kMostWidth, rehearses);
      if (kPingPongs && rehearses) return named_arrive(kRehearsed, kWarpgroup + kServers);
      if (pass > 0) {
        shared.epilogue.full[roles.barrier(tile, pass)].wait(roles.parity(tile));
      }
      Slot slot(params, shared.slot(params, roles.slot(warpgroup, pass)));
      if (output.dtype == DType::kBFloat16) {
        slot.write_16_bit<BFloat16>(sum, count);
      } else if (output.dtype == DType::kFloat8E4M3) {
        slot.write_fp8(sum, count);
      } else if constexpr (!kPromotes) {
        output.dtype == DType::kFloat16
            ? slot.write_16_bit<Half>(sum, count)
            : write_fp32<kPasses == 2       ? 16
                         : kWarpgroups == 3 ? 32
                                            : 48>(params, sum, count,
                                                  rehearses ? params.tiling.rows : tile.row,
                                                  tile.channel + channel);
      }
      if (rehearses) return;
      fence_async_shared();
      shared.epilogue.empty[roles.barrier(tile, pass)].arrive();
      sum = sums[kPasses - 1];
    }
  }
};

// A block with one tile has no later epilogue that would gain from the first's misses. So it takes
// the kernel for three warpgroups, and the spare one rehearses.
inline bool takes_three_warpgroups(const Call& call, const Product& product, const Plan& plan) {
  return plan.groups == 3 ||
         (plan.groups == 2 && !plan.ping_pong && plan.width <= swapped_widths(false, 3, 1).fine &&
          count_blocks(product.problem, plan) <= call.multiprocessors());
}

template <bool kFp8, int kWarpgroups, int kPasses, bool kCoarse = false>
void launch_swapped(const Call& call, const Product& product, const Plan& plan) {
  using C = Swapped<kFp8, kWarpgroups, kPasses, kCoarse>;
  if (product.out.dtype == DType::kFloat32) return launch_tiles<C>(call, product, plan, {});
  launch_tiles<C>(call, product, plan, {plan.tile_rows, kGroupRows >> product.output.gated()});
}

}  // namespace hopkern::gemm::persistent
