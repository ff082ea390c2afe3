// Linear layers and their LoRA adapters, copied into one matrix.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// x -> x * (weight + scale * b * a)^T.
struct AdaptedLinear {
  Tensor weight;            // [N, K]
  std::optional<Tensor> a;  // [rank, K]
  std::optional<Tensor> b;  // [N, rank]
  double scale = 1;
};

inline constexpr int kMostPackedLinears = 4;

// Lays out layers that share their input as one matrix, with R at least the sum of the ranks:
//   [ the weights, stacked   each scale * b, along a diagonal ]   sum of N rows
//   [ each a, stacked        0                                ]   R rows
struct PackLinearsArgs {
  std::vector<AdaptedLinear> linears;
  Tensor out;  // [sum of N + R, K + R]
};

HOPKERN_API void pack_linears(const Context& context, const PackLinearsArgs& args);
void run(gpu::Target target, const Context& context, const PackLinearsArgs& args);
std::string obstacle(gpu::Target target, const PackLinearsArgs& args);

}  // namespace hopkern
