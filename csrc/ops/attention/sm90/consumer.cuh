// One warpgroup: 64 query rows against the key tiles that they can see.
#pragma once

#include "ops/attention/sm90/epilogue.cuh"

namespace hopkern::attn {

template <class Storage>
class Consumer {
 public:
  // `warp` counts from the first consumer's first.
  HOPKERN_DEVICE Consumer(const Params& p, Storage& shared, int warp)
      : p_(p), shared_(shared), warp_(warp), index_(warp / 4) {
    if (index_ == kC.consumers - 1) pass_turn();
  }

  HOPKERN_DEVICE void attend(const Work& work) {
    const int steps = uniform(work.keys.steps);
    if (first_row() >= uniform(work.place.rows)) return sit_out(steps);
    Accumulator<kC.value_size> out;
    out.fill(0);
    Softmax<T> softmax;
    float2 factors;
    OutputBox box{};
    const auto conclude = [&] {
      factors = finish_softmax<Storage>(softmax, p_, work, first_row());
      if (kC.staged_output) box = find_output_box(p_, work, warp_ * kWarpRows);
    };
    // The widest outputs leave no registers for both at once.
    constexpr bool kConcludesEarly = kC.value_size <= 128;
    if (steps > 0) {
      sweep(out, softmax, work, steps, [&] { kConcludesEarly ? conclude() : void(); });
    }
    if (steps == 0 || !kConcludesEarly) conclude();
    if constexpr (kC.staged_output) {
      if (box.exists) return stage_output(out, factors, p_.out_map, shared_.output, box);
    }
    store_output<Storage>(out, factors, p_, work, first_row(), 0);
  }

 private:
  using T = typename Storage::Element;
  static constexpr Config kC = Storage::kC;

  // Each turn on the tensor cores scores one tile of keys and adds the previous tile's values. The
  // softmax runs during the other warpgroups' turns, and meanwhile() during this one's last.
  template <class Meanwhile>
  HOPKERN_DEVICE void sweep(Accumulator<kC.value_size>& out, Softmax<T>& softmax, const Work& work,
                            int steps, Meanwhile meanwhile) {
    Accumulator<kC.keys> products;
    Fragment<T, kC.keys> weights;
    const auto queries = receive_queries();

    shared_.key_ring.wait(at_.key);
    take_turn();
    begin_products();
    score(products, queries);
    end_turn();
    Step tile = shared_.steps[at_.key.stage];
    finish_products(products);
    for (int step = 1;; ++step) {
      release(shared_.key_ring, at_.key);
      if (step == steps && !kC.queries_in_registers) release(shared_.query_ring, at_.query);

      float scale = tile.scale;
      if (tile.flags) {
        if (tile.flags & Step::kRescalesOutput) scale_rows(out, {work.v_scale, work.v_scale});
        scale = adjust_scores(products, p_, work, tile, first_row());
      }
      softmax.weigh(weights, products, scale, step == 1,
                    [&](float2 factors) { scale_rows(out, factors); });

      shared_.value_ring.wait(at_.value);
      if (step == steps) break;
      shared_.key_ring.wait(at_.key);
      take_turn();
      begin_products(weights, out);
      score(products, queries);
      add_values(out, weights);
      end_turn();
      tile = shared_.steps[at_.key.stage];
      finish_products(products, out);
      release(shared_.value_ring, at_.value);
    }
    take_turn();
    begin_products(weights, out);
    add_values(out, weights);
    end_turn();
    meanwhile();
    finish_products(out);
    release(shared_.value_ring, at_.value);
  }

  HOPKERN_DEVICE void add_values(Accumulator<kC.value_size>& out,
                                 const Fragment<T, kC.keys>& weights) {
    multiply(out, weights, shared_.values(at_.value.stage).transposed(), true);
  }

  HOPKERN_DEVICE auto receive_queries() {
    shared_.query_ring.wait(at_.query);
    auto& tile = shared_.queries[at_.query.stage];
    if constexpr (kC.queries_in_registers) {
      Fragment<T, kC.key_size> queries;
      load(queries, tile, first_row());
      pin_tile(queries);
      release(shared_.query_ring, at_.query);
      return queries;
    } else {
      return tile.operand(first_row());
    }
  }

  template <class Queries>
  HOPKERN_DEVICE void score(Accumulator<kC.keys>& products, const Queries& queries) {
    const auto keys = shared_.keys[at_.key.stage].operand();
    if constexpr (kC.queries_in_registers) {
      multiply(products, queries, keys, false);
    } else {
      multiply<kC.key_size>(products, queries, keys, false);
    }
  }

  // A warpgroup with no rows keeps the rings and the turns moving.
  HOPKERN_DEVICE void sit_out(int steps) {
    if (steps == 0) return;
    shared_.query_ring.wait(at_.query);
    release(shared_.query_ring, at_.query);
#pragma unroll 1
    for (int turn = 0; turn <= steps; ++turn) {
      take_turn();
      pass_turn();
      if (turn < steps) {
        shared_.key_ring.wait(at_.key);
        release(shared_.key_ring, at_.key);
      }
      if (turn > 0) {
        shared_.value_ring.wait(at_.value);
        release(shared_.value_ring, at_.value);
      }
    }
  }

  // Without turns, the warpgroups can fall into step, and leave the tensor cores idle together.
  HOPKERN_DEVICE void take_turn() const { named_sync(1 + index_, 2 * kWarpgroup); }
  HOPKERN_DEVICE void pass_turn() const {
    named_arrive(index_ + 1 == kC.consumers ? 1 : index_ + 2, 2 * kWarpgroup);
  }
  HOPKERN_DEVICE void end_turn() const {
    wgmma_commit();
    pass_turn();
  }

  [[nodiscard]] HOPKERN_DEVICE int first_row() const { return 64 * index_; }

  const Params& p_;
  Storage& shared_;
  int warp_;
  int index_;  // of the warpgroup
  Cursors<Storage> at_;
};

}  // namespace hopkern::attn
