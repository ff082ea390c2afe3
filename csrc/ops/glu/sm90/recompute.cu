// SwiGLU's backward pass, as the epilogue of the product that recomputes its gate and value.
#include "arch/sm90/staged_product.cuh"
#include "gpu/channels.cuh"
#include "ops/glu/entries.h"

namespace hopkern {
namespace {

using namespace sm90;
using namespace staged;

// A tile has kHalf gates, and then their values.
struct SwigluBackward {
  Rows grad_out, grads;
  const float* bias;
  int rows, units;

  HOPKERN_DEVICE static bool is_needed() { return true; }

  // In a whole tile with no bias nothing branches, so that a helper's rows overlap.
  template <bool kIsPlain, class T, class Wait>
  HOPKERN_DEVICE void differentiate(StagedTile<T>& y, int top, int tile, Wait wait) const {
    constexpr int kLanes = kHalf / kChannels, kRowsAtOnce = kHelpers / kLanes;
    constexpr int kPasses = ceil_div(kOwnRows, kRowsAtOnce);
    const int first = helper_index() / kLanes, column = helper_index() % kLanes * kChannels;
    const int unit = tile * kHalf + column, end = unit < units ? lesser(rows, top + kOwnRows) : 0;
    const auto is_inside = [&](int pass) {
      return (kIsPlain && pass < kPasses - 1) || top + first + pass * kRowsAtOnce < end;
    };
    T* const own_grad = grad_out.at<T>(top + first, 0, unit);
    T* const own_grads = grads.at<T>(top + first, 0, unit);
    uint4 incoming[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (is_inside(pass))
        incoming[pass] = load_bits(own_grad + pass * kRowsAtOnce * grad_out.row_stride);
    }
    wait();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!is_inside(pass)) continue;
      const int down = pass * kRowsAtOnce;
      Channels gate = load(y.at(first + down, column)),
               value = load(y.at(first + down, kHalf + column));
      if (!kIsPlain && bias != nullptr) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          gate.at[i] += bias[unit + i];
          value.at[i] += bias[units + unit + i];
        }
      }
      Channels grad = widen<T>(incoming[pass]);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const float g = grad.at[i], z = gate.at[i], v = value.at[i];
        grad.at[i] = v * silu(z);
        gate.at[i] = g * v * silu_slope(z);
        value.at[i] = g * silu(z);
      }
      store(own_grad + down * grad_out.row_stride, grad);
      store(own_grads + down * grads.row_stride, gate);
      store(own_grads + down * grads.row_stride + units, value);
    }
  }

  template <class T, class Wait>
  HOPKERN_DEVICE void finish(StagedTile<T>& y, int top, int tile, Wait wait) const {
    if (bias == nullptr && top + kOwnRows <= rows && (tile + 1) * kHalf <= units) {
      differentiate<true>(y, top, tile, wait);
    } else {
      differentiate<false>(y, top, tile, wait);
    }
  }
};

}  // namespace

void run(sm90::Target /*target*/, const Context& context, const SwigluRecomputeArgs& args) {
  Call call(context, args.x.device);
  const auto units = static_cast<int>(args.grad_out.size(1));
  const SwigluBackward epilogue{
      rows_of(args.grad_out), rows_of(args.grads),
      args.bias ? static_cast<const float*>(call.contiguous(*args.bias).data) : nullptr,
      static_cast<int>(args.x.size(0)), units};
  with_half(args.x.dtype, [&]<class T>(T) {
    launch_product<T>(call, args.x, call.aligned(args.weight),
                      {.tiles = ceil_div(units, kHalf), .step = kHalf, .gap = units}, epilogue);
  });
}

}  // namespace hopkern
