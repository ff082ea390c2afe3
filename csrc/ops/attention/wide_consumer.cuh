// Two warpgroups with the same 64 rows, and half of the output's columns each. The leader finds
// the weights, and posts them to the follower.
#pragma once

#include "ops/attention/epilogue.cuh"

namespace hopkern::attn {

template <class Storage>
class WideConsumer {
 public:
  HOPKERN_DEVICE WideConsumer(const Params& p, Storage& shared) : p_(p), shared_(shared) {}

  HOPKERN_DEVICE void lead(const Work& work) {
    const int steps = uniform(work.keys.steps);
    Accumulator<kColumns> out;
    out.fill(0);
    Softmax<T> softmax;
    Fragment<T, kHeld> held;
    if (steps > 0) {
      shared_.query_ring.wait(at_.query);
      load(held, shared_.queries[0], 0, kC.key_size - kHeld);
      pin_tile(held);
    }
    for (int step = 0; step < steps; ++step) {
      Accumulator<kC.keys> products;
      shared_.key_ring.wait(at_.key);
      begin_products();
      auto& keys = shared_.keys[at_.key.stage];
      multiply<kC.key_size - kHeld>(products, shared_.queries[0].operand(), keys.operand(), false);
      multiply(products, held, keys.operand(0, kC.key_size - kHeld), true);
      wgmma_commit();
      const Step tile = shared_.steps[at_.key.stage];
      named_sync(kCollected + warp(), 2 * kWarp);
      const bool last = step + 1 == steps;
      const bool usual = p_.v_in_k && !last && tile.flags == 0;
      const float carried = tile.flags & Step::kRescalesOutput ? work.v_scale : 1;
      float2 factors{carried, carried};
      float scale = tile.scale;
      finish_products(products);

      // The tensor cores idle from here until the weights are posted, so a usual step branches
      // once.
      if (!usual) {
        if (!p_.v_in_k) release(shared_.key_ring, at_.key);
        if (last) release(shared_.query_ring, at_.query);
        scale = adjust_scores(products, p_, work, tile, 0);
      }
      Fragment<T, kC.keys> weights;
      softmax.weigh(weights, products, scale, step == 0,
                    [&](float2 shrink) { factors = {carried * shrink.x, carried * shrink.y}; });
#pragma unroll
      for (int i = 0; i < kC.keys / 16; ++i) {
        const uint32_t* four = &weights.values[4 * i];
        shared_.rest.weights[i][thread()] = make_uint4(four[0], four[1], four[2], four[3]);
      }
      post(factors);
      add_values(out, weights, factors, 0);
    }
    const float2 factors = finish_softmax<Storage>(softmax, p_, work, 0);
    named_sync(kCollected + warp(), 2 * kWarp);
    post(factors);
    store_output<Storage>(out, factors, p_, work, 0, 0);
  }

  // Comes once, before the follower's first work.
  HOPKERN_DEVICE static void open_mailbox() { named_arrive(kCollected + warp(), 2 * kWarp); }

  HOPKERN_DEVICE void follow(const Work& work) {
    const int steps = uniform(work.keys.steps);
    Accumulator<kColumns> out;
    out.fill(0);
    for (int step = 0; step < steps; ++step) {
      if (!p_.v_in_k) {
        shared_.key_ring.wait(at_.key);
        release(shared_.key_ring, at_.key);
      }
      const float2 factors = collect();
      Fragment<T, kC.keys> weights;
#pragma unroll
      for (int i = 0; i < kC.keys / 16; ++i) {
        const uint4 four = shared_.rest.weights[i][thread()];
        weights.values[4 * i] = four.x;
        weights.values[4 * i + 1] = four.y;
        weights.values[4 * i + 2] = four.z;
        weights.values[4 * i + 3] = four.w;
      }
      add_values(out, weights, factors, kColumns);
      open_mailbox();
    }
    const float2 factors = collect();
    open_mailbox();
    store_output<Storage>(out, factors, p_, work, 0, kColumns);
  }

 private:
  using T = typename Storage::Element;
  static constexpr Config kC = Storage::kC;
  static constexpr int kColumns = kC.value_size / 2;
  // The queries' last columns are held in registers. With both operands in shared memory, the
  // scores take all its bandwidth, and the next keys begin to land towards their end.
  static constexpr int kHeld = 192;
  // Named barriers, one for each pair of warps.
  static constexpr int kPosted = 1;
  static constexpr int kCollected = 5;

  HOPKERN_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kWarpgroup); }
  HOPKERN_DEVICE static int warp() { return thread() / kWarp; }

  HOPKERN_DEVICE void post(float2 factors) {
    shared_.rest.factors[thread()] = factors;
    named_arrive(kPosted + warp(), 2 * kWarp);
  }

  HOPKERN_DEVICE float2 collect() {
    named_sync(kPosted + warp(), 2 * kWarp);
    return shared_.rest.factors[thread()];
  }

  HOPKERN_DEVICE void add_values(Accumulator<kColumns>& out, Fragment<T, kC.keys>& weights,
                                 float2 factors, int first_column) {
    if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) scale_rows(out, factors);
    shared_.key_ring.wait(at_.key);
    begin_products(weights, out);
    multiply(out, weights, shared_.values(at_.key.stage).transposed(0, first_column), true);
    wgmma_commit();
    finish_products(out);
    release(shared_.key_ring, at_.key);
  }

  const Params& p_;
  Storage& shared_;
  Cursors<Storage> at_;
};

}  // namespace hopkern::attn
