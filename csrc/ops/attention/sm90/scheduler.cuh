// One warp finds this block's work, ahead of the others. Every block reads all the lengths for
// itself, so nothing passes between blocks and no scratch needs zeroing.
#pragma once

#include "ops/attention/sm90/indices.cuh"
#include "ops/attention/sm90/shared.cuh"
#include "ops/attention/sm90/unused_rows.cuh"

namespace hopkern::attn {

template <class Storage>
class Scheduler {
 public:
  HOPKERN_DEVICE Scheduler(const Params& p, Storage& shared) : p_(p), shared_(shared) {}

  HOPKERN_DEVICE void run() {
    // These depend on shapes alone, so they are ready before the previous kernel has ended.
#pragma unroll 1
    for (int job = block(); job < p_.plan.whole_jobs; job += p_.plan.blocks) {
      const int group = p_.jobs_per_head.quotient(job);
      schedule<false>(dense_sequence(), 0, group, p_.jobs_per_head.remainder(job), {});
    }
    if (p_.ragged || p_.plan.split) {
      wait_for_previous_grid();
      search();
    }
    publish([](Work& work) { work.place.rows = 0; });
    // Meanwhile the other warps have up to three tiles to go. Packed rows are ragged, so the
    // previous kernel has ended.
    if (p_.output.clears_unused_rows) clear_unused_rows(p_, block(), p_.plan.blocks);
  }

 private:
  static constexpr TileShape kShape = Storage::kC.shape();

  HOPKERN_DEVICE static int block() { return static_cast<int>(blockIdx.x); }

  HOPKERN_DEVICE Sequence dense_sequence() const {
    return {.queries = p_.q_extents.limit, .new_keys = p_.k_extents.limit};
  }

  HOPKERN_DEVICE void search() {
    if (p_.plan.split && lane_index() < 2)
      p_.partials.headers[2 * block() + lane_index()].sharing = {};
    block_steps_ = p_.ragged ? 0 : p_.plan.block_steps;
    measuring_ = p_.plan.split;
#pragma unroll 1
    for (int base = 0; base < (p_.ragged ? p_.geometry.batch : 1); base += kWarp) {
      const JobRun own = p_.ragged ? find_ragged(base) : find_last_wave();
      shared_.found[lane_index()].run = own;
      __syncwarp();
      for_each_lane(own.count > 0,
                    [&](int lane) { schedule_run(shared_.found[lane], base + lane); });
      __syncwarp();
    }
  }

  HOPKERN_DEVICE JobRun find_last_wave() {
    shared_.found[lane_index()].sequence = dense_sequence();
    return stream_k_jobs(lane_index() == 0 ? p_.plan.stream_k_jobs : 0,
                         {0, p_.plan.job_cost, block_steps_, block()});
  }

  // Each lane takes one of the sequences from `base` on. Under stream-K, the first call
  // goes through all the sequences to count the steps, and ends with those at `base`.
  HOPKERN_DEVICE JobRun find_ragged(int base) {
    const Geometry& geometry = p_.geometry;
    const Divisor& blocks = p_.blocks;
    int jobs = 0;
    int cost = 0;
    int length = 0;
#pragma unroll 1
    for (int from = measuring_ ? (geometry.batch - 1) / kWarp * kWarp : base; from >= base;
         from -= kWarp) {
      const int batch = from + lane_index();
      const Sequence sequence = read_sequence(p_, lesser(batch, geometry.batch - 1));
      shared_.found[lane_index()].sequence = sequence;
      jobs = batch < geometry.batch && sequence.queries >= p_.fewest_queries
                 ? count_jobs(geometry, sequence, kShape) * geometry.kv_heads.value
                 : 0;
      cost = job_cost(geometry, sequence, kShape);
      length = static_cast<int>(lesser<int64_t>(length + int64_t{jobs} * cost, kMaxSteps));
    }
    if (measuring_) {
      const int64_t all_steps = lane_sum(int64_t{length});
      block_steps_ = all_steps < kMaxSteps
                         ? blocks.quotient(static_cast<int>(all_steps) + blocks.value - 1)
                         : 0;
      measuring_ = false;
    }
    // Stream-K lays the jobs end to end. Otherwise they go round-robin.
    const int size = block_steps_ > 0 ? jobs * cost : blocks.remainder(jobs);
    const int end = before_ + lane_prefix_sum(size);
    before_ = __shfl_sync(kAllLanes, block_steps_ > 0 ? end : blocks.remainder(end), kWarp - 1);
    if (block_steps_ > 0) return stream_k_jobs(jobs, {end - size, cost, block_steps_, block()});
    const int first = blocks.remainder(block() + blocks.value - blocks.remainder(end - size));
    return round_robin_jobs(jobs, first, blocks);
  }

