// One timed plan, as a line of text.
#pragma once

#include <istream>
#include <ostream>
#include <vector>

#include "ops/linear/sm90/plan.h"

namespace hopkern::gemm {

enum Kind : int { k16Bit, kFp8, kBlockScaled, kFp8From16Bit };
enum Ending : int { kPlain, kGelu, kSwiglu, kResidual };

struct Shape {
  int rows = 0;
  int depth = 0;
  int channels = 0;
  int kind = k16Bit;
  int ending = kPlain;

  [[nodiscard]] Problem problem() const {
    return {.rows = rows,
            .channels = channels,
            .depth = depth,
            .fp8 = kind != k16Bit,
            .gated = ending == kSwiglu,
            .activated = ending == kGelu || ending == kSwiglu,
            .swappable = kind != kBlockScaled,
            .block_channels = kind == kBlockScaled ? kBlock : 0};
  }

  // Those for its kind of x.
  [[nodiscard]] std::vector<Plan> plans(const Capacity& capacity) const {
    std::vector<Plan> all = candidates(problem(), capacity);
    std::erase_if(all, [&](const Plan& plan) {
      return (plan.fused || plan.prepared) != (kind == kFp8From16Bit);
    });
    return all;
  }

  friend auto operator<=>(const Shape&, const Shape&) = default;
};

// What tells a plan from the shape's other candidates.
using PlanKey = std::array<int, 10>;

inline PlanKey key_of(const Plan& plan) {
  return {static_cast<int>(plan.kernel),
          plan.groups,
          plan.width,
          plan.tile_rows,
          plan.tile_channels,
          plan.cluster.split,
          plan.cluster.rows,
          plan.cluster.channels,
          plan.ping_pong ? 1 : 0,
          plan.fused ? 1 : 0};
}

struct Sample {
  Capacity capacity{};
  Shape shape;
  PlanKey key{};
  int nanoseconds = 0;

  template <class Visit>
  void for_each_field(Visit visit) {
    for (int& each : capacity) visit(each);
    for (int* each : {&shape.rows, &shape.depth, &shape.channels, &shape.kind, &shape.ending}) {
      visit(*each);
    }
    for (int& each : key) visit(each);
    visit(nanoseconds);
  }
};

inline std::istream& operator>>(std::istream& in, Sample& sample) {
  sample.for_each_field([&](int& field) { in >> field; });
  return in;
}

inline std::ostream& operator<<(std::ostream& out, Sample sample) {
  sample.for_each_field([&](int field) { out << field << ' '; });
  return out << '\n';
}

}  // namespace hopkern::gemm
