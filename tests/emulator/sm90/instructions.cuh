// Stands in for csrc/sm90/instructions.cuh, which documents these functions.
#pragma once

#include "intrinsics.h"
#include "sm90/elements.cuh"
#include "sm90/runtime.h"

namespace hopkern::sm90 {

template <class Params>
Params params_of(void (*)(Params));

template <auto kFunction>
const void* entry_point() {
  const emulator::Entry entry = [](const void* params) {
    kFunction(*static_cast<const decltype(params_of(kFunction))*>(params));
  };
  return reinterpret_cast<const void*>(entry);
}

using emulator::cluster_arrive;
using emulator::cluster_rank;
using emulator::cluster_wait;

inline uint32_t shared_address(const void* pointer) {
  return cluster_rank() << 24 | emulator::shared_address(pointer);
}

inline void order_accesses() {}
inline void wait_for_previous_grid() {}
inline void release_next_grid() {}
inline void fence_async_shared() {}
inline void fence_barrier_init() {}
inline void cluster_arrive_relaxed() { cluster_arrive(); }

template <class Storage>
Storage& dynamic_shared() {
  return *reinterpret_cast<Storage*>(emulator::shared_at(cluster_rank(), emulator::kSharedBase, 0));
}

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % kWarp == 0;
}

template <int kRegisters>
void grow_registers() {
  emulator::set_registers(kRegisters);
}

template <int kRegisters>
void shrink_registers() {
  emulator::set_registers(kRegisters);
}

inline uint32_t cycles() {
  static uint32_t now = 0;
  return now += 1000;
}

inline void named_sync(int id, int threads) { emulator::named_barrier(id, threads, true); }
inline void named_arrive(int id, int threads) { emulator::named_barrier(id, threads, false); }

struct Barrier {
  void init(int arrivals) { emulator::barrier_init(address(), arrivals); }
  void arrive(int count = 1) { emulator::barrier_update(cluster_rank(), address(), count, 0); }
  void arrive_expecting(int bytes) {
    emulator::barrier_update(cluster_rank(), address(), 1, bytes);
  }
  void expect(int bytes) { emulator::barrier_update(cluster_rank(), address(), 0, bytes); }
  void arrive_after_copies() { emulator::arrive_after_copies(address()); }
  bool has_ended(int parity) { return emulator::barrier_has_ended(address(), parity); }
  void wait(int parity) { emulator::barrier_wait(address(), parity); }

  [[nodiscard]] uint32_t address() const { return emulator::shared_address(this); }

  uint64_t state;
};

inline void store_to_block(int rank, void* place, Barrier& landed, uint32_t value) {
  emulator::store_to_block(rank, emulator::shared_address(place), landed.address(), &value,
                           sizeof(value));
}

inline void store_to_block(int rank, void* place, Barrier& landed, uint4 value) {
  emulator::store_to_block(rank, emulator::shared_address(place), landed.address(), &value,
                           sizeof(value));
}

inline void prefetch_map(const TensorMap&) {}

template <class... Int>
void tma_load(Eviction, void* to, Barrier& landed, const TensorMap& map, Int... at) {
  emulator::tma_load(emulator::shared_address(to), landed.address(), map, {static_cast<int>(at)...},
                     sizeof...(at));
}

template <class... Int>
void tma_load(void* to, Barrier& landed, const TensorMap& map, Int... at) {
  tma_load(Eviction::kNormal, to, landed, map, at...);
}

template <class... Int>
void tma_store(const void* from, const TensorMap& map, Int... at) {
  emulator::tma_store(emulator::shared_address(from), map, {static_cast<int>(at)...},
                      sizeof...(at));
}

inline void bulk_load(void* to, Barrier& landed, const void* from, int bytes) {
  emulator::bulk_load(cluster_rank(), emulator::shared_address(to), landed.address(), from, bytes);
}

inline void prefetch_line(const void*) {}

inline void commit_stores() { emulator::in_flight().stores.commit(); }

template <int kPending = 0>
void wait_stores() {
  for (const auto& store : emulator::in_flight().stores.retire(kPending)) store();
}

inline void copy_async(void* to, const void* from, bool valid = true) {
  emulator::copy_async(emulator::shared_address(to), from, 16, valid);
}

inline void copy_async(uint32_t to, const void* from, bool valid, bool /*once*/) {
  emulator::copy_async(to & 0xffffff, from, 16, valid);
}

inline void copy_async_8(void* to, const void* from, bool valid = true) {
  emulator::copy_async(emulator::shared_address(to), from, 8, valid);
}

inline void commit_copies() { emulator::in_flight().copies.commit(); }

template <int kPending = 0>
void wait_copies() {
  for (const auto& copy : emulator::in_flight().copies.retire(kPending)) copy();
}

template <bool kTransposed = false>
void load_matrices(uint32_t* r, const void* row) {
  emulator::move_matrices(r, emulator::shared_address(row), kTransposed, false);
}

template <bool kTransposed = false>
void store_matrices(void* row, const uint32_t* r) {
  emulator::move_matrices(const_cast<uint32_t*>(r), emulator::shared_address(row), kTransposed,
                          true);
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_rsqrt(float x) { return rsqrtf(x); }
inline float fast_tanh(float x) { return std::tanh(x); }
inline float fast_sin(float x) { return std::sin(x); }
inline float fast_cos(float x) { return std::cos(x); }

}  // namespace hopkern::sm90
