// Heads up to 128: a warpgroup keeps dK and dV of 64 keys, and gives half of each step's dQ.
//
// S and dP are transposed, so that P and dS feed dV and dK from registers. The two warpgroups
// ping-pong: one issues five products while the other computes P and dS. The last two products are
// the next step's, even if that is another job's, so the tensor cores do not drain between jobs.
//
// dQ sums over both warpgroups' keys. The second finds both halves of dS at its turn. The first
// would have to wait, so it takes the previous step's. The ping-pong then orders the warpgroups'
// accesses to dS, since each passes only after its dQ is done.
#pragma once

#include "ops/attention/sm90/backward/epilogue.cuh"
#include "ops/attention/sm90/backward/scores.cuh"

namespace hopkern::attn::backward {

template <class Storage>
class FusedConsumer {
 public:
  HOPKERN_DEVICE FusedConsumer(const Params& p, Storage& shared, int warpgroup)
      : p_(p), s_(shared), warpgroup_(warpgroup), ping_pong_{warpgroup} {}

  HOPKERN_DEVICE void run() {
    Nth nth{0};
    int flags = uniform(s_.wait_step(nth).flags);
    if (flags & Step::kEnd) return;
    if (warpgroup_ == 1) ping_pong_.pass();
    Nth job{0};
    Addend addend{};  // the next dQ's step
    Accumulator<kC.key_size> k_grad;
    Accumulator<kC.value_size> v_grad;
    Accumulator<kC.rows> scores;
    Accumulator<kC.rows> weight_grads;
    k_grad.fill(0);
    v_grad.fill(0);
    begin_scores(scores, nth, job, flags);
    begin_weight_grads(weight_grads, nth, job, flags);
    Pairs pairs = read_pairs(nth, 0);
    finish_products(scores, weight_grads);

#pragma unroll 1
    for (;; nth = nth + 1) {
      const bool last = flags & Step::kLast;
      if (last) s_.v_pipeline.release(job);
      Fragment<T, kC.rows> weights;
      Fragment<T, kC.rows> score_grads;
      differentiate(weights, score_grads, scores, weight_grads, pairs, nth, flags);
      if (warpgroup_ == 1) addend = {nth, job, flags};
      const bool has_addend = nth.count + warpgroup_ > 0;
      const bool adds = !(flags & Step::kFirst);
      const Nth next_job = job + last;

      Accumulator<64> q_grad;
      ping_pong_.wait();
      begin_products(weights, score_grads, k_grad, v_grad);
      multiply_q_grad(q_grad, addend);
      multiply(k_grad, score_grads, stage(s_.q, nth).transposed(), adds);  // dK += dSᵀ Q
      wgmma_commit();
      multiply(v_grad, weights, stage(s_.out_grad, nth).transposed(), adds);  // dV += Pᵀ dO
      wgmma_commit();
      // Shared memory is slow to answer while products run, so every question comes early.
      int next_flags = s_.wait_step(nth + 1).flags;
      if (has_addend) s_.handoffs[warpgroup_].ready.wait(addend.nth.count % 2);
      finish_products<2>(q_grad);
      if (has_addend) hand_over(q_grad, addend);
      next_flags = uniform(next_flags);
      finish_products<1>(k_grad, score_grads);
      s_.q_pipeline.release(nth);
      begin_scores(scores, nth + 1, next_job, next_flags);
      finish_products<1>(v_grad, weights);
      s_.out_grad_pipeline.release(nth);
      begin_weight_grads(weight_grads, nth + 1, next_job, next_flags);
      ping_pong_.pass();
      if (nth.count > 0) {
        s_.step_pipeline.release(nth + -1);
        // The next dS replaces the one that the first warpgroup's other warps may still multiply.
        if (warpgroup_ == 0) s_.handoffs[0].used.wait(addend.nth.count % 2);
      }
      pairs = read_pairs(nth + 1, 0);
      finish_products(scores, weight_grads);

      if (last) [[unlikely]] {
        store_kv_grad<T, false>(k_grad, p_, s_.step(nth), first_key());
        store_kv_grad<T, true>(v_grad, p_, s_.step(nth), first_key());
      }
      addend = {nth, job, flags};
      if (next_flags & Step::kEnd) break;
      job = next_job;
      flags = next_flags;
    }
    if (warpgroup_ == 1) return;
    Accumulator<64> q_grad;
    ping_pong_.wait();
    begin_products();
    multiply_q_grad(q_grad, addend);
    s_.handoffs[warpgroup_].ready.wait(nth.count % 2);
    finish_products(q_grad);
    hand_over(q_grad, addend);
  }

 private:
  using T = typename Storage::Element;
  static constexpr Config kC = Storage::kC;
  static_assert(kC.keys == 128 && kC.rows * ceil_div(kC.key_size, 64) == 128 && kC.k_stages == 2);

  struct Addend {
    Nth nth;
    Nth job;
    int flags;
  };

  // Of a thread's values [first, first + 8), which are in sixteen queries.
  struct Pairs {
    RowPair of[2];
  };

  HOPKERN_DEVICE Pairs read_pairs(Nth nth, int first) {
    const RowPair* pairs = stage(s_.row_pairs, nth);
    return {pair_of_columns(pairs, first), pair_of_columns(pairs, first + 4)};
  }

