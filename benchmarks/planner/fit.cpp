// Fits the linear planner's costs to timed plans, and prints a new costs.inc.
//
//   fit_linear_costs < times > costs.inc
//
// One shape in four is kept out of the fit. The report says how much longer than the best timed
// plan the planner's choice takes on those.
#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <map>
#include <numeric>
#include <vector>

#include "ops/linear/sm90/costs.h"
#include "sample.h"

namespace hopkern::gemm {
namespace {

struct Constant {
  double Costs::* member;
  const char* name;
  const char* meaning;
};

const std::array kConstants{
#define HOPKERN_COST(name, value, meaning) Constant{&Costs::name, #name, meaning},
#include "ops/linear/sm90/costs.inc"
#undef HOPKERN_COST
};

using Numbers = std::vector<double>;

// One shape's timed plans.
struct Group {
  Shape shape;
  Capacity capacity;
  std::vector<Plan> plans;
  Numbers times;

  [[nodiscard]] Numbers estimates(const Costs& costs) const {
    Numbers found;
    for (const Plan& plan : plans) {
      found.push_back(estimate(shape.problem(), plan, capacity, costs));
    }
    return found;
  }

  // The chosen plan's time over the best.
  [[nodiscard]] double regret(const Costs& costs) const {
    const Numbers found = estimates(costs);
    return times[std::ranges::min_element(found) - found.begin()] / std::ranges::min(times);
  }
};

std::vector<Group> read_groups() {
  std::map<std::pair<Shape, Capacity>, std::map<PlanKey, int>> times;
  for (Sample each; std::cin >> each;) {
    times[{each.shape, each.capacity}][each.key] = each.nanoseconds;
  }
  std::vector<Group> groups;
  for (const auto& [key, timed] : times) {
    Group group{key.first, key.second};
    for (const Plan& plan : group.shape.plans(group.capacity)) {
      const auto found = timed.find(key_of(plan));
      if (found == timed.end()) continue;
      group.plans.push_back(plan);
      group.times.push_back(found->second);
    }
    if (!group.plans.empty()) groups.push_back(group);
  }
  return groups;
}

// Errors of the logarithms. Only the order of a shape's plans matters, so most of the error that
// they share is forgiven, and the fast ones count the most.
Numbers errors(const std::vector<Group>& groups, const Costs& costs) {
  constexpr double kForgiven = 0.75;
  Numbers all;
  for (const Group& group : groups) {
    const double best = std::ranges::min(group.times);
    Numbers own = group.estimates(costs);
    Numbers weights;
    for (size_t i = 0; i < own.size(); ++i) {
      weights.push_back(std::pow(best / std::min(group.times[i], 1.3 * best), 4));
      own[i] = std::log(own[i] / group.times[i]);
    }
    const double shared = std::inner_product(own.begin(), own.end(), weights.begin(), 0.0) /
                          std::reduce(weights.begin(), weights.end());
    for (size_t i = 0; i < own.size(); ++i) {
      all.push_back((own[i] - kForgiven * shared) * weights[i]);
    }
  }
  return all;
}

double dot(const Numbers& a, const Numbers& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// One damped Gauss-Newton step on the constants' logarithms, which keeps them positive.
Costs improved(const std::vector<Group>& groups, Costs costs) {
  constexpr double kNudge = 1e-3;
  constexpr double kDamping = 0.3;
  const Numbers now = errors(groups, costs);
  std::vector<Numbers> slopes;
  for (const Constant& constant : kConstants) {
    Costs nudged = costs;
    nudged.*constant.member *= std::exp(kNudge);
    Numbers& slope = slopes.emplace_back(errors(groups, nudged));
    for (size_t i = 0; i < slope.size(); ++i) slope[i] = (slope[i] - now[i]) / kNudge;
  }
  // The normal equations, each with its right side last, by Gauss-Jordan elimination.
  const size_t count = slopes.size();
  std::vector<Numbers> rows(count);
  for (size_t i = 0; i < count; ++i) {
    for (const Numbers& other : slopes) rows[i].push_back(dot(slopes[i], other));
    rows[i][i] += kDamping;
    rows[i].push_back(-dot(slopes[i], now));
  }
  for (size_t pivot = 0; pivot < count; ++pivot) {
    for (size_t i = 0; i < count; ++i) {
      const double factor = i == pivot ? 0 : rows[i][pivot] / rows[pivot][pivot];
      for (size_t j = 0; j <= count; ++j) rows[i][j] -= factor * rows[pivot][j];
    }
  }
  for (size_t i = 0; i < count; ++i) {
    costs.*kConstants.at(i).member *= std::exp(std::clamp(rows[i][count] / rows[i][i], -0.4, 0.4));
  }
  return costs;
}

void report(const char* title, const std::vector<Group>& groups, const Costs& costs) {
  Numbers regrets;
  for (const Group& group : groups) regrets.push_back(100 * (group.regret(costs) - 1));
  std::ranges::sort(regrets);
  const auto count = static_cast<double>(regrets.size());
  std::cerr << std::fixed << std::setprecision(1) << regrets.size() << ' ' << title
            << " shapes: slower than the best by "
            << std::reduce(regrets.begin(), regrets.end()) / count << "% on average, "
            << regrets.at(regrets.size() * 9 / 10) << "% at the 90th percentile, " << regrets.back()
            << "% at worst\n";
}

}  // namespace
}  // namespace hopkern::gemm

int main() {
  using namespace hopkern::gemm;
  std::vector<Group> fitted;
  std::vector<Group> unseen;
  for (const Group& group : read_groups()) {
    ((fitted.size() + unseen.size()) % 4 == 0 ? unseen : fitted).push_back(group);
  }
  if (fitted.empty()) {
    std::cerr << "expected the output of time_linear_plans on the standard input\n";
    return 1;
  }
  Costs costs;
  for (int step = 0; step < 15; ++step) costs = improved(fitted, costs);
  report("fitted", fitted, costs);
  report("unseen", unseen, costs);
  std::cout << "// Written by `make fit-linear`. Times are in nanoseconds.\n"
            << std::setprecision(3);
  for (const auto& [member, name, meaning] : kConstants) {
    std::cout << "HOPKERN_COST(" << name << ", " << costs.*member << ", \"" << meaning << "\")\n";
  }
}
