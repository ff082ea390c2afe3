// The thread that loads every tile, by TMA.
#pragma once

#include "ops/attention/sm90/backward/shared.cuh"

namespace hopkern::attn::backward {

// One head's rows. The absent ones load as zeros, so no neighbour's rows reach a product.
struct Box {
  int batch;
  int head;
  int first_row;
  int absent;
};

HOPKERN_DEVICE Box query_box(const Problem& p, const Step& step) {
  return {p.sections ? 0 : step.batch, step.head, step.first_query, step.absent_queries};
}

HOPKERN_DEVICE Box key_box(const Problem& p, const Step& step) {
  return {p.sections ? 0 : step.batch, step.kv_head, step.first_key, step.absent_keys};
}

template <int kColumns>
HOPKERN_DEVICE void prefetch_rows(const TensorMap& map, Box box) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 64) {
    tma_prefetch(map, column, -box.absent, box.head, box.first_row + box.absent, box.batch);
  }
}

template <class Tile>
HOPKERN_DEVICE void load_rows(Tile& tile, Barrier& full, const TensorMap& map, Box box,
                              Eviction eviction = Eviction::kNormal) {
  full.arrive_expecting(Tile::kBytes);
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    tma_load(eviction, tile.panel(panel), full, map, panel * Tile::kPanelColumns, -box.absent,
             box.head, box.first_row + box.absent, box.batch);
  }
}

// The barrier of `own`'s nth tile, once its place is free.
template <bool kTradesPlaces, class Own, class Other>
HOPKERN_DEVICE Barrier& acquire(Own& own, Other& other, Nth nth) {
  if constexpr (kTradesPlaces) {
    other.acquire(nth);
    return stage(own.full, nth);
  } else {
    return own.acquire(nth);
  }
}

// The streamed tile of each product goes first, since its stage is free sooner.
template <class Storage>
HOPKERN_DEVICE void load_tiles(const Params& p, Storage& s) {
  constexpr bool kTrades = Storage::kTradesPlaces;
  [[maybe_unused]] constexpr Eviction kOnce =
      Eviction::kFirst;  // leaves the L2 cache to Q, dO and dQ
#pragma unroll 1
  for (Nth nth{0};; nth = nth + 1) {
    const Step step = s.wait_step(nth);
    s.step_pipeline.release(nth);
    if (step.flags & Step::kEnd) return;
    const bool first = step.flags & Step::kFirst;
    const Nth job{static_cast<uint32_t>(step.job)};
    auto& for_scores = s.template streamed<true>(nth);
    auto& other = s.template streamed<false>(nth);
    const Box queries = query_box(p.problem, step);
    const Box keys = key_box(p.problem, step);
    if constexpr (Storage::kC.keeps_keys()) {
      Barrier& full = acquire<kTrades>(s.q_pipeline, s.out_grad_pipeline, nth);
      auto& pairs = stage(s.row_pairs, nth);
      full.expect(sizeof(pairs));
      bulk_load(pairs, full, p.problem.row_pairs + step.first_pair, sizeof(pairs));
      load_rows(for_scores, full, p.q_map, queries);
      if (first) load_rows(stage(s.k, job), s.k_pipeline.acquire(job), p.k_map, keys, kOnce);
      load_rows(other, acquire<kTrades>(s.out_grad_pipeline, s.q_pipeline, nth), p.out_grad_map,
                queries);
      if (first) load_rows(stage(s.v, job), s.v_pipeline.acquire(job), p.v_map, keys, kOnce);
    } else {
      load_rows(for_scores, acquire<kTrades>(s.k_pipeline, s.v_pipeline, nth), p.k_map, keys);
      if (first) load_rows(stage(s.q, job), s.q_pipeline.acquire(job), p.q_map, queries);
      load_rows(other, acquire<kTrades>(s.v_pipeline, s.k_pipeline, nth), p.v_map, keys);
      if (first)
        load_rows(stage(s.out_grad, job), s.out_grad_pipeline.acquire(job), p.out_grad_map,
                  queries);
    }
  }
}

}  // namespace hopkern::attn::backward
