// A job is a row. The filters move the keys that they keep to the front.
#include <algorithm>
#include <functional>
#include <span>

#include "arch/cpu/call.h"
#include "arch/cpu/simd/vector.h"
#include "ops/sample/entries.h"
#include "ops/sample/rule.h"

namespace hopkern {
namespace {

using namespace sampling;
using Keys = std::span<Key>;

int token_of(Key key) { return static_cast<int>(key & (kMostClasses - 1)); }

Keys keep_top_k(Keys keys, int count) {
  std::ranges::nth_element(keys, keys.begin() + count - 1, std::greater{});
  const Key floor = keys[count - 1] - token_of(keys[count - 1]);
  const auto dropped = std::ranges::partition(keys, [&](Key key) { return key >= floor; });
  return keys.first(keys.size() - dropped.size());
}

// The nucleus is mostly a few tokens, so they come off a heap, which leaves them at its end.
Keys keep_top_p(Keys keys, const Rule& rule, float peak) {
  uint64_t total = 0;
  for (const Key key : keys) total += mass_of(score_of(key), peak);
  std::ranges::make_heap(keys);
  size_t left = keys.size();
  for (uint64_t mass = 0; mass < rule.nucleus(total); mass += mass_of(score_of(keys[left]), peak)) {
    std::ranges::pop_heap(keys.first(left--));
  }
  return keys.subspan(left);
}

Key best_bid(const Rule& rule, int64_t row, Keys keys) {
  Key best = 0;
  for (int token = 0; token < rule.classes; ++token) {
    float score[1];
    rule.read(score, row, token, 1);
    keys[token] = key_of(score[0], token);
    best = std::max(best, bid_of(score[0], token));
  }
  if (!rule.seed) return best;
  const float peak = score_of(best);
  if (!is_finite(peak)) return 0;
  if (rule.top_k > 0) keys = keep_top_k(keys, rule.top_k);
  if (rule.top_p < 1) keys = keep_top_p(keys, rule, peak);
  const Noise noise = rule.noise(row);
  best = 0;
  for (const Key key : keys) {
    best = std::max(best, rule.draw(score_of(key), token_of(key), peak, 0, noise));
  }
  return best;
}

}  // namespace

template <>
void run(cpu::ThisTarget /*target*/, const Context& context, const SampleArgs& args) {
  const Rule rule(args);
  cpu::Call call(context);
  const auto new_keys = [&] { return Keys(call.scratch<Key>(rule.classes), rule.classes); };
  call.for_each(args.logits.size(0), new_keys, [&](Keys keys, int64_t row) {
    rule.finish(row, rule.is_running(row) ? best_bid(rule, row, keys) : 0);
  });
}

}  // namespace hopkern