  // Sᵀ = K Qᵀ    [64 keys, rows]. After the last step this and the next multiply stale tiles.
  HOPKERN_DEVICE void begin_scores(Accumulator<kC.rows>& scores, Nth nth, Nth job, int flags) {
    if (flags & Step::kFirst) s_.k_pipeline.wait(job);
    if (!(flags & Step::kEnd)) s_.q_pipeline.wait(nth);
    begin_products();
    multiply<kC.key_size>(scores, stage(s_.k, job).operand(first_key()), stage(s_.q, nth).operand(),
                          false);
    wgmma_commit();
  }

  // dPᵀ = V dOᵀ    [64 keys, rows]
  HOPKERN_DEVICE void begin_weight_grads(Accumulator<kC.rows>& grads, Nth nth, Nth job, int flags) {
    if (flags & Step::kFirst) s_.v_pipeline.wait(job);
    if (!(flags & Step::kEnd)) s_.out_grad_pipeline.wait(nth);
    begin_products();
    multiply<kC.value_size>(grads, stage(s_.v, job).operand(first_key()),
                            stage(s_.out_grad, nth).operand(), false);
    wgmma_commit();
  }

  // dQ = dS K    [64 rows, 64 columns]
  HOPKERN_DEVICE void multiply_q_grad(Accumulator<64>& q_grad, Addend addend) {
    multiply<kC.keys>(q_grad, stage(s_.score_grads, addend.nth).transposed(0, piece_row()),
                      stage(s_.k, addend.job).transposed(0, piece_column()), false);
    wgmma_commit();
  }

  HOPKERN_DEVICE void differentiate(Fragment<T, kC.rows>& weights,
                                    Fragment<T, kC.rows>& score_grads, Accumulator<kC.rows>& scores,
                                    Accumulator<kC.rows>& weight_grads, Pairs pairs, Nth nth,
                                    int flags) {
    const float scale =
        adjust_scores<true>(scores, p_, s_.step(nth), flags, first_key(), [&](int i, float slope) {
          apply_slope(weight_grads[i], pair_of_columns(stage(s_.row_pairs, nth), i).delta[i % 2],
                      slope);
        });
    order_accesses();  // or the cap's loads would be kept in registers
    // Sixteen queries at a time, while the next ones' pairs load. With all the stores last, the
    // compiler would finish dS before it rounds any P, and run out of registers.
#pragma unroll
    for (int first = 0; first < scores.kSize; first += 8) {
#pragma unroll
      for (int i = first; i < first + 8; i += 2) {
        const RowPair& pair = pairs.of[i / 4 % 2];
        const float2 weight = weigh(scores, i, scale, pair);
        weights.values[i / 2] = pack<T>(weight.x, weight.y);
        score_grads.values[i / 2] = score_gradients<T>(weight, weight_grads, i, pair);
      }
      if (first + 8 < scores.kSize) pairs = read_pairs(nth, first + 8);
      store_matrices(matrix_row<false>(stage(s_.score_grads, nth), first_key(), 0, first / 8),
                     &score_grads.values[first / 2]);
    }
    pin_tile(weights);
    fence_async_shared();
  }

  // The writer fences the piece for TMA, which keeps that wait out of the products' way.
  HOPKERN_DEVICE void hand_over(Accumulator<64>& q_grad, Addend addend) {
    if (addend.flags & Step::kLast) s_.k_pipeline.release(addend.job);
    Barrier& used = s_.handoffs[warpgroup_].used;
    auto& vectors = s_.pieces[warpgroup_].vectors;
    const int thread = threadIdx.x % kWarpgroup;
    if (!(addend.flags & Step::kLastAddend)) [[likely]] {
#pragma unroll
      for (int i = 0; i < q_grad.kSize; i += 4) {
        vectors[i / 4][thread] = {q_grad[i], q_grad[i + 1], q_grad[i + 2], q_grad[i + 3]};
      }
      used.arrive();
      return;
    }
    Accumulator<64> total = q_grad;
    if (!(addend.flags & Step::kFirstAddend)) {
#pragma unroll
      for (int i = 0; i < total.kSize; i += 4) {
        const float4 sum = vectors[i / 4][thread];
        total[i] += sum.x;
        total[i + 1] += sum.y;
        total[i + 2] += sum.z;
        total[i + 3] += sum.w;
      }
      fence_async_shared();  // or the next sum could overtake these reads
    }
    used.arrive();
    store_q_grad<T>(total, p_, s_.step(addend.nth), piece_row(), piece_column());
  }

  [[nodiscard]] HOPKERN_DEVICE int first_key() const { return 64 * warpgroup_; }
  [[nodiscard]] HOPKERN_DEVICE int piece_row() const { return kC.rows > 64 ? 64 * warpgroup_ : 0; }
  [[nodiscard]] HOPKERN_DEVICE int piece_column() const { return 64 * warpgroup_ - piece_row(); }

  const Params& p_;
  Storage& s_;
  int warpgroup_;
  PingPong<2> ping_pong_;
};

}  // namespace hopkern::attn::backward
