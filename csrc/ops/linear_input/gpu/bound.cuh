// The blocks that bound a layer's result, by the formulas of ../bound.h.
#pragma once

#include "ops/linear_input/gpu/params.cuh"

namespace hopkern::input {

inline constexpr int kBoundRows = 2;  // of the weights, for each warp
inline constexpr int kBlockPackets = kScaleBlock / kChannels;

HOPKERN_DEVICE Channels widen_codes(uint2 codes) {
  const uint2 low = widen_fp8<Half>(codes.x), high = widen_fp8<Half>(codes.y);
  return widen<Half>({low.x, low.y, high.x, high.y});
}

// Floats that are not negative are ordered as their bits.
HOPKERN_DEVICE void raise(float* scale, float value) {
  atomicMax(reinterpret_cast<int*>(scale), bits_as<int>(value));
}

// It leaves the weights in L2 for the product, which comes next.
HOPKERN_DEVICE void find_tight_bound(const Params& p, int block) {
  const Bound& bound = p.bound;
  const int first_row = (block * kWarps + warp_index()) * kBoundRows;
  const auto channel = [&](int r) { return lesser(first_row + r, bound.channels - 1); };
  const auto codes = [&](int r) { return bound.weights.data + channel(r) * bound.weights.stride; };
  const int depth = p.packets * kChannels;
#pragma unroll
  for (int r = 0; r < kBoundRows; ++r) {
    if (lane_index() * kLineBytes < depth) prefetch_line(codes(r) + lane_index() * kLineBytes);
  }
  wait_for_parameters(p);
  Affine y[kBoundRows];
#pragma unroll
  for (int r = 0; r < kBoundRows; ++r) {
    if (lane_index() == 0) y[r].offset = bound.weights.bias_of(channel(r));
  }
  uint2 next[kBoundRows];
  float next_scales[kBoundRows];
  const auto fetch = [&](int packet) {
#pragma unroll
    for (int r = 0; r < kBoundRows; ++r) {
      const Weights& part = bound.weights;
      next[r] = reinterpret_cast<const uint2*>(codes(r))[packet];
      next_scales[r] = part.scales_of(channel(r))[packet / kBlockPackets * part.scale_strides[1]];
    }
  };
  fetch(lesser(lane_index(), p.packets - 1));
  share_vectors(p);
#pragma unroll 1
  for (int packet = lane_index(); packet < p.packets; packet += kWarp) {
    uint2 now[kBoundRows];
    float scales[kBoundRows];
#pragma unroll
    for (int r = 0; r < kBoundRows; ++r) now[r] = next[r], scales[r] = next_scales[r];
    fetch(lesser(packet + kWarp, p.packets - 1));
    const Channels gain = shared_vector(p, 0, packet), shift = shared_vector(p, 1, packet);
#pragma unroll
    for (int r = 0; r < kBoundRows; ++r) {
      const Channels w = widen_codes(now[r]);
      Affine sums;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const float a = w.at[i] * gain.at[i];
        sums.squares += a * a;
        sums.offset += w.at[i] * shift.at[i];
      }
      y[r].squares += sums.squares * scales[r] * scales[r];
      y[r].offset += sums.offset * scales[r];
    }
  }
  const auto length = static_cast<float>(depth);
  float largest = 0;
#pragma unroll
  for (const Affine& each : y) {
    largest = fmaxf(largest, bound_of({lane_sum(each.squares) * length, lane_sum(each.offset)}));
  }
  largest = across_warps(largest, kWarps, 0, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) raise(bound.scale, largest / kLargestFp8);
}

// By one block.
HOPKERN_DEVICE void find_loose_bound(const Params& p) {
  constexpr int kLoads = 8;  // in flight
  const Weights& part = p.bound.weights;
  const int thread = static_cast<int>(threadIdx.x), last = p.bound.channels - 1;
  const int blocks = part.scale_strides[1] == 0 ? 1 : ceil_div(p.packets, kBlockPackets);
  wait_for_parameters(p);
  float scale = 0, bias = 0, squares = 0, shifts = 0;
#pragma unroll 1
  for (int base = thread; base <= last; base += kLoads * kThreads) {
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      float scales[kLoads], biases[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int channel = lesser(base + i * kThreads, last);
        scales[i] = part.scales_of(channel)[block * part.scale_strides[1]];
        biases[i] = part.bias_of(channel);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        scale = fmaxf(scale, fabsf(scales[i]));
        bias = fmaxf(bias, fabsf(biases[i]));
      }
    }
  }
  scale = max_in_warps(scale, kWarps, 2);
  bias = max_in_warps(bias, kWarps, 3);
  if (p.bound.kind == ResultBound::kByRows) [[unlikely]] {
    if (thread < ResultBound::kTerms) {
      p.bound.scale[thread] = thread == 0 ? 0 : thread == 1 ? scale : bias / kLargestFp8;
    }
    return;
  }
  share_vectors(p);
  for (int packet = thread; packet < p.packets; packet += kThreads) {
    const Channels gain = shared_vector(p, 0, packet), shift = shared_vector(p, 1, packet);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      squares += gain.at[i] * gain.at[i];
      shifts += fabsf(shift.at[i]);
    }
  }
  const float largest =
      loose_bound(static_cast<float>(p.packets * kChannels), sum_in_warps(squares, kWarps, 0),
                  sum_in_warps(shifts, kWarps, 1), scale, bias);
  if (thread == 0) *p.bound.scale = largest / kLargestFp8;
}

}  // namespace hopkern::input
