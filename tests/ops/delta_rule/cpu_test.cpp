#include <array>
#include <numeric>

#include "cpu/arrays.h"
#include "hopkern/delta_rule.h"

namespace hopkern::tests {
namespace {

// Two value heads share one key head. No size is a whole number of chunks or vectors.
constexpr int64_t kTokens = 71;
constexpr int64_t kHeads = 2;
constexpr int64_t kKeySize = 19;
constexpr int64_t kValueSize = 21;
constexpr DeltaRuleOptions kOptions{.scale = 1, .normalize_qk = true, .sigmoid_beta = true};

// q, k, v, g, beta, a_log and the initial state.
using Arrays = std::array<Array, 7>;
using Values = std::array<Numbers, 7>;

Arrays random_inputs(DType dtype) {
  return {Array::random(dtype, {1, kTokens, 1, kKeySize}),
          Array::random(dtype, {1, kTokens, 1, kKeySize}),
          Array::random(dtype, {1, kTokens, kHeads, kValueSize}),
          Array::random(dtype, {1, kTokens, kHeads}),
          Array::random(dtype, {1, kTokens, kHeads}),
          Array::random(DType::kFloat32, {kHeads}),
          Array::random(DType::kFloat32, {1, kHeads, kKeySize, kValueSize})};
}

DeltaRuleInputs views(Arrays& arrays) {
  auto& [q, k, v, g, beta, a_log, state] = arrays;
  return {q.view(), k.view(), v.view(), g.view(), beta.view(), a_log.view(), {}, state.view()};
}

Values values_of(const Arrays& arrays) {
  Values values;
  for (size_t i = 0; i < arrays.size(); ++i) values.at(i) = arrays.at(i).numbers();
  return values;
}

double dot(const Numbers& a, const Numbers& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Numbers unit(const Numbers& rows, int64_t token) {
  Numbers row(rows.begin() + token * kKeySize, rows.begin() + (token + 1) * kKeySize);
  const double norm = std::sqrt(dot(row, row) + 1e-6);
  for (double& value : row) value /= norm;
  return row;
}

// The output, token by token.
Numbers recurrence(Values values) {
  auto& [q, k, v, g, beta, a_log, state] = values;
  for (int64_t at = 0; at < kTokens * kHeads; ++at) {
    const Numbers query = unit(q, at / kHeads);
    const Numbers key = unit(k, at / kHeads);
    const double decay = std::exp(-std::exp(a_log[at % kHeads]) * std::log1p(std::exp(g[at])));
    for (int64_t j = 0; j < kValueSize; ++j) {
      double* column = &state[at % kHeads * kKeySize * kValueSize + j];
      double& value = v[at * kValueSize + j];
      for (int64_t i = 0; i < kKeySize; ++i) value -= key[i] * (column[i * kValueSize] *= decay);
      const double update = value / (1 + std::exp(-beta[at]));
      value = 0;
      for (int64_t i = 0; i < kKeySize; ++i) {
        value += query[i] * (column[i * kValueSize] += key[i] * update);
      }
    }
  }
  return v;
}

TEST(DeltaRuleOnCpu, ForwardAndDecodeMatchTheRecurrence) {
  for (const DType dtype : kFloatTypes) {
    Arrays inputs = random_inputs(dtype);
    const Numbers exact = recurrence(values_of(inputs));
    on_each_isa([&] {
      Array out(dtype, {1, kTokens, kHeads, kValueSize});
      Array decoded = out;
      Array state = inputs.back();
      gated_delta_rule({}, views(inputs), kOptions, out.view(), state.view());
      out.expect_near(exact);
      Arrays pooled = inputs;
      Array row = Array::indices({0});
      gated_delta_rule_decode({}, views(pooled), kOptions, row.view(), decoded.view());
      decoded.expect_near(exact);
      pooled.back().expect_near(state.numbers());
    });
  }
}

TEST(DeltaRuleOnCpu, GradientsMatchFiniteDifferences) {
  Arrays inputs = random_inputs(DType::kFloat32);
  Array grad_out = Array::random(DType::kFloat32, {1, kTokens, kHeads, kValueSize});
  const Values directions = values_of(random_inputs(DType::kFloat32));
  const auto loss = [&](size_t input, double step) {
    Values values = values_of(inputs);
    Numbers& moved = values.at(input);
    for (size_t i = 0; i < moved.size(); ++i) moved[i] += step * directions.at(input)[i];
    return dot(recurrence(values), grad_out.numbers());
  };
  Numbers slopes;
  for (size_t i = 0; i < inputs.size(); ++i)
    slopes.push_back((loss(i, 1e-5) - loss(i, -1e-5)) / 2e-5);

  on_each_isa([&] {
    Arrays grads = random_inputs(DType::kFloat32);
    gated_delta_rule_backward({}, views(inputs), kOptions, grad_out.view(), {}, views(grads));
    for (size_t i = 0; i < grads.size(); ++i) {
      const Numbers grad = grads.at(i).numbers();
      EXPECT_NEAR(dot(grad, directions.at(i)), slopes[i], 1e-4 * std::sqrt(dot(grad, grad))) << i;
    }
  });
}

}  // namespace
}  // namespace hopkern::tests
