// Heads over 128, where a warpgroup's registers hold only one of dK and dV. Both warpgroups have
// the same 64 keys. The first computes S, P and dV, and gives P to the second for dP, dS and dK.
#pragma once

#include "ops/attention/sm90/backward/epilogue.cuh"
#include "ops/attention/sm90/backward/kept_tile.cuh"
#include "ops/attention/sm90/backward/scores.cuh"

namespace hopkern::attn::backward {

template <class Storage, bool kIsValue>
class KeyConsumer {
 public:
  HOPKERN_DEVICE KeyConsumer(const Params& p, Storage& shared) : p_(p), s_(shared) {}

  HOPKERN_DEVICE void run() {
#pragma unroll 1
    for (Nth job{0}; !(uniform(s_.wait_step(nth_).flags) & Step::kEnd); job = job + 1) {
      sum_gradient(job);
    }
  }

 private:
  using T = typename Storage::Element;
  static constexpr Config kC = Storage::kC;
  static_assert(kC.keys == 64 && kC.rows == 64);

  // A warpgroup's first product has one streamed tile, and its second has the other.
  HOPKERN_DEVICE void sum_gradient(Nth job) {
    auto& kept_pipeline = kIsValue ? s_.k_pipeline : s_.v_pipeline;
    Accumulator<kIsValue ? kC.value_size : kC.key_size> gradient;
    Accumulator<kC.rows> tile;
    gradient.fill(0);
    int flags = uniform(s_.step(nth_).flags);
    kept_pipeline.wait(job);
    KeptTile<T, kIsValue ? kC.key_size : kC.value_size, kC.kept_columns> kept;
    kept.read(kept_tile(job), 0);
    begin_tile(tile, kept, nth_, job);
#pragma unroll 1
    for (;; nth_ = nth_ + 1) {
      // Shared memory is slow to answer while products run, so every question comes early.
      const bool last = flags & Step::kLast;
      const int next_flags = last ? 0 : s_.wait_step(nth_ + 1).flags;
      Fragment<T, kC.rows> fragment;
      if constexpr (kIsValue) {
        s_.weight_pipeline.acquire(nth_);
        const Row lses = read_row(&RowPair::lse);
        finish_products(tile);
        if (last) kept_pipeline.release(job);
        find_weights(fragment, tile, lses, flags);
        s_.out_grad_pipeline.wait(nth_);
        // Until this dO has landed, the release of the Q that had its place may be incomplete.
        s_.q_pipeline.release(nth_);
      } else {
        s_.q_pipeline.wait(nth_);
        const Row deltas = read_row(&RowPair::delta);
        finish_products(tile);
        if (last) kept_pipeline.release(job);
        s_.out_grad_pipeline.release(nth_);
        find_score_grads(fragment, tile, deltas);
      }
      if (last) {
        add(gradient, fragment);
        finish_products(gradient, fragment);
        break;
      }
      add(gradient, fragment);
      s_.step_pipeline.release(nth_);
      begin_tile(tile, kept, nth_ + 1, job);
      finish_products<1>(gradient, fragment);
      release_second_tile();
      flags = uniform(next_flags);
    }
    release_second_tile();
    store_kv_grad<T, kIsValue>(gradient, p_, s_.step(nth_));
    s_.step_pipeline.release(nth_);
    nth_ = nth_ + 1;
  }

  HOPKERN_DEVICE auto& kept_tile(Nth job) {
    if constexpr (kIsValue) {
      return stage(s_.k, job);
    } else {
      return stage(s_.v, job);
    }
  }

  // Sᵀ = K Qᵀ or dPᵀ = V dOᵀ    [keys, rows]
  template <class Kept>
  HOPKERN_DEVICE void begin_tile(Accumulator<kC.rows>& tile, Kept& kept, Nth nth, Nth job) {
    kIsValue ? s_.q_pipeline.wait(nth) : s_.out_grad_pipeline.wait(nth);
    begin_products();
    kept.multiply(tile, kept_tile(job), 0, s_.template streamed<kIsValue>(nth));
    wgmma_commit();
  }

  // dV += Pᵀ dO or dK += dSᵀ Q    [keys, head size]
  template <class Gradient>
  HOPKERN_DEVICE void add(Gradient& gradient, Fragment<T, kC.rows>& fragment) {
    begin_products(gradient, fragment);
    multiply(gradient, fragment, s_.template streamed<!kIsValue>(nth_).transposed(), true);
    wgmma_commit();
  }

  HOPKERN_DEVICE void release_second_tile() {
    kIsValue ? s_.out_grad_pipeline.release(nth_) : s_.q_pipeline.release(nth_);
  }

  // A number for each of a thread's columns.
  struct Row {
    float2 pairs[kC.rows / 8];
  };

  HOPKERN_DEVICE Row read_row(float (RowPair::*field)[2]) {
    Row row;
#pragma unroll
    for (int i = 0; i < kC.rows / 8; ++i) {
      const RowPair& pair = stage(s_.row_pairs, nth_)[4 * i + lane_index() % 4];
      row.pairs[i] = *reinterpret_cast<const float2*>(pair.*field);
    }
    return row;
  }

  // The other warpgroup gets them in fp32, times the cap's slopes.
  HOPKERN_DEVICE void find_weights(Fragment<T, kC.rows>& weights, Accumulator<kC.rows>& scores,
                                   const Row& lses, int flags) {
    const float scale = adjust_scores<true>(scores, p_, s_.step(nth_), flags, 0, [](int, float) {});
    const auto pass = [&](auto slope) {
#pragma unroll
      for (int i = 0; i < scores.kSize; i += 4) {
        const RowPair pair{.lse = {lses.pairs[i / 4].x, lses.pairs[i / 4].y}};
        const float2 upper = weigh(scores, i, scale, pair);
        const float2 lower = weigh(scores, i + 2, scale, pair);
        weights.values[i / 2] = pack<T>(upper.x, upper.y);
        weights.values[i / 2 + 1] = pack<T>(lower.x, lower.y);
        passed(i) = {upper.x * slope(i), upper.y * slope(i + 1), lower.x * slope(i + 2),
                     lower.y * slope(i + 3)};
      }
    };
    if (flags & Step::kCapped) [[unlikely]] {
      pass([&](int i) { return fmaxf(tanh_slope(scores[i]), 0); });  // a hidden score is -inf
    } else {
      pass([](int) { return 1.0F; });
    }
    stage(s_.weight_pipeline.full, nth_).arrive();
    pin_tile(weights);
  }

  HOPKERN_DEVICE void find_score_grads(Fragment<T, kC.rows>& score_grads,
                                       const Accumulator<kC.rows>& weight_grads,
                                       const Row& deltas) {
    s_.weight_pipeline.wait(nth_);
#pragma unroll
    for (int i = 0; i < weight_grads.kSize; i += 4) {
      const RowPair pair{.delta = {deltas.pairs[i / 4].x, deltas.pairs[i / 4].y}};
      const float4 weights = passed(i);
      score_grads.values[i / 2] = score_gradients<T>({weights.x, weights.y}, weight_grads, i, pair);
      score_grads.values[i / 2 + 1] =
          score_gradients<T>({weights.z, weights.w}, weight_grads, i + 2, pair);
    }
    s_.weight_pipeline.release(nth_);
    pin_tile(score_grads);
  }

  HOPKERN_DEVICE float4& passed(int i) {
    return stage(s_.pieces, nth_).vectors[i / 4][threadIdx.x % kWarpgroup];
  }

  const Params& p_;
  Storage& s_;
  Nth nth_{0};
};

}  // namespace hopkern::attn::backward
