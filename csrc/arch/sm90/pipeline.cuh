// A circular pipeline of stages between producers and consumers.
#pragma once

#include "arch/sm90/instructions.cuh"

namespace hopkern::sm90 {

// A stage, and its barriers' phase. Producers and consumers each keep their own.
template <int kStages>
struct Cursor {
  int stage = 0;
  int parity = 0;

  HOPKERN_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Counts a pipeline's uses. One count can be the cursor of pipelines of any depths.
struct Nth {
  uint32_t count;

  HOPKERN_DEVICE Nth operator+(int more) const { return {count + more}; }

  template <int kStages>
  HOPKERN_DEVICE operator Cursor<kStages>() const {
    return {static_cast<int>(count % kStages), static_cast<int>(count / kStages % 2)};
  }
};

// The stages' barriers, in shared memory.
template <int kStages>
struct Pipeline {
  // One thread calls this, then fence_barrier_init(), and then the block syncs.
  HOPKERN_DEVICE void init(int producer_arrivals, int consumer_arrivals) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producer_arrivals);
      empty[stage].init(consumer_arrivals);
    }
  }

  // Producer: waits until the stage is free, and returns the barrier that says it is filled.
  HOPKERN_DEVICE Barrier& acquire(Cursor<kStages> cursor) {
    empty[cursor.stage].wait(cursor.parity ^ 1);
    return full[cursor.stage];
  }

  // Consumer.
  HOPKERN_DEVICE void wait(Cursor<kStages> cursor) { full[cursor.stage].wait(cursor.parity); }
  HOPKERN_DEVICE void release(Cursor<kStages> cursor) { empty[cursor.stage].arrive(); }

  Barrier full[kStages];
  Barrier empty[kStages];
};

// The consumers issue their products in rotation, so that one's other work runs during the others'.
// Left alone they can fall into step, and leave the tensor cores idle together. Uses named barriers
// 1 to kConsumers.
template <int kConsumers>
struct PingPong {
  int warpgroup;

  HOPKERN_DEVICE void wait() const { named_sync(1 + warpgroup, 2 * kWarpgroup); }
  HOPKERN_DEVICE void pass() const {
    named_arrive(warpgroup + 1 == kConsumers ? 1 : warpgroup + 2, 2 * kWarpgroup);
  }
};

}  // namespace hopkern::sm90
