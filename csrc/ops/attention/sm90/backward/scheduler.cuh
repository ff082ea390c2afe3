// The warp that takes jobs from the counter, and posts their steps.
#pragma once

#include "ops/attention/sm90/backward/loader.cuh"
#include "ops/attention/sm90/backward/sections.cuh"

namespace hopkern::attn::backward {

template <class Storage>
class Scheduler {
 public:
  HOPKERN_DEVICE Scheduler(const Params& params, Storage& shared)
      : params_(params), p_(params.problem), shared_(shared) {}

  HOPKERN_DEVICE void run() {
    while (take_job()) {
    }
    post({.flags = Step::kEnd});
  }

 private:
  static constexpr Config kC = Storage::kC;
  static constexpr auto kKind = kC.keeps_keys() ? &TileCounts::keys : &TileCounts::queries;
  static_assert(kC.keeps_keys() || kC.rows == kPaddedRows);

  HOPKERN_DEVICE bool take_job() {
    // A job that is taken long before it starts would hold up those that add to its dQ later.
    shared_.step_pipeline.acquire(posted_ + 2);
    const int index = uniform(lane_index() == 0 ? atomicAdd(p_.next_job + params_.launch, 1) : 0);
    const int units = kC.keeps_keys() ? p_.geometry.kv_heads.value * p_.splits.count() : p_.heads;
    if (index >= params_.jobs) return false;
    Section section;
    Job job;
    if (p_.sections) {
      const Section* found = find_section(p_, kKind, index / units);
      if (found == p_.sections + p_.geometry.batch) return false;
      section = *found;
      const int tiles = found[1].before.*kKind - section.before.*kKind;
      job = job_at(index - section.before.*kKind * units, units, tiles, params_.order);
    } else {
      const int tiles = kC.keeps_keys() ? ceil_div(p_.k_extents.limit, kC.keys)
                                        : ceil_div(p_.q_extents.limit, kC.rows);
      job = job_at(index, params_.units.end - params_.units.begin, tiles, params_.order);
      job.unit += params_.units.begin;
      section = dense_section(p_, job.unit / units);
      job.unit %= units;
    }
    if constexpr (kC.keeps_keys()) {
      post_key_job(section, job);
    } else {
      post_query_job(section, job);
    }
    return true;
  }

  // The queries go the opposite way to the jobs, so a job never has to reach a tile of dQ before
  // one that was taken earlier.
  HOPKERN_DEVICE void post_key_job(const Section& section, Job job) {
    const Sequence& sequence = section.sequence;
    if (job.tile * kC.keys >= sequence.new_keys) return;
    const Divisor& heads = params_.job_heads;
    const int first_head = job.unit / p_.splits.rows * heads.value;
    const int split_tiles =
        ceil_div((padding(sequence) + sequence.queries) / kC.rows, p_.splits.rows);
    const int split_begin = job.unit % p_.splits.rows * split_tiles;
    Range tiles = query_tiles(p_.geometry, sequence, job.tile, kC.shape());
    tiles = {greater(tiles.begin, split_begin), lesser(tiles.end, split_begin + split_tiles)};
    if (tiles.count() == 0) {
      const int end = sequence.k_start + lesser((job.tile + 1) * kC.keys, sequence.new_keys);
#pragma unroll 1
      for (int key = sequence.k_start + job.tile * kC.keys; key < end; ++key) {
        clear_key_gradients(p_, section.batch, key, job.unit);
      }
      return;
    }
    const int steps = tiles.count() * heads.value;
#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      const int tile =
          job.is_reversed ? tiles.begin + heads.quotient(i) : tiles.end - 1 - heads.quotient(i);
      Step step =
          make_step(section, first_head + heads.remainder(i), tile, job.tile, job.is_reversed);
      step.split_head = job.unit;
      post_in_job(step, i == 0, i == steps - 1);
    }
  }

  // Under a causal mask the last queries' jobs are the longest.
  HOPKERN_DEVICE void post_query_job(const Section& section, Job job) {
    const int tile = ceil_div(section.sequence.queries, kC.rows) - 1 - job.tile;
    const Range tiles = key_tiles(p_.geometry, section.sequence, tile, kC.shape());
#pragma unroll 1
    for (int i = 0; i < tiles.count(); ++i) {
      post_in_job(make_step(section, job.unit, tile, tiles.begin + i), i == 0,
                  i == tiles.count() - 1);
    }
  }

  HOPKERN_DEVICE Step make_step(const Section& section, int head, int query_tile, int key_tile,
                                bool is_reversed = false) {
    const Geometry& geometry = p_.geometry;
    const Sequence& sequence = section.sequence;
    const int query = query_tile * kC.rows - padding(sequence);
    const int key = lesser(key_tile * kC.keys, sequence.new_keys - kC.keys);
    Step step{.job = jobs_,
              .diagonal = sequence.position() + query - key,
              .batch = section.batch,
              .head = head,
              .first_query = sequence.q_start + query,
              .absent_queries = greater(-query, 0),
              .kv_head = geometry.group.quotient(head),
              .first_key = sequence.k_start + key,
              .absent_keys = key_tile * kC.keys - key};
    if (step.absent_keys > 0 || step.diagonal + geometry.right < kC.keys - 1 ||
        step.diagonal + kC.rows - 1 > geometry.left || p_.mask.data) {
      step.flags = Step::kMasked;
    }
    if (params_.softcap > 0) step.flags |= Step::kCapped;
    step.first_pair =
        (int64_t{head} * p_.capacity.queries + section.before.queries) * (kPaddedRows / 2) +
        query_tile * (kC.rows / 2);
    if constexpr (Storage::kFused) {
      const Range addends = key_tiles(geometry, sequence, query_tile, kC.shape());
      step.addend = is_reversed ? addends.end - 1 - key_tile : key_tile - addends.begin;
      if (step.addend == 0) step.flags |= Step::kFirstAddend;
      if (step.addend == addends.count() - 1) step.flags |= Step::kLastAddend;
      step.first_piece =
          (int64_t{head} * p_.capacity.sums + section.before.sums) * p_.pieces + 2 * query_tile;
    }
    return step;
  }

  HOPKERN_DEVICE void post_in_job(Step step, bool is_first, bool is_last) {
    if (is_first) step.flags |= Step::kFirst;
    if (is_last) {
      step.flags |= Step::kLast;
      ++jobs_;
    }
    post(step);
  }

  HOPKERN_DEVICE void post(const Step& step) {
    Barrier& full = shared_.step_pipeline.acquire(posted_);
    if (elect_one()) {
      stage(shared_.steps, posted_) = step;
      full.arrive();
      if (!(step.flags & Step::kEnd)) prefetch(step);
    }
    __syncwarp();
    posted_ = posted_ + 1;
  }

  // Two stages hide a load from the L2 cache, but not from DRAM.
  HOPKERN_DEVICE void prefetch(const Step& step) {
    const bool first = step.flags & Step::kFirst;
    if (kC.keeps_keys() ? step.flags & Step::kFirstAddend : first) {
      prefetch_rows<kC.key_size>(params_.q_map, query_box(p_, step));
      prefetch_rows<kC.value_size>(params_.out_grad_map, query_box(p_, step));
    }
    if (kC.keeps_keys() && first) {
      prefetch_rows<kC.key_size>(params_.k_map, key_box(p_, step));
      prefetch_rows<kC.value_size>(params_.v_map, key_box(p_, step));
    }
  }

  const Params& params_;
  const Problem& p_;
  Storage& shared_;
  Nth posted_{0};
  int jobs_ = 0;
};

}  // namespace hopkern::attn::backward
