// Threads, warps, blocks and their barriers.
#undef _FORTIFY_SOURCE  // it forbids _longjmp between stacks

#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "core/arithmetic.h"

namespace hopkern::emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr int kMaxCluster = 8;
constexpr int kMaxThreads = 1024;
constexpr int kRegisterFile = 65536;

struct Meeting {
  int arrived = 0;
  int expected = 0;  // negative: every live thread
  uint32_t generation = 0;

  void end_if_complete(int live) {
    if (arrived == 0 || arrived < (expected < 0 ? live : expected)) return;
    arrived = 0;
    ++generation;
  }
};

struct Warp {
  int live = 0;
  Meeting meeting;
  std::array<void*, kLanes> payloads{};
  void (*action)(void* const*) = nullptr;
  std::array<std::array<uint64_t, kLanes>, 2> offers{};  // by the generation's parity
};

struct Block {
  uint3 index{};
  int live = 0;
  std::array<Meeting, 16> named{};
  std::array<Warp, kMaxThreads / kLanes> warps{};
  std::array<int, kMaxThreads / 128> registers{};
};

struct Thread {
  std::jmp_buf context{};
  int rank = 0;
  int index = 0;
  bool done = true;
  const uint32_t* word = nullptr;
  uint32_t mask = 0;
  uint32_t value = 0;
  const char* reason = "";
  uint32_t cluster_generation = 0;
  InFlight in_flight;

  [[nodiscard]] bool runnable() const {
    return !done && (word == nullptr || (*word & mask) != value);
  }
};

struct Machine {
  std::mutex mutex;
  std::jmp_buf scheduler{};
  std::deque<Thread> threads;  // grows and is reused, since a fiber is slow to make
  std::array<Block, kMaxCluster> blocks{};
  Meeting cluster;
  int live = 0;
  Thread* current = nullptr;
  std::vector<Action> deferred;
  std::minstd_rand random;
  Entry entry = nullptr;
  const void* params = nullptr;
  size_t shared_bytes = 0;
  int cluster_size = 1;
};

Machine machine;
alignas(1024) std::array<std::array<unsigned char, gpu::kMaxSharedBytes>, kMaxCluster> shared;

Block& block() { return machine.blocks[machine.current->rank]; }
Warp& warp() { return block().warps[machine.current->index / kLanes]; }

void yield() {
  if (_setjmp(machine.current->context) == 0) _longjmp(machine.scheduler, 1);
}

void retire_thread() {
  InFlight& work = in_flight();
  if (!work.products.open.empty() || !work.products.retire(0).empty()) crash("exit during a wgmma");
  if (!work.stores.open.empty() || !work.stores.retire(0).empty())
    crash("exit during a bulk store");
  work.copies = {};
  machine.current->done = true;
  warp().meeting.end_if_complete(--warp().live);
  block().named[0].end_if_complete(--block().live);
  machine.cluster.end_if_complete(--machine.live);
}

[[noreturn]] void fiber_main() {
  for (;;) {
    yield();
    machine.entry(machine.params);
    retire_thread();
  }
}

void make_fiber() {
  machine.current = &machine.threads.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  makecontext(&context, fiber_main, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}

[[gnu::noinline]] void resume(Thread& thread) {
  machine.current = &thread;
  thread.word = nullptr;
  threadIdx = {static_cast<unsigned>(thread.index), 0, 0};
  blockIdx = block().index;
  if (_setjmp(machine.scheduler) == 0) _longjmp(thread.context, 1);
}

// Runs one warp's lanes until none can go on. Says whether any ran.
bool run_warp(int first) {
  bool any = false;
  for (bool again = true; again; any |= again) {
    again = false;
    for (int lane = 0; lane < kLanes; ++lane) {
      Thread& thread = machine.threads[first + lane];
      if (!thread.runnable()) continue;
      resume(thread);
      again = true;
    }
  }
  return any;
}

[[noreturn]] void report_deadlock(int threads) {
  std::map<std::string, int> sleepers;
  for (int i = 0; i < threads; ++i) {
    const Thread& thread = machine.threads[i];
    if (thread.done) continue;
    std::string place = "block " + std::to_string(machine.blocks[thread.rank].index.x) + ", warp " +
                        std::to_string(thread.index / kLanes) + ": " + thread.reason;
    const auto offset =
        reinterpret_cast<const unsigned char*>(thread.word) - shared[thread.rank].data();
    if (offset >= 0 && offset < gpu::kMaxSharedBytes)
      place += " at offset " + std::to_string(offset);
    ++sleepers[place];
  }
  std::string report = "deadlock";
  for (const auto& [place, count] : sleepers)
    report += "\n  " + place + " x" + std::to_string(count);
  crash(report);
}

void run_cluster(uint3 first_block, int block_threads) {
  const int threads = machine.cluster_size * block_threads;
  machine.live = threads;
  machine.cluster = {.expected = -1};
  for (int rank = 0; rank < machine.cluster_size; ++rank) {
    Block& fresh = machine.blocks[rank] = {.index = first_block, .live = block_threads};
    fresh.index.x += rank;
    for (Warp& each : fresh.warps) each.live = kLanes;
    std::memset(shared[rank].data(), 0xff, machine.shared_bytes);
  }
  for (int i = 0; i < threads; ++i) {
    Thread& thread = machine.threads[i];
    thread.rank = i / block_threads;
    thread.index = i % block_threads;
    thread.done = false;
  }
  std::vector<int> order(threads / kLanes);
  std::iota(order.begin(), order.end(), 0);
  while (machine.live > 0 || !machine.deferred.empty()) {
    std::shuffle(order.begin(), order.end(), machine.random);
    bool progress = false;
    for (const int index : order) progress |= run_warp(index * kLanes);
    if (progress) continue;
    if (machine.deferred.empty()) report_deadlock(threads);
    // Some of the copies land, in any order.
    for (size_t count = ceil_div(machine.deferred.size(), 4); count > 0; --count) {
      std::swap(machine.deferred[machine.random() % machine.deferred.size()],
                machine.deferred.back());
      const Action action = std::move(machine.deferred.back());
      machine.deferred.pop_back();
      action();
    }
  }
}

void meet(Meeting& meeting, int expected, int live, bool wait, const char* reason) {
  if (meeting.arrived > 0 && meeting.expected != expected) crash("two counts for one barrier");
  const uint32_t generation = meeting.generation;
  meeting.expected = expected;
  ++meeting.arrived;
  meeting.end_if_complete(live);
  if (wait) sleep_while(meeting.generation, ~0U, generation, reason);
}

}  // namespace

