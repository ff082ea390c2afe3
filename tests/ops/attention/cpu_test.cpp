#include <numeric>

#include "cpu/arrays.h"
#include "hopkern/attention.h"
#include "hopkern/error.h"

namespace hopkern::tests {
namespace {

constexpr int64_t kKeySize = 19;
constexpr int64_t kValueSize = 21;

// One causal sequence with one KV head, whose cached keys lie in reverse order.
struct Extend {
  DType dtype;
  int cached;
  int tokens;
  int64_t heads;
  Array q = Array::random(dtype, {tokens, heads, kKeySize});
  Array k = Array::random(dtype, {tokens, 1, kKeySize});
  Array v = Array::random(dtype, {tokens, 1, kValueSize});
  Array k_cache = Array::random(DType::kFloat8E4M3, {cached, 1, kKeySize});
  Array v_cache = Array::random(DType::kFloat8E4M3, {cached, 1, kValueSize});

  // `slack` makes the first index that much too large.
  Array run(int threads, int slack = 0) {
    std::vector<int32_t> slots(cached);
    std::iota(slots.rbegin(), slots.rend(), 0);
    slots[0] += slack;
    Array indices = Array::indices(slots);
    Array starts = Array::indices({0, tokens});
    Array cache_starts = Array::indices({0, cached});
    Array out(dtype, {tokens, heads, kValueSize});
    attention(
        {.threads = threads},
        {.q = q.view(),
         .k = k.view(),
         .v = v.view(),
         .out = out.view(),
         .q_rows = {starts.view()},
         .k_rows = {starts.view()},
         .cache = KvCache{k_cache.view(), v_cache.view(), indices.view(), {cache_starts.view()}},
         .causal = true});
    return out;
  }

  // Every query sees all the cached keys, so their order does not matter here.
  [[nodiscard]] Numbers exact() const {
    const auto joined = [](Numbers first, const Numbers& second) {
      first.insert(first.end(), second.begin(), second.end());
      return first;
    };
    const Numbers queries = q.numbers();
    const Numbers keys = joined(k_cache.numbers(), k.numbers());
    const Numbers values = joined(v_cache.numbers(), v.numbers());
    Numbers out(tokens * heads * kValueSize);
    for (int64_t row = 0; row < tokens * heads; ++row) {
      const double* query = &queries[row * kKeySize];
      double* result = &out[row * kValueSize];
      double total = 0;
      for (int64_t key = 0; key <= cached + row / heads; ++key) {
        const double score =
            std::inner_product(query, query + kKeySize, &keys[key * kKeySize], 0.0);
        const double weight = std::exp(score / std::sqrt(kKeySize));
        total += weight;
        for (int i = 0; i < kValueSize; ++i) result[i] += weight * values[key * kValueSize + i];
      }
      for (int i = 0; i < kValueSize; ++i) result[i] /= total;
    }
    return out;
  }
};

TEST(AttentionOnCpu, MatchesTheFormulaWithAnyThreads) {
  for (const DType dtype : kFloatTypes) {
    // Pieces of one row's keys, pieces of a few rows', and several tiles.
    for (Extend call : {Extend{dtype, 1601, 1, 1}, {dtype, 1601, 3, 3}, {dtype, 37, 101, 2}}) {
      const Numbers exact = call.exact();
      on_each_isa([&] {
        const Array out = call.run(1);
        out.expect_near(exact);
        EXPECT_EQ(call.run(3).numbers(), out.numbers());
      });
    }
  }
}

TEST(AttentionOnCpu, RefusesAnIndexPastTheCache) {
  Extend call{DType::kFloat32, 5, 1, 1};
  on_each_isa([&] { EXPECT_THROW(call.run(1, /*slack=*/1), ValueError); });
}

TEST(AttentionOnCpu, MergesInPlace) {
  on_each_isa([] {
    Array a = Array::random(DType::kBFloat16, {3, 133});
    Array b = Array::random(DType::kBFloat16, {3, 133});
    Array lse = Array::random(DType::kFloat32, {3});
    Numbers mean = a.numbers();
    const Numbers others = b.numbers();
    for (size_t i = 0; i < mean.size(); ++i) mean[i] = (mean[i] + others[i]) / 2;
    Numbers doubled = lse.numbers();
    for (double& value : doubled) value += std::log(2);
    merge_attention({}, {a.view(), lse.view()}, {b.view(), lse.view()}, {a.view(), lse.view()});
    a.expect_near(mean);
    lse.expect_near(doubled);
  });
}

}  // namespace
}  // namespace hopkern::tests
