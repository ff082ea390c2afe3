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

}  // namespace hopkern::sm90
