// How long a plan takes. The formulas are in costs.cpp, and `make fit-linear` fits their constants.
#pragma once

#include <bit>

#include "ops/linear/sm90/plan.h"

namespace hopkern::gemm {

struct Costs {
#define HOPKERN_COST(name, value, meaning) double name = value;
#include "ops/linear/sm90/costs.inc"
#undef HOPKERN_COST
};

// The SMs that such clusters can fill.
inline int sms_for(const Capacity& capacity, const Cluster& cluster) {
  const auto index = static_cast<size_t>(std::countr_zero(static_cast<unsigned>(cluster.size())));
  return index < capacity.size() ? capacity[index] : 0;
}

// Whether a warpgroup has the registers to promote one FP8 product while its next one runs.
inline bool promotes_under_products(const Problem& problem, const Plan& plan) {
  if (!problem.swappable) return plan.groups == 1 && plan.width <= 64;
  if (plan.kernel == Kernel::kSwapped)
    return plan.groups == 1 || (plan.groups == 2 && plan.width <= 128);
  return plan.groups == 1 ? plan.width <= 96 : plan.groups == 2 && plan.width > 64;
}

// The launch that quantizes or norms x: a dependent launch's latency, and x's trip through L2.
inline double preparing_time(const Problem& problem, const Costs& costs = {}) {
  return costs.preparing + costs.prepared_value * problem.rows * problem.depth;
}

// In nanoseconds, from the end of the previous launch, with the weight in DRAM.
double estimate(const Problem& problem, const Plan& plan, const Capacity& capacity,
                const Costs& costs = {});

}  // namespace hopkern::gemm
