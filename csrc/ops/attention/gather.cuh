// Rows from anywhere in global memory into a tile, by cp.async.
#pragma once

#include "sm90/tile.cuh"

namespace hopkern::attn {

using namespace sm90;

// One instruction of a warp moves 16 bytes a lane: 128 bytes of each of four rows. The warps take
// turns at these bands of four. Before that, each lane finds the address of one row.
template <int kRows, int kWarps>
struct Gather {
  static constexpr int kBand = 4;
  static constexpr int kTurn = kBand * kWarps;
  static constexpr int kRound = kWarp * kWarps;
  static constexpr int kRounds = ceil_div(kRows, kRound);

  int warp;  // among the kWarps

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
  HOPKERN_DEVICE void copy(Tile& tile, int size, Find find) const {
    for_each_piece<Tile::kColumns>(tile, find, [&](void* to, const char* row, int column) {
      copy_async(to, row + 2 * column, row != nullptr && column < size);
    });
  }

  // The same from FP8, as one group of copies. Each lane lands eight bytes in its own piece.
  template <class Tile, class Find>
  HOPKERN_DEVICE void copy_narrow(Tile& tile, int size, Find find) const {
    for_each_piece<Tile::kColumns>(tile, find, [&](void* to, const char* row, int column) {
      copy_async_8(to, row + column, row != nullptr && column < size);
    });
    commit_copies();
  }

  // Widens them in place. kPending groups of copies have been made since.
  template <int kPending, class Tile>
  HOPKERN_DEVICE void widen(Tile& tile) const {
    wait_copies<kPending>();
    const int column = lane_index() % 8 * 8;
#pragma unroll 1
    for (int top = first_row(); top < kRows; top += kTurn) {
      auto* place = reinterpret_cast<char*>(tile.at(top + lane_index() / 8, column));
      uint2 narrow[Tile::kPanels];
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        narrow[panel] = *reinterpret_cast<const uint2*>(place + panel * Tile::kPanelBytes);
      }
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const uint2 low = widen_fp8<typename Tile::Element>(narrow[panel].x);
        const uint2 high = widen_fp8<typename Tile::Element>(narrow[panel].y);
        *reinterpret_cast<uint4*>(place + panel * Tile::kPanelBytes) =
            make_uint4(low.x, low.y, high.x, high.y);
      }
    }
    fence_async_shared();
  }
};

}  // namespace hopkern::attn
