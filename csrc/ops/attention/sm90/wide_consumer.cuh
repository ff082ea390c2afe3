// Two warpgroups with the same 64 rows, and half of the output's columns each. The leader finds
// the weights, and posts them to the follower in two halves.
#pragma once

#include "ops/attention/sm90/epilogue.cuh"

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
      await_collection();
      const bool last = step + 1 == steps;
      const bool usual = p_.v_in_k && !last && tile.flags == 0;
      const float carried = tile.flags & Step::kRescalesOutput ? work.v_scale : 1;
      float2 factors{carried, carried};
      float scale = tile.scale;
      finish_products(products);

      // The tensor cores idle from here until the first post, so a usual step branches once.
      if (!usual) {
        if (!p_.v_in_k) release(shared_.key_ring, at_.key);
        if (last) release(shared_.query_ring, at_.query);
        scale = adjust_scores(products, p_, work, tile, 0);
      }
      Fragment<T, kPart> weights[kPosts];
#pragma unroll
      for (int part = 0; part < kPosts; ++part) {
        Accumulator<kPart> scores;
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i) scores[i] = products[part * scores.kSize + i];
        softmax.weigh(weights[part], scores, scale, step == 0 && part == 0, [&](float2 shrink) {
          factors = {factors.x * shrink.x, factors.y * shrink.y};
        });
#pragma unroll
        for (int i = 0; i < kPart / 16; ++i) {
          const uint32_t* four = &weights[part].values[4 * i];
          shared_.rest.weights[part * kPart / 16 + i][thread()] =
              make_uint4(four[0], four[1], four[2], four[3]);
        }
        post(part, factors);
        add_values(out, weights[part], factors, part, 0);
        factors = {1, 1};
      }
      end_step(out);
    }
    const float2 factors = finish_softmax<Storage>(softmax, p_, work, 0);
    await_collection();
    // Every barrier has to see every phase.
#pragma unroll
    for (int part = 0; part < kPosts; ++part) post(part, factors);
    store_output<Storage>(out, factors, p_, work, 0, 0);
  }

  HOPKERN_DEVICE void follow(const Work& work) {
    const int steps = uniform(work.keys.steps);
    Accumulator<kColumns> out;
    out.fill(0);
    for (int step = 0; step < steps; ++step) {
      if (!p_.v_in_k) {
        shared_.key_ring.wait(at_.key);
        release(shared_.key_ring, at_.key);
      }
      Fragment<T, kPart> weights[kPosts];
#pragma unroll
      for (int part = 0; part < kPosts; ++part) {
        const float2 factors = collect(part);
#pragma unroll
        for (int i = 0; i < kPart / 16; ++i) {
          const uint4 four = shared_.rest.weights[part * kPart / 16 + i][thread()];
          weights[part].values[4 * i] = four.x;
          weights[part].values[4 * i + 1] = four.y;
          weights[part].values[4 * i + 2] = four.z;
          weights[part].values[4 * i + 3] = four.w;
        }
        add_values(out, weights[part], factors, part, kColumns);
      }
      open_mailbox();
      end_step(out);
    }
    const float2 factors = collect(kPosts - 1);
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
  static constexpr int kPosts = Mailbox<kC.keys>::kPosts;
  static constexpr int kPart = kC.keys / kPosts;

  HOPKERN_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kWarpgroup); }
  HOPKERN_DEVICE static int warp() { return thread() / kWarp; }

  HOPKERN_DEVICE void await_collection() {
    mail_parity_ ^= 1;
    shared_.rest.collected[warp()].wait(mail_parity_);
  }

  HOPKERN_DEVICE void post(int part, float2 factors) {
    if (thread() % 4 == 0) shared_.rest.factors[part][thread() / 4] = factors;
    shared_.rest.posted[part][warp()].arrive();
  }

  HOPKERN_DEVICE float2 collect(int part) {
    shared_.rest.posted[part][warp()].wait(mail_parity_);
    return shared_.rest.factors[part][thread() / 4];
  }

  HOPKERN_DEVICE void open_mailbox() {
    shared_.rest.collected[warp()].arrive();
    mail_parity_ ^= 1;
  }

  HOPKERN_DEVICE void add_values(Accumulator<kColumns>& out, Fragment<T, kPart>& weights,
                                 float2 factors, int part, int first_column) {
    if (part > 0) finish_products(out);
    if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) scale_rows(out, factors);
    if (part == 0) shared_.key_ring.wait(at_.key);
    begin_products(weights, out);
    multiply(out, weights, shared_.values(at_.key.stage).transposed(part * kPart, first_column),
             true);
    wgmma_commit();
  }

  HOPKERN_DEVICE void end_step(Accumulator<kColumns>& out) {
    finish_products(out);
    release(shared_.key_ring, at_.key);
  }

  const Params& p_;
  Storage& shared_;
  Cursors<Storage> at_;
  int mail_parity_ = 0;
};

}  // namespace hopkern::attn
