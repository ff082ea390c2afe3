// A Hopper GPU on the CPU, for tests: one cluster at a time, with a fiber for each thread.
//
// It is as unkind as the hardware is allowed to be. Warps run in a random order, each as far as it
// can. Copies land only when every thread is stuck, wgmma reads its operands only when waited for,
// and shared memory holds NaN until it is written. A deadlock aborts with a report.
// It does not model time, bank conflicts, proxy fences or the overlap of two launches.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "arch/sm90/tensor_map.h"
#include "gpu/runtime.h"

// The running thread's.
inline uint3 threadIdx;
inline uint3 blockIdx;
inline uint3 blockDim;
inline uint3 gridDim;

namespace hopkern::emulator {

inline constexpr int kLanes = 32;
inline constexpr uint32_t kSharedBase = 1024;  // the hardware reserves what lies below

enum class Format : uint8_t { kHalf, kBFloat16, kFloat8, kTensorFloat };

struct Product {
  Format format;
  int columns;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
  bool a_in_registers;
  uint64_t a;
  uint64_t b;
  std::array<uint32_t, 4> registers;
  float* d;
};

// Work that a thread has begun, in committed groups.
template <class Job>
struct Groups {
  std::vector<Job> open;
  std::vector<std::vector<Job>> committed;

  void commit() { committed.push_back(std::exchange(open, {})); }

  // Removes and returns the jobs of all but the last `pending` groups.
  std::vector<Job> retire(size_t pending) {
    std::vector<Job> jobs;
    for (; committed.size() > pending; committed.erase(committed.begin())) {
      for (Job& job : committed.front()) jobs.push_back(std::move(job));
    }
    return jobs;
  }
};

using Action = std::function<void()>;

struct InFlight {
  Groups<Product> products;
  Groups<Action> copies;
  Groups<Action> stores;
};

using Entry = void (*)(const void* params);
void run_grid(Entry entry, const void* params, const gpu::LaunchShape& shape);

[[noreturn]] void crash(const std::string& problem);

// ---- For the running thread

InFlight& in_flight();
int cluster_rank();

// `bytes` of a block's shared memory, checked against its size and lifetime.
unsigned char* shared_at(int rank, uint32_t address, size_t bytes);
uint32_t shared_address(const void* pointer);

// Sleeps while (word & mask) == value.
void sleep_while(const uint32_t& word, uint32_t mask, uint32_t value, const char* reason);

// Runs `action` when no thread can go on.
void later(Action action);

// Waits for the whole warp. The last lane to come calls `action` on all lanes' payloads.
void converge(void* payload, void (*action)(void* const* payloads));

// Waits for the whole warp, and returns what each lane offered.
const std::array<uint64_t, kLanes>& exchange(uint64_t value);

void named_barrier(int id, int threads, bool wait);  // threads < 0: every live one
void cluster_arrive();
void cluster_wait();
void set_registers(int registers);

// ---- Memory instructions (memory.cpp). Barriers and places are shared-memory addresses

void barrier_init(uint32_t barrier, int arrivals);
void barrier_update(int rank, uint32_t barrier, int arrivals, int bytes);
bool barrier_has_ended(uint32_t barrier, int parity);
void barrier_wait(uint32_t barrier, int parity);

using Coordinates = std::array<int, sm90::TensorMapShape::kMaxRank>;
void tma_load(int block, uint32_t to, uint32_t barrier, const sm90::TensorMap& map, Coordinates at,
              int rank);
void tma_store(uint32_t from, const sm90::TensorMap& map, Coordinates at, int rank);
void bulk_load(int rank, uint32_t to, uint32_t barrier, const void* from, int bytes);
void store_to_block(int rank, uint32_t to, uint32_t barrier, const void* value, int bytes);
void copy_async(uint32_t to, const void* from, int bytes, bool valid);
void arrive_after_copies(uint32_t barrier);
void move_matrices(uint32_t* registers, uint32_t row, bool transposed, bool store);

// The permutation of a swizzled layout.
inline uint32_t swizzled(uint32_t address, uint32_t width) {
  return width == 0 ? address : address ^ ((address >> 7 & (width / 16 - 1)) << 4);
}

// ---- Tensor cores (tensor_cores.cpp)

void wgmma_wait(int pending);
void warp_mma(Format format, float* d, const uint32_t* a, const uint32_t* b);

}  // namespace hopkern::emulator
