// A job's own tile as the first operand of its products.
#pragma once

#include <variant>

#include "arch/sm90/tile.cuh"

namespace hopkern::attn::backward {

using namespace sm90;

// The first kColumns stay in registers. A product of at most 64 columns otherwise reads shared
// memory as fast as that can go.
template <class T, int kSize, int kColumns>
class KeptTile {
 public:
  template <class Tile>
  HOPKERN_DEVICE void read(Tile& tile, int row) {
    if constexpr (kColumns > 0) {
      load(fragment_, tile, row);
      pin_tile(fragment_);
    }
  }

  // d = tile[row : row + 64] otherᵀ
  template <int kN, class Tile, class Other>
  HOPKERN_DEVICE void multiply(Accumulator<kN>& d, Tile& tile, int row, Other& other) const {
    if constexpr (kColumns > 0) sm90::multiply(d, fragment_, other.operand(), false);
    auto rest = tile.operand(row, kColumns);
    pin(rest.address);  // or every descriptor would be kept for the whole job
    sm90::multiply<kSize - kColumns>(d, rest, other.operand(0, kColumns), kColumns > 0);
  }

 private:
  std::conditional_t<(kColumns > 0), Fragment<T, kColumns>, std::monostate> fragment_;
};

}  // namespace hopkern::attn::backward