void run_grid(Entry entry, const void* params, const gpu::LaunchShape& shape) {
  const std::lock_guard lock(machine.mutex);
  while (machine.threads.size() < static_cast<size_t>(shape.cluster) * shape.threads) make_fiber();
  machine.entry = entry;
  machine.params = params;
  machine.shared_bytes = shape.shared_bytes;
  machine.cluster_size = shape.cluster;
  blockDim = {static_cast<unsigned>(shape.threads), 1, 1};
  gridDim = {static_cast<unsigned>(shape.grid.x), static_cast<unsigned>(shape.grid.y),
             static_cast<unsigned>(shape.grid.z)};
  std::vector<uint3> clusters;
  for (unsigned z = 0; z < gridDim.z; ++z) {
    for (unsigned y = 0; y < gridDim.y; ++y) {
      for (unsigned x = 0; x < gridDim.x; x += shape.cluster) clusters.push_back({x, y, z});
    }
  }
  std::shuffle(clusters.begin(), clusters.end(), machine.random);
  for (const uint3 first_block : clusters) run_cluster(first_block, shape.threads);
}

void crash(const std::string& problem) {
  std::cerr << "emulator: block (" << blockIdx.x << ", " << blockIdx.y << ", " << blockIdx.z
            << "), thread " << threadIdx.x << ": " << problem << '\n';
  std::abort();
}

InFlight& in_flight() { return machine.current->in_flight; }
int cluster_rank() { return machine.current->rank; }

unsigned char* shared_at(int rank, uint32_t address, size_t bytes) {
  if (rank < 0 || rank >= machine.cluster_size) crash("no such block in the cluster");
  if (machine.blocks[rank].live == 0)
    crash("access to the shared memory of a block that has exited");
  if (address < kSharedBase || address - kSharedBase + bytes > machine.shared_bytes) {
    crash("shared address " + std::to_string(address) + " is out of bounds");
  }
  return shared[rank].data() + (address - kSharedBase);
}

uint32_t shared_address(const void* pointer) {
  const auto offset = static_cast<const unsigned char*>(pointer) - shared[cluster_rank()].data();
  if (offset < 0 || offset > gpu::kMaxSharedBytes) crash("not a pointer to shared memory");
  return kSharedBase + offset;
}

void sleep_while(const uint32_t& word, uint32_t mask, uint32_t value, const char* reason) {
  if ((word & mask) != value) return;
  Thread& thread = *machine.current;
  thread.word = &word;
  thread.mask = mask;
  thread.value = value;
  thread.reason = reason;
  yield();
}

void later(Action action) { machine.deferred.push_back(std::move(action)); }

void converge(void* payload, void (*action)(void* const* payloads)) {
  Warp& lanes = warp();
  if (lanes.meeting.arrived > 0 && lanes.action != action)
    crash("lanes are at different instructions");
  lanes.action = action;
  lanes.payloads[machine.current->index % kLanes] = payload;
  if (action != nullptr && lanes.live < kLanes) crash("a warp-wide instruction lacks lanes");
  if (action != nullptr && lanes.meeting.arrived == kLanes - 1) action(lanes.payloads.data());
  meet(lanes.meeting, -1, lanes.live, true, "a warp-wide instruction");
}

const std::array<uint64_t, kLanes>& exchange(uint64_t value) {
  auto& offers = warp().offers[warp().meeting.generation % 2];
  offers[machine.current->index % kLanes] = value;
  converge(nullptr, nullptr);
  return offers;
}

void named_barrier(int id, int threads, bool wait) {
  static constexpr std::array kReasons{"__syncthreads", "barrier 1",  "barrier 2",  "barrier 3",
                                       "barrier 4",     "barrier 5",  "barrier 6",  "barrier 7",
                                       "barrier 8",     "barrier 9",  "barrier 10", "barrier 11",
                                       "barrier 12",    "barrier 13", "barrier 14", "barrier 15"};
  converge(nullptr, nullptr);  // the hardware counts whole warps
  meet(block().named.at(id), threads, block().live, wait, kReasons.at(id));
}

void cluster_arrive() {
  machine.current->cluster_generation = machine.cluster.generation;
  meet(machine.cluster, -1, machine.live, false, "");
}

void cluster_wait() {
  sleep_while(machine.cluster.generation, ~0U, machine.current->cluster_generation, "cluster_wait");
}

void set_registers(int registers) {
  auto& counts = block().registers;
  counts[machine.current->index / 128] = registers;
  const int threads = static_cast<int>(blockDim.x);
  const int at_launch = kRegisterFile / threads / 8 * 8 * threads;
  if (128 * std::accumulate(counts.begin(), counts.end(), 0) > at_launch) {
    crash("the warpgroups ask for more registers than the block has");
  }
}

}  // namespace hopkern::emulator
