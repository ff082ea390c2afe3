// Rows from anywhere in global memory into a tile, by cp.async.
#pragma once

#include "arch/sm90/tile.cuh"

namespace hopkern::attn {

using namespace sm90;

// One instruction of a warp moves 16 bytes a lane: 128 bytes of each of four rows. These bands of
// four are interleaved among the warps, and a *pass* is one band for each warp. Before that, each
// lane finds the address of one row.
template <int kRows, int kWarps>
struct Gather {
  static constexpr int kBand = 4;
  static constexpr int kPass = kBand * kWarps;
  static constexpr int kRound = kWarp * kWarps;
  static constexpr int kRounds = ceil_div(kRows, kRound);

  int warp;  // among the kWarps

  HOPKERN_DEVICE int first_row() const { return warp * kBand; }

  // The row whose address this lane finds. It may be past kRows.
  HOPKERN_DEVICE int own_row(int round) const {
    return round * kRound + lane_index() / kBand * kPass + first_row() + lane_index() % kBand;
  }

  // Calls visit(place in the first panel, row's address, column) for each of this lane's rows.
  // find(round) gives own_row(round)'s address.
  template <class Tile, class Find, class Visit>
  HOPKERN_DEVICE void for_each_row(Tile& tile, Find find, Visit visit) const {
    // Pinned, or the compiler keeps all the addresses of all the tiles in registers that it lacks.
    uint32_t lane = lane_index();
    pin(lane);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto own = reinterpret_cast<uintptr_t>(find(round));
#pragma unroll
      for (int pass = 0; pass < kRound / kPass; ++pass) {
        const int top = round * kRound + pass * kPass;
        if (top >= kRows || (top + kPass > kRows && top + first_row() >= kRows)) break;
        const int row = top + first_row() + static_cast<int>(lane / 8);
        const uintptr_t address = __shfl_sync(kAllLanes, own, pass * kBand + lane / 8);
        const int column = lane % 8 * 8;
        // The swizzle repeats every two passes.
        const int skipped = top / (2 * kPass) * 2 * kPass;
        auto* place = reinterpret_cast<char*>(tile.at(row - skipped, column)) + skipped * 128;
        visit(place, reinterpret_cast<const char*>(address), column);
      }
    }
  }

  // Rows with no address, and columns past `size`, become zeros.
  template <class Tile, class Find>
  HOPKERN_DEVICE void copy(Tile& tile, int size, Find find) const {
    for_each_row(tile, find, [&](char* to, const char* row, int column) {
#pragma unroll
      for (int i = 0; i < Tile::kPanels; ++i, column += 64) {
        copy_async(to + i * Tile::kPanelBytes, row + 2 * column, row != nullptr && column < size);
      }
    });
  }

  // The same for rows that may be read only `once`.
  template <class Tile, class Find>
  HOPKERN_DEVICE void copy(Tile& tile, int size, bool once, Find find) const {
    for_each_row(tile, find, [&](char* place, const char* row, int column) {
      const uint32_t to = opaque(shared_address(place));
#pragma unroll
      for (int i = 0; i < Tile::kPanels; ++i, column += 64) {
        const bool exists = row != nullptr && column < size;
        copy_async(to + i * Tile::kPanelBytes, row + 2 * column, exists, once);
      }
    });
  }
};

}  // namespace hopkern::attn
