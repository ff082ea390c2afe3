// Walks a range of chunks, forwards with the state or backwards with its gradient.
//
// Each chunk passes through three roles: a loader, a solver, and a warpgroup for each slab of the
// state. Only the last depends on the chunk before, so the first two run ahead.
#include "arch/sm90/pipeline.cuh"
#include "gpu/launch.cuh"
#include "ops/delta_rule/sm90/params.h"
#include "ops/delta_rule/sm90/solver.cuh"
#include "ops/delta_rule/sm90/state.cuh"

namespace hopkern::delta {
namespace {

constexpr int kStages = 3;
constexpr int kThreads = (kLaneSlabs + 2) * kWarpgroup;
constexpr int kWarps = kWarpgroup / kWarp;
constexpr int kSolverBarrier = 1;
constexpr int kOutboxBarriers = 2;

// They add up to four times the 128 that every thread starts with.
template <Scan kScan>
struct Registers {
  static constexpr bool kTwoStates = kScan == Scan::kSummary;
  static constexpr int kLoader = kTwoStates ? 32 : 48;
  static constexpr int kSolver = kTwoStates ? 80 : 112;
  static constexpr int kSlab = kTwoStates ? 200 : 176;
};

struct Work {
  Range range;
  int chunks;   // in the timeline
  bool relays;  // a summary's transition is wanted
};

template <class T>
struct Shared {
  Stage<T> stages[kStages];
  SquareTile<T> outboxes[kLaneSlabs];
  Triangle triangle;
  Label labels[kStages];
  Pipeline<kStages> loads;
  Barrier gated[kStages];
  Barrier solved[kStages];
  Work work;  // here, because the roles have no registers to spare
};

HOPKERN_DEVICE Work find_work(const ScanParams& params, bool reverse) {
  const Schedule& schedule = params.schedule;
  const int index = static_cast<int>(blockIdx.x);
  const int chunks = schedule.timeline.count();
  if (!params.summarize) return {schedule.range(index, reverse), chunks, false};
  const Handover handover = schedule.handover(index, reverse);
  return {handover.chunks, chunks, handover.relays};
}

template <Scan kScan, class T>
HOPKERN_DEVICE void start_loads(const ScanParams& params, const Label& label, Stage<T>& stage,
                                Barrier& landed) {
  constexpr bool kQueries = reads_queries(kScan);
  const Chunk& chunk = label.chunk;
  const int tiles = chunk.live_rows() == 0 ? 0 : 2 + kQueries;
  landed.arrive_expecting(tiles * KeyTile<T>::kBytes);
  if (tiles == 0) return;
  const int key_head = params.problem.group.quotient(label.head);
  load_rows(stage.k, landed, params.k, chunk, key_head);
  if (kQueries) load_rows(stage.q, landed, params.q, chunk, key_head);
  load_rows(stage.values, landed, params.values, chunk, label.head, label.first_slab * kSlab);
}

// Each stage has a warp of its own, so a wait for one stage never holds up another.
template <Scan kScan, class T>
HOPKERN_DEVICE void run_loader(const ScanParams& params, const Work& work, Shared<T>& shared) {
  const Problem& problem = params.problem;
  Cursor<kStages> place{.stage = warp_index() % kWarps};
  Stage<T>& stage = shared.stages[place.stage];
#pragma unroll 1
  for (int step = place.stage; step < work.range.size; step += kStages, place.parity ^= 1) {
    const int lane = work.range[step] / work.chunks;
    const int index = work.range[step] - lane * work.chunks;
    const Label label{params.schedule.timeline[index], index, problem.lanes_per_head.quotient(lane),
                      problem.lanes_per_head.remainder(lane) * kLaneSlabs};
    const int live_rows = label.chunk.live_rows();
    const ChunkGates gates = load_gates(problem, label.chunk, label.head);

    Barrier& landed = shared.loads.acquire(place);
    __syncwarp();
    if (elect_one()) {
      start_loads<kScan>(params, label, stage, landed);
      shared.labels[place.stage] = label;
    }
    __syncwarp();
    activate_gates(stage.gates, problem, gates, live_rows);
    landed.arrive();
    shared.loads.wait(place);
    clear_rows<kWarp>(stage.values, live_rows);
    weigh_keys(stage.gates, problem, stage.k, live_rows);
    if (live_rows < kChunk) fence_async_shared();
    shared.gated[place.stage].arrive();
  }
}

// The loaders' fourth warp takes the queries of every stage.
template <class T>
HOPKERN_DEVICE void run_queries(const ScanParams& params, const Work& work, Shared<T>& shared) {
  Cursor<kStages> place;
#pragma unroll 1
  for (int step = 0; step < work.range.size; ++step, place.advance()) {
    Stage<T>& stage = shared.stages[place.stage];
    shared.loads.wait(place);
    const int live_rows = shared.labels[place.stage].chunk.live_rows();
    weigh_queries(stage.gates, params.problem, stage.q, live_rows);
    if (live_rows < kChunk) fence_async_shared();
    shared.gated[place.stage].arrive();
  }
}

template <Scan kScan, class T>
HOPKERN_DEVICE void run_solver(const ScanParams& params, const Work& work, Shared<T>& shared) {
  Cursor<kStages> place;
#pragma unroll 1
  for (int step = 0; step < work.range.size; ++step, place.advance()) {
    Stage<T>& stage = shared.stages[place.stage];
    shared.gated[place.stage].wait(place.parity);
    solve_chunk<reads_queries(kScan)>(stage.correction, stage.scores, stage.q, stage.k, stage.gates,
                                      params.problem.scale, shared.triangle, kSolverBarrier);
    fence_async_shared();
    shared.solved[place.stage].arrive();
  }
}

HOPKERN_DEVICE void start_sequence(State& state, const ScanParams& params, const Label& label,
                                   int slab) {
  state.fill(0);
  for_states(state, params.start, params.problem, label.chunk.sequence, label.head,
             label.first_slab + slab, [](float& value, const float& stored) { value = stored; });
}

HOPKERN_DEVICE void hand_over(State& state, float* carries, int slab) {
  for_carry(state, carries + blockIdx.x * kCarrySize, slab,
            [](float x, float y, float2& pair) { pair = {x, y}; });
}

// The state at the start of a range that begins inside a sequence.
HOPKERN_DEVICE void take_over(State& state, const ScanParams& params, const Work& work, int slab) {
  if (params.summarize) return state.fill(0);
  for_carry(state, params.carries + (blockIdx.x - work.range.step) * kCarrySize, slab,
            [](float& x, float& y, const float2& pair) { x = pair.x, y = pair.y; });
}

// A handover lies within one sequence. Its state and its transition share each chunk's solution.
template <class T>
HOPKERN_DEVICE void run_summary(const ScanParams& params, const Work& work, Shared<T>& shared,
                                int slab) {
  SlabWork<T> own{params, {shared.outboxes[slab], kOutboxBarriers + slab}, slab};
  State state, transition;
  shared.gated[0].wait(0);
  start_sequence(state, params, shared.labels[0], slab);
  if (work.relays) state.fill(0);  // Filled any earlier, it is spilled before the registers grow.
  const int one = slab * kSlab + State::row(0) - State::column(0);
#pragma unroll
  for (int i = 0; i < State::kSize; ++i) {
    transition[i] = State::column_step(i) - 8 * State::half(i) == one ? 1 : 0;
  }
  Cursor<kStages> place;
#pragma unroll 1
  for (int step = 0; step < work.range.size; ++step, place.advance()) {
    Stage<T>& stage = shared.stages[place.stage];
    const Label& label = shared.labels[place.stage];
    shared.gated[place.stage].wait(place.parity);
    shared.solved[place.stage].wait(place.parity);
    own.lane_slab = warpgroup_index();  // Found again, it holds no register through the loop.
    advance<Scan::kSummary>(state, stage, label, own);
    if (uniform(work.relays)) advance<Scan::kSummary, true>(transition, stage, label, own);
    shared.loads.release(place);
  }
  slab = warpgroup_index();
  hand_over(state, params.carries, slab);
  if (work.relays) hand_over(transition, params.transitions, slab);
}

template <Scan kScan, class T>
HOPKERN_DEVICE void run_slab(const ScanParams& params, const Work& work, Shared<T>& shared,
                             int slab) {
  constexpr bool kReverse = kScan == Scan::kReverse;
  SlabWork<T> own{params, {shared.outboxes[slab], kOutboxBarriers + slab}, slab};
  State state;
  Cursor<kStages> place;
  shared.gated[0].wait(0);
  if (shared.labels[0].chunk.behind(kReverse) > 0) take_over(state, params, work, slab);
#pragma unroll 1
  for (int step = 0; step < work.range.size; ++step, place.advance()) {
    Stage<T>& stage = shared.stages[place.stage];
    const Label& label = shared.labels[place.stage];
    shared.gated[place.stage].wait(place.parity);
    if (label.chunk.behind(kReverse) == 0) start_sequence(state, params, label, slab);
    shared.solved[place.stage].wait(place.parity);
    if constexpr (kReverse) {
      retreat(state, stage, label, own);
    } else {
      advance<kScan>(state, stage, label, own);
    }
    if (kScan != Scan::kReplay && label.chunk.ahead(kReverse) == 0) {
      for_states(state, params.end, params.problem, label.chunk.sequence, label.head,
                 label.first_slab + slab,
                 [](const float& value, float& stored) { stored = value; });
    }
    shared.loads.release(place);
  }
  if (kReverse && params.summarize) hand_over(state, params.carries, slab);
}

template <Scan kScan, class T>
__global__ void __launch_bounds__(kThreads, 1) scan(const __grid_constant__ ScanParams params) {
  auto& shared = dynamic_shared<Shared<T>>();
  if (threadIdx.x == 0) {
    shared.loads.init(1 + kWarp,
                      kLaneSlabs * kWarpgroup);  // full: the tiles, and the activated gates
    for (Barrier& barrier : shared.gated) barrier.init(reads_queries(kScan) ? 2 * kWarp : kWarp);
    for (Barrier& barrier : shared.solved) barrier.init(kWarpgroup);
    fence_barrier_init();
  }
  wait_for_previous_grid();
  release_next_grid();
  if (threadIdx.x == 0) shared.work = find_work(params, kScan == Scan::kReverse);
  __syncthreads();
  const Work& work = shared.work;
  if (work.range.size == 0) return;

  const int role = warpgroup_index();
  if (role < kLaneSlabs) {
    grow_registers<Registers<kScan>::kSlab>();
    if constexpr (kScan == Scan::kSummary) {
      run_summary(params, work, shared, role);
    } else {
      run_slab<kScan>(params, work, shared, role);
    }
  } else if (role == kLaneSlabs) {
    shrink_registers<Registers<kScan>::kSolver>();
    run_solver<kScan>(params, work, shared);
  } else {
    shrink_registers<Registers<kScan>::kLoader>();
    if (warp_index() % kWarps < kStages) {
      run_loader<kScan>(params, work, shared);
    } else if constexpr (reads_queries(kScan)) {
      run_queries(params, work, shared);
    }
  }
}

}  // namespace

template <Scan kScan>
void launch_scan(const Call& call, DType dtype, int blocks, const ScanParams& params) {
  const LaunchShape shape{.grid = {blocks}, .threads = kThreads, .dependent_launch = true};
  if (dtype == DType::kFloat16) {
    launch<scan<kScan, Half>, sizeof(Shared<Half>)>(call, shape, params);
  } else {
    launch<scan<kScan, BFloat16>, sizeof(Shared<BFloat16>)>(call, shape, params);
  }
}

template void launch_scan<Scan::kOutput>(const Call&, DType, int, const ScanParams&);
template void launch_scan<Scan::kReplay>(const Call&, DType, int, const ScanParams&);
template void launch_scan<Scan::kSummary>(const Call&, DType, int, const ScanParams&);
template void launch_scan<Scan::kReverse>(const Call&, DType, int, const ScanParams&);

}  // namespace hopkern::delta
