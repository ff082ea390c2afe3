// A job is a row. The filters work on a copy of its levels, which they reorder.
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
using Levels = std::span<int>;

struct Scratch {
  std::span<float> scores;
  Levels levels;
};

// Returns the levels that it keeps.
Levels keep_top_k(Levels levels, int count, Cut& cut) {
  if (std::ssize(levels) <= count) return levels;
  std::ranges::nth_element(levels, levels.begin() + count - 1);
  cut.level = levels[count - 1];
  const auto dropped =
      std::ranges::partition(levels, [&](int level) { return level <= cut.level; });
  return levels.first(levels.size() - dropped.size());
}

// The nucleus is mostly a few tokens, so they come off a heap.
Cut cut_top_p(Levels levels, const Rule& rule) {
  Mass total = 0;
  for (const int level : levels) total += mass_of(level);
  std::ranges::make_heap(levels, std::greater{});
  for (Mass wanted = rule.nucleus(total);;) {
    const int level = levels.front();
    Mass tied = 0;
    for (; !levels.empty() && levels.front() == level; levels = levels.first(levels.size() - 1)) {
      tied += mass_of(level);
      std::ranges::pop_heap(levels, std::greater{});
    }
    if (wanted <= tied) return Cut::within(level, tied, wanted);
    wanted -= tied;
  }
}

Cut filter(const Rule& rule, const Scratch& scratch, float peak) {
  size_t count = 0;
  for (const float score : scratch.scores) {
    if (const int level = rule.level_of(score, peak); level != kNoLevel)
      scratch.levels[count++] = level;
  }
  Cut cut{kLastLevel, 0};
  Levels levels = scratch.levels.first(count);
  if (rule.top_k > 0) levels = keep_top_k(levels, rule.top_k, cut);
  return rule.after_min_p(rule.top_p < 1 ? cut_top_p(levels, rule) : cut);
}

int choose(const Rule& rule, int64_t row, const Scratch& scratch) {
  Bid best = 0;
  for (int token = 0; token < rule.classes; ++token) {
    float score[1];
    rule.read(score, row, token, 1);
    scratch.scores[token] = score[0];
    best = std::max(best, bid_of(score[0], token));
  }
  if (!rule.seed) return token_of(best);
  const float peak = score_of(best);
  if (!is_finite(peak)) return -1;
  const Cut cut = filter(rule, scratch, peak);
  Masses total{}, sum{};
  for (const float score : scratch.scores) total = total + cut.masses(rule.level_of(score, peak));
  const Mass place = rule.draw(row, cut.kept(total));
  for (int token = 0;; ++token) {
    sum = sum + cut.masses(rule.level_of(scratch.scores[token], peak));
    if (cut.kept(sum) > place) return token;
  }
}

}  // namespace

template <>
void run(cpu::ThisTarget /*target*/, const Context& context, const SampleArgs& args) {
  const Rule rule(args);
  cpu::Call call(context);
  const auto count = static_cast<size_t>(rule.classes);
  const auto new_scratch = [&] {
    return Scratch{{call.scratch<float>(rule.classes), count},
                   {call.scratch<int>(rule.classes), count}};
  };
  call.for_each(args.logits.size(0), new_scratch, [&](const Scratch& scratch, int64_t row) {
    rule.finish(row, rule.is_running(row) ? choose(rule, row, scratch) : -1);
  });
}

}  // namespace hopkern