  // Jobs are numbered by sequence, then KV head, from `first_batch` on.
  HOPKERN_DEVICE void schedule_run(const Found& found, int first_batch) {
    const JobRun& run = found.run;
#pragma unroll 1
    for (int i = 0; i < uniform(run.count); ++i) {
      const int job = run.job(i, p_.plan.blocks);
      const int number = job + p_.plan.whole_jobs;
      const int jobs_per_head = count_jobs(p_.geometry, found.sequence, kShape);
      const int group = number < jobs_per_head ? 0 : number / jobs_per_head;
      schedule<true>(found.sequence, first_batch, group, number - group * jobs_per_head,
                     run.cut(job, block_steps_, block()));
    }
  }

  template <bool kGeneral>
  HOPKERN_DEVICE void schedule(const Sequence& sequence, int first_batch, int group, int job,
                               StreamK cut) {
    const Geometry& geometry = p_.geometry;
    for_each_split(geometry, sequence, job, kShape, cut, [&](const Tile& tile, Sharing sharing) {
      const TilePlace place{first_batch + geometry.kv_heads.quotient(group),
                            geometry.kv_heads.remainder(group), sequence.q_start, tile.first_row,
                            tile.rows};
      publish([&](Work& work) { describe<kGeneral>(work, place, sequence, tile, sharing); });
    });
  }

  // Only general work can have a cache or a packed mask.
  template <bool kGeneral>
  HOPKERN_DEVICE void describe(Work& work, const TilePlace& place, const Sequence& sequence,
                               const Tile& tile, Sharing sharing) const {
    work.place = place;
    work.sequence = sequence;
    work.keys = tile.keys;
    work.clear_begin = tile.last_position - p_.geometry.left;
    work.clear_end = tile.first_position + p_.geometry.right + 1;
    const bool whole = sharing.blocks == 1;
    work.slot = whole ? -1 : partial_slot(block(), sharing);
    work.has_sink = p_.sinks != nullptr && (whole || block() == sharing.first_block);
    work.is_invalid = sequence.is_invalid();
    if (!whole) p_.partials.headers[work.slot] = {place, sharing};

    const Cache& cache = p_.cache;
    work.k_scale = cache.k_scale * (kGeneral && cache.k_scale_tensor ? *cache.k_scale_tensor : 1.F);
    work.v_scale = cache.v_scale * (kGeneral && cache.v_scale_tensor ? *cache.v_scale_tensor : 1.F);

    const Mask& mask = p_.mask;
    if (kGeneral && mask.starts) {
      const uint64_t offset = mask.offsets ? mask.offsets[place.batch] : 0;
      work.mask_start = mask.starts[place.batch] + offset;
      work.mask_token_stride = offset + sequence.cached + sequence.new_keys;
    } else if (mask.data) {
      work.mask_start = place.batch * mask.batch_stride;
      work.mask_token_stride = mask.token_stride;
    }
  }

  template <class Fill>
  HOPKERN_DEVICE void publish(Fill fill) {
    Barrier& filled = shared_.work_pipeline.acquire(cursor_);
    if (elect_one()) {
      fill(shared_.work[cursor_.stage]);
      filled.arrive();
    }
    cursor_.advance();
  }

  const Params& p_;
  Storage& shared_;
  Cursor<Storage::kWorkStages> cursor_;
  int block_steps_ = 0;  // 0 without stream-K
  int before_ = 0;       // the share of the sequences already seen
  bool measuring_ = false;
};

}  // namespace hopkern::attn
