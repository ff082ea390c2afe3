// Three warps fill the rings of queries, keys and values.
//
// Queries and new keys come by TMA. The rest is gathered row by row with cp.async: cached keys, and
// the last tile of a ragged sequence, where TMA would bring in the next sequence's rows.
//
// Keys are gathered only for ragged work, which the scheduler hands out after the previous kernel
// has ended. The other loads wait for that themselves, at the last moment.
#pragma once

#include "ops/attention/scheduler.cuh"
#include "ops/attention/shared.cuh"

namespace hopkern::attn {

// One instruction of a warp moves 16 bytes a lane: 128 bytes of each of four rows. The warps take
// turns at these bands of four. Before that, each lane finds the address of one row.
template <int kRows>
struct Gather {
  static constexpr int kBand = 4;
  static constexpr int kTurn = kBand * kLoaderWarps;
  static constexpr int kRound = kWarp * kLoaderWarps;
  static constexpr int kRounds = ceil_div(kRows, kRound);

  int warp;  // among the loaders

  HOPKERN_DEVICE int first_row() const { return warp * kBand; }

  // The row whose address this lane finds. It may be past kRows.
  HOPKERN_DEVICE int own_row(int round) const {
    return round * kRound + lane_index() / kBand * kTurn + first_row() + lane_index() % kBand;
  }

  // Calls visit(place in the tile, row's address, column) for each of this lane's groups of eight
  // columns. find(round) gives own_row(round)'s address.
  template <int kColumns, class Tile, class Find, class Visit>
  HOPKERN_DEVICE void for_each_piece(Tile& tile, Find find, Visit visit) const {
    // Pinned, or the compiler keeps all the addresses of all the tiles in registers that it lacks.
    uint32_t lane = lane_index();
    pin(lane);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto own = reinterpret_cast<uintptr_t>(find(round));
#pragma unroll
      for (int turn = 0; turn < kRound / kTurn; ++turn) {
        const int top = round * kRound + turn * kTurn;
        if (top >= kRows || (top + kTurn > kRows && top + first_row() >= kRows)) break;
        const int row = top + first_row() + static_cast<int>(lane / 8);
        const uintptr_t address = __shfl_sync(kAllLanes, own, turn * kBand + lane / 8);
        const int column = lane % 8 * 8;
        // The swizzle repeats every two turns.
        const int skipped = top / (2 * kTurn) * 2 * kTurn;
        auto* place = reinterpret_cast<char*>(tile.at(row - skipped, column)) + skipped * 128;
#pragma unroll
        for (int panel = 0; panel < kColumns / 64; ++panel) {
          visit(place + panel * Tile::kPanelBytes, reinterpret_cast<const char*>(address),
                column + panel * 64);
        }
      }
    }
  }

  // Rows with no address, and columns past `size`, become zeros.
  template <class Tile, class Find>
  HOPKERN_DEVICE void copy(Tile& tile, Barrier& filled, int size, Find find) const {
    for_each_piece<Tile::kColumns>(tile, find, [&](void* to, const char* row, int column) {
      copy_async(to, row + 2 * column, row != nullptr && column < size);
    });
    filled.hold_for_copies();
  }

  // The same from FP8. Each lane lands eight bytes in its own piece, and then widens them in place.
  template <class Tile, class Find>
  HOPKERN_DEVICE void widen(Tile& tile, int size, Find find) const {
    for_each_piece<Tile::kColumns>(tile, find, [&](void* to, const char* row, int column) {
      copy_async_8(to, row + column, row != nullptr && column < size);
    });
    commit_copies();
    wait_copies();
    const int column = lane_index() % 8 * 8;
#pragma unroll 1
    for (int top = first_row(); top < kRows; top += kTurn) {
      auto* place = reinterpret_cast<char*>(tile.at(top + lane_index() / 8, column));
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel, place += Tile::kPanelBytes) {
        const uint2 narrow = *reinterpret_cast<const uint2*>(place);
        const uint2 low = widen_fp8<typename Tile::Element>(narrow.x);
        const uint2 high = widen_fp8<typename Tile::Element>(narrow.y);
        *reinterpret_cast<uint4*>(place) = make_uint4(low.x, low.y, high.x, high.y);
      }
    }
    fence_async_shared();
  }
};

