// mbarriers, asynchronous copies, ldmatrix and stmatrix.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace hopkern::emulator {
namespace {

struct BarrierState {
  uint32_t word;  // phase in bit 0, then arrivals per phase and arrivals missing, 15 bits each
  int32_t bytes;
};

constexpr uint32_t kCountMask = 0x7fff;

BarrierState& barrier_at(int rank, uint32_t address) {
  auto& state = *reinterpret_cast<BarrierState*>(shared_at(rank, address, sizeof(BarrierState)));
  if (state.word >> 31 != 0) crash("use of an mbarrier before its init");
  return state;
}

void check_aligned(uintptr_t value, uintptr_t alignment, const char* what) {
  if (value % alignment != 0) crash(std::string(what) + " is misaligned");
}

// From the moment a copy is issued, its destination holds anything.
unsigned char* poison(int rank, uint32_t address, size_t bytes) {
  return static_cast<unsigned char*>(std::memset(shared_at(rank, address, bytes), 0xff, bytes));
}

struct Box {
  sm90::TensorMapShape shape;
  Coordinates at;
  uint32_t address;

  Box(const sm90::TensorMap& map, Coordinates at, int rank, uint32_t address)
      : at(at), address(address) {
    std::memcpy(static_cast<void*>(&shape), &map, sizeof(shape));
    if (rank != shape.rank) crash("TMA with the wrong number of coordinates");
    check_aligned(address, 128, "a TMA box in shared memory");
    check_aligned(static_cast<uintptr_t>(at[0]) * shape.element_bytes, 16,
                  "TMA's first coordinate");
  }

  [[nodiscard]] int bytes() const {
    int count = shape.element_bytes;
    for (int dim = 0; dim < shape.rank; ++dim) count *= shape.box[dim];
    return count;
  }

  // Calls visit(shared, global, bytes inside the tensor) for each 16 bytes of the box.
  template <class Visit>
  void for_each_piece(int rank, Visit visit) const {
    const int64_t size = shape.element_bytes;
    for (int offset = 0; offset < bytes(); offset += 16) {
      int64_t rest = offset / size;
      const int64_t column = at[0] + rest % shape.box[0];
      int64_t inside =
          column < 0 ? 0 : std::clamp<int64_t>((shape.sizes[0] - column) * size, 0, 16);
      int64_t element = column;
      for (int dim = 1; dim < shape.rank; ++dim) {
        rest /= shape.box[dim - 1];
        const int64_t index = at[dim] + rest % shape.box[dim];
        if (index < 0 || index >= shape.sizes[dim]) inside = 0;
        element += index * shape.strides[dim];
      }
      auto* global = static_cast<unsigned char*>(const_cast<void*>(shape.data));
      visit(shared_at(rank, swizzled(address + offset, shape.swizzle_bytes), 16),
            inside > 0 ? global + element * size : global, inside);
    }
  }
};

struct MatrixRow {
  uint32_t* registers;
  uint32_t address;
  bool transposed;
  bool store;
};

void move_all_matrices(void* const* payloads) {
  const auto lane = [&](int index) { return *static_cast<MatrixRow*>(payloads[index]); };
  for (int index = 0; index < kLanes; ++index) {
    const MatrixRow row = lane(index);
    check_aligned(row.address, 16, "a matrix row");
    unsigned char* memory = shared_at(cluster_rank(), row.address, 16);
    for (int column = 0; column < 8; ++column, memory += 2) {
      const int down = row.transposed ? column : index % 8;
      const int across = row.transposed ? index % 8 : column;
      uint32_t* holder = lane(down * 4 + across / 2).registers + index / 8;
      void* half = reinterpret_cast<uint16_t*>(holder) + across % 2;
      std::memcpy(row.store ? memory : half, row.store ? half : memory, 2);
    }
  }
}

}  // namespace

void barrier_init(uint32_t barrier, int arrivals) {
  const BarrierState state{static_cast<uint32_t>(arrivals << 1 | arrivals << 16), 0};
  std::memcpy(shared_at(cluster_rank(), barrier, sizeof(state)), &state, sizeof(state));
}

void barrier_update(int rank, uint32_t barrier, int arrivals, int bytes) {
  BarrierState& state = barrier_at(rank, barrier);
  if (static_cast<int>(state.word >> 16) < arrivals) crash("too many arrivals at an mbarrier");
  state.bytes += bytes;
  state.word -= arrivals << 16;
  if (state.word >> 16 == 0 && state.bytes == 0) {
    state.word = (state.word ^ 1) | (state.word >> 1 & kCountMask) << 16;
  }
}

bool barrier_has_ended(uint32_t barrier, int parity) {
  return static_cast<int>(barrier_at(cluster_rank(), barrier).word & 1) != parity;
}

void barrier_wait(uint32_t barrier, int parity) {
  sleep_while(barrier_at(cluster_rank(), barrier).word, 1, parity, "mbarrier");
}

void tma_load(int block, uint32_t to, uint32_t barrier, const sm90::TensorMap& map, Coordinates at,
              int rank) {
  const Box box(map, at, rank, to);
  poison(block, to, box.bytes());
  later([=] {
    box.for_each_piece(block, [](unsigned char* shared, unsigned char* global, int64_t inside) {
      std::memcpy(std::memset(shared, 0, 16), global, inside);
    });
    barrier_update(block, barrier, 0, -box.bytes());
  });
}

void tma_store(uint32_t from, const sm90::TensorMap& map, Coordinates at, int rank) {
  const Box box(map, at, rank, from);
  for (const int index : at) {
    if (index < 0) crash("a TMA store with a negative coordinate");
  }
  in_flight().stores.open.emplace_back([=] {
    box.for_each_piece(cluster_rank(), [](unsigned char* shared, unsigned char* global,
                                          int64_t inside) { std::memcpy(global, shared, inside); });
  });
}

void bulk_load(int rank, uint32_t to, uint32_t barrier, const void* from, int bytes) {
  check_aligned(to | bytes | reinterpret_cast<uintptr_t>(from), 16, "a bulk copy");
  poison(rank, to, bytes);
  later([=] {
    std::memcpy(shared_at(rank, to, bytes), from, bytes);
    barrier_update(rank, barrier, 0, -bytes);
  });
}

void store_to_block(int rank, uint32_t to, uint32_t barrier, const void* value, int bytes) {
  check_aligned(to, bytes, "a store to another block");
  std::array<unsigned char, 16> kept{};
  std::memcpy(kept.data(), value, bytes);
  poison(rank, to, bytes);
  later([=] {
    std::memcpy(shared_at(rank, to, bytes), kept.data(), bytes);
    barrier_update(rank, barrier, 0, -bytes);
  });
}

void copy_async(uint32_t to, const void* from, int bytes, bool valid) {
  check_aligned(to | (valid ? reinterpret_cast<uintptr_t>(from) : 0), bytes, "cp.async");
  unsigned char* place = poison(cluster_rank(), to, bytes);
  in_flight().copies.open.emplace_back(
      [=] { valid ? std::memcpy(place, from, bytes) : std::memset(place, 0, bytes); });
}

void arrive_after_copies(uint32_t barrier) {
  Groups<Action>& copies = in_flight().copies;
  copies.commit();
  later([jobs = copies.retire(0), rank = cluster_rank(), barrier] {
    for (const Action& job : jobs) job();
    barrier_update(rank, barrier, 1, 0);
  });
}

void move_matrices(uint32_t* registers, uint32_t row, bool transposed, bool store) {
  MatrixRow payload{registers, row, transposed, store};
  converge(&payload, move_all_matrices);
}

}  // namespace hopkern::emulator
