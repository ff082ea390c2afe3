// Heads over 128: a warpgroup keeps dQ of 64 queries, and computes S and dP again.
//
// Those two products cost less than adding so wide a dQ to the L2 cache for every 64 keys.
#pragma once

#include "ops/attention/sm90/backward/epilogue.cuh"
#include "ops/attention/sm90/backward/kept_tile.cuh"
#include "ops/attention/sm90/backward/scores.cuh"

namespace hopkern::attn::backward {

template <class Storage>
class QueryConsumer {
 public:
  HOPKERN_DEVICE QueryConsumer(const Params& p, Storage& shared, int warpgroup)
      : p_(p), s_(shared), first_row_(64 * warpgroup), ping_pong_{warpgroup} {}

  HOPKERN_DEVICE void run() {
    if (first_row_ > 0) ping_pong_.pass();
#pragma unroll 1
    for (Nth job{0}; !(uniform(s_.wait_step(nth_).flags) & Step::kEnd); job = job + 1) {
      sum_gradient(job);
    }
  }

 private:
  using T = typename Storage::Element;
  static constexpr Config kC = Storage::kC;
  using Kept = KeptTile<T, kC.key_size, kC.kept_columns>;

  HOPKERN_DEVICE void sum_gradient(Nth job) {
    const RowPair rows[] = {own_row(0), own_row(1)};
    Accumulator<kC.key_size> q_grad;
    Accumulator<kC.keys> scores;
    Accumulator<kC.keys> weight_grads;
    Fragment<T, kC.keys> score_grads;
    q_grad.fill(0);
    int flags = uniform(s_.step(nth_).flags);
    s_.q_pipeline.wait(job);
    Kept kept;
    kept.read(stage(s_.q, job), first_row_);
    ping_pong_.wait();
    begin_scores(scores, kept, nth_, job);
    s_.out_grad_pipeline.wait(job);
    begin_weight_grads(weight_grads, nth_, job);
    ping_pong_.pass();
    finish_products(scores, weight_grads);
#pragma unroll 1
    for (;; nth_ = nth_ + 1) {
      s_.v_pipeline.release(nth_);
      if (flags & Step::kLast) {
        s_.q_pipeline.release(job);
        s_.out_grad_pipeline.release(job);
      }
      const float scale = adjust_scores<false>(
          scores, p_, s_.step(nth_), flags, first_row_, [&](int i, float slope) {
            apply_slope(weight_grads[i], rows[scores.half(i)].delta[0], slope);
          });
#pragma unroll
      for (int i = 0; i < scores.kSize; i += 2) {
        const RowPair& row = rows[scores.half(i)];
        score_grads.values[i / 2] =
            score_gradients<T>(weigh(scores, i, scale, row), weight_grads, i, row);
      }
      pin_tile(score_grads);
      if (flags & Step::kLast) break;

      ping_pong_.wait();
      add(q_grad, score_grads);
      begin_scores(scores, kept, nth_ + 1, job);
      finish_products<1>(q_grad, score_grads);
      s_.k_pipeline.release(nth_);
      begin_weight_grads(weight_grads, nth_ + 1, job);
      ping_pong_.pass();
      s_.step_pipeline.release(nth_);
      flags = uniform(s_.wait_step(nth_ + 1).flags);
      finish_products(scores, weight_grads);
    }
    ping_pong_.wait();
    add(q_grad, score_grads);
    ping_pong_.pass();
    finish_products(q_grad, score_grads);
    s_.k_pipeline.release(nth_);
    store_q_grad<T>(q_grad, p_, s_.step(nth_), first_row_);
    s_.step_pipeline.release(nth_);
    nth_ = nth_ + 1;
  }

  // One of the thread's two queries, twice.
  HOPKERN_DEVICE RowPair own_row(int half) {
    const int row = first_row_ + Accumulator<8>::row(2 * half);
    const RowPair& pair = p_.problem.row_pairs[s_.step(nth_).first_pair + row / 2];
    const float lse = __ldcg(&pair.lse[row % 2]);
    const float delta = __ldcg(&pair.delta[row % 2]);
    return {{lse, lse}, {delta, delta}};
  }

  // S = Q Kᵀ    [64 rows, keys]
  HOPKERN_DEVICE void begin_scores(Accumulator<kC.keys>& scores, const Kept& kept, Nth nth,
                                   Nth job) {
    s_.k_pipeline.wait(nth);
    begin_products();
    kept.multiply(scores, stage(s_.q, job), first_row_, s_.template streamed<true>(nth));
    wgmma_commit();
  }

  // dP = dO Vᵀ    [64 rows, keys]
  HOPKERN_DEVICE void begin_weight_grads(Accumulator<kC.keys>& grads, Nth nth, Nth job) {
    s_.v_pipeline.wait(nth);
    begin_products();
    KeptTile<T, kC.value_size, 0>().multiply(grads, stage(s_.out_grad, job), first_row_,
                                             s_.template streamed<false>(nth));
    wgmma_commit();
  }

  // dQ += dS K    [64 rows, key size]
  HOPKERN_DEVICE void add(Accumulator<kC.key_size>& q_grad, Fragment<T, kC.keys>& score_grads) {
    begin_products(q_grad, score_grads);
    multiply(q_grad, score_grads, s_.template streamed<true>(nth_).transposed(), true);
    wgmma_commit();
  }

  const Params& p_;
  Storage& s_;
  int first_row_;
  PingPong<2> ping_pong_;
  Nth nth_{0};
};

}  // namespace hopkern::attn::backward