template <class Storage>
class Loader {
 public:
  HOPKERN_DEVICE Loader(const Params& p, Storage& shared, int warp)
      : p_(p), shared_(shared), gather_{warp} {}

  HOPKERN_DEVICE void load(const Work& work) {
    const int steps = uniform(work.keys.steps);
    if (steps == 0) return;
    const int cached_steps = uniform(work.keys.cached_steps);
    const int first_new = uniform(work.keys.first_new);
    const int end = uniform(work.sequence.cached + work.sequence.fresh);
    // Queries that are read from their one stage leave it only when the previous work ends. The
    // first keys need not wait for that.
    constexpr bool kQueriesFirst = kC.queries_in_registers || kC.query_stages > 1;
    const int query_step = kQueriesFirst || idle_ ? 0 : 1;
    idle_ = false;
#pragma unroll 1
    for (int step = 0;; ++step) {
      if (step == query_step) load_queries(work);
      if (step == steps) break;
      const int first_key = first_new + (step - cached_steps) * kC.keys;
      if (step < cached_steps) {
        load_step(work, step, locate_cached(work, step));
      } else if (p_.k_extents.ends && first_key + kC.keys > end) {
        load_step(work, step, Source<Kind::kLast>{first_key, end});
      } else {
        load_step(work, step, Source<Kind::kBox>{first_key, end});
      }
    }
  }

 private:
  static constexpr Config kC = Storage::kC;
  using KeyGather = Gather<kC.keys>;

  enum class Kind { kCached, kBox, kLast };

  template <Kind kKind>
  struct Source {
    int first_key;
    int end_key;
    RawIndex entries[KeyGather::kRounds];  // of the cache's indices, for this lane's rows
  };

  template <Kind kKind>
  HOPKERN_DEVICE void load_step(const Work& work, int step, const Source<kKind>& source) {
    Barrier& keys_filled = shared_.key_ring.acquire(at_.key);
    fill(shared_.keys[at_.key.stage], keys_filled, work, source, false);
    if (gather_.warp == kStepWarp && elect_one()) {
      shared_.steps[at_.key.stage] = describe(work, source, step);
    }
    arrive(keys_filled);
    at_.key.advance();

    if (kC.wide() && p_.v_in_k) return;
    auto& cursor = kC.wide() ? at_.key : at_.value;
    Barrier& values_filled = (kC.wide() ? shared_.key_ring : shared_.value_ring).acquire(cursor);
    fill(shared_.values(cursor.stage), values_filled, work, source, true);
    arrive(values_filled);
    cursor.advance();
  }

  HOPKERN_DEVICE auto locate_cached(const Work& work, int step) const {
    const Sequence& sequence = work.sequence;
    Source<Kind::kCached> source{work.keys.first_cached + step * kC.keys, sequence.cached};
    const Cache& cache = p_.cache;
    Indices indices = cache.indices;
    indices.data = static_cast<const int*>(indices.data) +
                   (work.place.batch * cache.table_stride << indices.wide);
#pragma unroll
    for (int round = 0; round < KeyGather::kRounds; ++round) {
      const int key = lesser(source.first_key + gather_.own_row(round), source.end_key - 1);
      source.entries[round] = read_index(
          indices, cache.is_table ? cache.page_size.quotient(key) : sequence.cache_start + key);
    }
    return source;
  }

