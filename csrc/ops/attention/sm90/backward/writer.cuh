// The thread that adds one warpgroup's pieces of dQ to their sums in the L2 cache.
//
// Key tiles add in the order of their jobs, so every run gives the same bits. A tile waits only for
// the one before it, whose job was taken earlier. The first addend stores, so nothing has to be
// zeroed. The last fetches the sum for its consumer to finish, so no kernel has to convert it.
#pragma once

#include "ops/attention/sm90/backward/shared.cuh"

namespace hopkern::attn::backward {

template <class Storage>
HOPKERN_DEVICE void write_pieces(const Problem& p, Storage& shared, int warpgroup) {
  auto& [ready, used] = shared.handoffs[warpgroup];
  Piece& piece = shared.pieces[warpgroup];
  struct Task {
    int flags;
    int addend;
    Piece* sum;
    int* added;

    HOPKERN_DEVICE bool is_last() const { return flags & Step::kLastAddend; }
    HOPKERN_DEVICE bool fetches() const { return is_last() && addend > 0; }
  };
  const auto take = [&](Nth nth) {
    const Step& step = shared.wait_step(nth);
    const int64_t index = step.first_piece + warpgroup;
    const Task task{step.flags, step.addend, reinterpret_cast<Piece*>(p.sums) + index,
                    p.added + index};
    shared.step_pipeline.release(nth);
    return task;
  };

  // The wait, the addition and the publication are each a trip to the L2 cache, and together take
  // most of a step. So the buffer is freed before the third, and all else happens in their shadow.
  Task task = take({0});
  if (!task.fetches()) ready.arrive();
#pragma unroll 1
  for (Nth nth{0}; !(task.flags & Step::kEnd); nth = nth + 1) {
    if (task.addend > 0) wait_for_value(task.added, task.addend);
    if (task.fetches()) {
      ready.arrive_expecting(sizeof(Piece));
      bulk_load(&piece, ready, task.sum, sizeof(Piece));
    }
    used.wait(nth.count % 2);
    fence_async_shared();
    if (!task.is_last()) {
      task.addend == 0 ? bulk_store(task.sum, &piece, sizeof(Piece))
                       : bulk_add(reinterpret_cast<float*>(task.sum), &piece, sizeof(Piece));
      commit_stores();
    }
    const Task next = take(nth + 1);
    finish_stores();
    if (!next.fetches()) ready.arrive();
    if (!task.is_last()) publish(task.added, task.addend + 1);
    task = next;
  }
}

}  // namespace hopkern::attn::backward
