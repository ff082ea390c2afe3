#include <array>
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

// One causal sequence with one KV head, and a sink for each query head.
struct Training {
  static constexpr int64_t kHeads = 2;
  int64_t queries;
  int64_t keys;
  Array q = Array::random(DType::kFloat32, {1, queries, kHeads, kKeySize});
  Array k = Array::random(DType::kFloat32, {1, keys, 1, kKeySize});
  Array v = Array::random(DType::kFloat32, {1, keys, 1, kValueSize});
  Array sinks = Array::random(DType::kFloat32, {kHeads});
  Array grad_out = Array::random(DType::kFloat32, {1, queries, kHeads, kValueSize});
  Array grad_lse = Array::random(DType::kFloat32, {1, queries, kHeads});
  Array out = grad_out;
  Array lse = grad_lse;

  AttentionArgs args() {
    return {.q = q.view(),
            .k = k.view(),
            .v = v.view(),
            .out = out.view(),
            .lse = lse.view(),
            .sinks = sinks.view(),
            .causal = true};
  }

  AttentionGradients gradients(std::array<Array, 4>& into) {
    return {grad_out.view(), grad_lse.view(), into[0].view(),
            into[1].view(),  into[2].view(),  into[3].view()};
  }

  // The gradients of q, k, v and the sinks.
  std::array<Array, 4> run(int threads) {
    std::array found{q, k, v, sinks};
    attention({.threads = threads}, args());
    attention_backward({.threads = threads}, args(), gradients(found));
    return found;
  }

  [[nodiscard]] std::array<Numbers, 4> exact() const {
    const Numbers qs = q.numbers(), ks = k.numbers(), vs = v.numbers(), given = grad_out.numbers();
    std::array found{Numbers(qs.size()), Numbers(ks.size()), Numbers(vs.size()), Numbers(kHeads)};
    const auto dot = [](const double* a, const double* b, int64_t size) {
      return std::inner_product(a, a + size, b, 0.0);
    };
    const double scale = 1 / std::sqrt(kKeySize);
    for (int64_t row = 0; row < queries * kHeads; ++row) {
      const int64_t seen = std::max<int64_t>(keys - queries + row / kHeads + 1, 0);
      const double sink = std::exp(sinks.numbers()[row % kHeads]);
      Numbers weights(seen), grad_weights(seen);
      for (int64_t key = 0; key < seen; ++key) {
        weights[key] = std::exp(scale * dot(&qs[row * kKeySize], &ks[key * kKeySize], kKeySize));
        grad_weights[key] = dot(&given[row * kValueSize], &vs[key * kValueSize], kValueSize);
      }
      const double total = std::accumulate(weights.begin(), weights.end(), sink);
      const double delta =
          dot(weights.data(), grad_weights.data(), seen) / total - grad_lse.numbers()[row];
      found[3][row % kHeads] -= sink / total * delta;
      for (int64_t key = 0; key < seen; ++key) {
        const double weight = weights[key] / total;
        const double grad_score = scale * weight * (grad_weights[key] - delta);
        for (int i = 0; i < kKeySize; ++i) {
          found[0][row * kKeySize + i] += grad_score * ks[key * kKeySize + i];
          found[1][key * kKeySize + i] += grad_score * qs[row * kKeySize + i];
        }
        for (int i = 0; i < kValueSize; ++i) {
          found[2][key * kValueSize + i] += weight * given[row * kValueSize + i];
        }
      }
    }
    return found;
  }
};

TEST(AttentionOnCpu, GradientsMatchTheFormulaWithAnyThreads) {
  for (Training call : {Training{45, 301}, {37, 5}}) {
    const auto exact = call.exact();
    on_each_isa([&] {
      const auto found = call.run(1);
      const auto shared = call.run(3);
      for (size_t i = 0; i < exact.size(); ++i) {
        found.at(i).expect_near(exact.at(i));
        EXPECT_EQ(shared.at(i).numbers(), found.at(i).numbers());
      }
    });
  }
}

TEST(AttentionOnCpu, RefusesGradientsThatDoNotFit) {
  Training call{3, 5};
  std::array found{call.q, call.k, call.v, call.sinks};
  const auto expect_refused = [&](auto change) {
    AttentionArgs args = call.args();
    AttentionGradients gradients = call.gradients(found);
    change(args, gradients);
    EXPECT_THROW(attention_backward({}, args, gradients), ValueError);
  };
  expect_refused([](auto& args, auto& /*gradients*/) { args.lse.reset(); });
  expect_refused([](auto& args, auto& /*gradients*/) { args.sinks.reset(); });
  expect_refused([](auto& args, auto& gradients) { gradients.q = args.q; });
  expect_refused([](auto& /*args*/, auto& gradients) { std::swap(gradients.k, gradients.v); });
}

TEST(AttentionOnCpu, AMergeOfEqualPartsHalvesTheGradients) {
  on_each_isa([] {
    Array out = Array::random(DType::kBFloat16, {3, 133});
    Array lse = Array::random(DType::kFloat32, {3});
    std::array outs{out, out};
    std::array lses{lse, lse};
    const PartialAttention part{out.view(), lse.view()};
    merge_attention_backward(
        {}, part, part, {part, {outs[0].view(), lses[0].view()}, {outs[1].view(), lses[1].view()}});
    const auto half = [](Numbers numbers) {
      for (double& value : numbers) value /= 2;
      return numbers;
    };
    for (const Array& found : outs) found.expect_near(half(out.numbers()));
    for (const Array& found : lses) found.expect_near(half(lse.numbers()));
  });
}

}  // namespace
}  // namespace hopkern::tests