  template <Kind kKind>
  HOPKERN_DEVICE Step describe(const Work& work, const Source<kKind>& source, int step) const {
    constexpr bool kCached = kKind == Kind::kCached;
    const float scale = kCached ? p_.scale * work.k_scale : p_.scale;
    const int end = source.first_key + kC.keys;
    int flags = end > source.end_key ? Step::kShort : 0;
    if (source.first_key < work.clear_begin || lesser(end, source.end_key) > work.clear_end)
      flags |= Step::kWindowed;
    if (p_.mask.data && !(kCached && p_.mask.ignore_cached)) flags |= Step::kMasked;
    if (p_.softcap > 0 || p_.temperature_length > 0 || !(scale > 0)) flags |= Step::kReshaped;
    if (!kCached && step > 0 && step == work.keys.cached_steps && work.v_scale != 1) {
      flags |= Step::kRescalesOutput;
    }
    return {source.first_key, source.end_key, scale, flags};
  }

  template <class Tile, Kind kKind>
  HOPKERN_DEVICE void fill(Tile& tile, Barrier& filled, const Work& work,
                           const Source<kKind>& source, bool values) const {
    const int size = values ? p_.output.value_size : p_.key_size;
    const int head = work.place.kv_head;
    const int first_token = work.sequence.k_start + source.first_key - work.sequence.cached;
    const auto find = [&](int round) -> const char* {
      const int row = gather_.own_row(round);
      const int key = source.first_key + row;
      if (key >= source.end_key) return nullptr;
      if (kKind == Kind::kLast)
        return (values ? p_.v : p_.k).row(work.place.batch, first_token + row, head);
      const Cache& cache = p_.cache;
      const int entry = source.entries[round].at_most(cache.last_index);
      return (values ? cache.v : cache.k)
          .row(cache.is_table ? entry : cache.page_size.quotient(entry),
               cache.page_size.remainder(cache.is_table ? key : entry), head);
    };

    if (kKind == Kind::kBox) {
      if (gather_.warp != kKeyWarp) return;
      load_box(tile, filled, values ? p_.v_map : p_.k_map, head, first_token,
               p_.k_extents.starts ? 0 : work.place.batch);
    } else if (kKind == Kind::kCached && p_.cache.is_fp8) {
      gather_.widen(tile, size, find);
    } else {
      gather_.copy(tile, filled, size, find);
    }
  }

  HOPKERN_DEVICE void load_queries(const Work& work) {
    const TilePlace& place = work.place;
    auto& tile = shared_.queries[at_.query.stage];
    Barrier& filled = shared_.query_ring.acquire(at_.query);
    if (p_.has_row_maps && (!p_.q_extents.starts || uniform(place.rows) == kC.rows())) {
      if (gather_.warp == kQueryWarp) {
        const Query first(p_.geometry.group, place, 0);
        load_box(tile, filled, p_.q_map, first.head, place.q_start + first.token,
                 p_.q_extents.starts ? 0 : place.batch);
      }
    } else {
      wait_for_previous_grid();
      const Gather<kC.rows()> gather{gather_.warp};
      const auto find = [&](int round) {
        const int row = gather.own_row(round);
        return row < place.rows ? Query(p_.geometry.group, place, row).in(p_.q, place) : nullptr;
      };
      gather.copy(tile, filled, p_.key_size, find);
    }
    arrive(filled);
    at_.query.advance();
  }

  template <class Tile>
  HOPKERN_DEVICE static void load_box(Tile& tile, Barrier& filled, const TensorMap& map, int head,
                                      int token, int batch) {
    wait_for_previous_grid();
    if (!elect_one()) return;
    filled.expect(Tile::kBytes);
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      tma_load(tile.panel(panel), filled, map, panel * Tile::kPanelColumns, head, token, batch);
    }
  }

  // Where one lane's work is enough, the warps share it out.
  static constexpr int kKeyWarp = 0;
  static constexpr int kQueryWarp = 1;
  static constexpr int kStepWarp = 2;

  HOPKERN_DEVICE static void arrive(Barrier& filled) {
    __syncwarp();
    if (lane_index() == 0) filled.arrive();
  }

  const Params& p_;
  Storage& shared_;
  KeyGather gather_;
  Cursors<Storage> at_;
  bool idle_ = true;
};

}  // namespace hopkern::attn
