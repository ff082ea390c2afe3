// What every machine's kernel computes for one token, so that all draw the same ones.
//
// A token's level is how far its score lies below the highest, in fixed point, and its mass is the
// integer that stands for its probability. Each filter keeps the tokens up to some level, and the
// draw is a place among their masses, laid end to end. Sums of integers have no order to keep.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/indices.h"
#include "core/philox.h"
#include "ops/sample/entries.h"

namespace hopkern::sampling {

inline constexpr int kTokenBits = 24;
inline constexpr int64_t kMostClasses = int64_t{1} << kTokenBits;
inline constexpr int kMassBits = 38;  // so that the masses of all classes fit 63 bits
// A level is 2^-19 of a natural logarithm, which is fp32's precision at scores of 16 to 32.
inline constexpr int kLevelBits = 24;
inline constexpr float kLevelsPerUnit = 0x1p19F;
inline constexpr int kLastLevel = 26 << 19;  // that has any mass
inline constexpr int kNoLevel = 1 << kLevelBits;

using Mass = unsigned long long;  // as atomicAdd spells it

// A score's bits above a token's. NaN is the highest, and of equal scores the first token.
using Bid = uint64_t;

HOPKERN_HOST_DEVICE Bid bid_of(float score, int token) {
  constexpr uint32_t kSign = 1U << 31;
  uint32_t bits = 0;
  if (score != 0) memcpy(&bits, &score, sizeof(bits));
  const bool is_nan = (bits & ~kSign) > 0x7f800000U;
  bits = (bits & kSign) != 0 ? ~bits : bits | kSign;
  return Bid{is_nan ? ~0U : bits} << kTokenBits | (~token & (kMostClasses - 1));
}

HOPKERN_HOST_DEVICE int token_of(Bid bid) { return static_cast<int>(~bid & (kMostClasses - 1)); }

HOPKERN_HOST_DEVICE float score_of(Bid bid) {
  constexpr uint32_t kSign = 1U << 31;
  auto bits = static_cast<uint32_t>(bid >> kTokenBits);
  bits = (bits & kSign) != 0 ? bits & ~kSign : ~bits;
  float score = 0;
  memcpy(&score, &bits, sizeof(bits));
  return score;
}

HOPKERN_HOST_DEVICE bool is_finite(float score) { return score - score == 0; }

HOPKERN_HOST_DEVICE Mass mass_of(int level) {
  const float share = expf(static_cast<float>(level) * (-1 / kLevelsPerUnit));
  return static_cast<Mass>(share * static_cast<float>(int64_t{1} << kMassBits));
}

// Of some tokens, the masses up to a cut's level, and those at it.
struct Masses {
  Mass all, tied;

  HOPKERN_HOST_DEVICE Masses operator+(const Masses& other) const {
    return {all + other.all, tied + other.tied};
  }
};

// What the filters keep: the tokens up to `level`, but for the first of those at it.
struct Cut {
  int level;
  Mass dropped;

  // Top-p's, where it needs `wanted` of the mass `tied` that `level` has.
  HOPKERN_HOST_DEVICE static Cut within(int level, Mass tied, Mass wanted) {
    return {level, (tied - wanted) / mass_of(level) * mass_of(level)};
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE Masses masses(int own) const {
    const Mass mass = own <= level ? mass_of(own) : 0;
    return {mass, own == level ? mass : 0};
  }

  // Of a row's first tokens.
  [[nodiscard]] HOPKERN_HOST_DEVICE Mass kept(const Masses& sum) const {
    return sum.all - lesser(sum.tied, dropped);
  }
};

struct Rule {
  explicit Rule(const SampleArgs& args)
      : logits(static_cast<const float*>(args.logits.data)),
        seen(args.seen ? static_cast<const uint8_t*>(args.seen->data) : nullptr),
        logit_strides{args.logits.stride(0), args.logits.stride(1)},
        seen_strides{args.seen ? args.seen->stride(0) : 0, args.seen ? args.seen->stride(1) : 0},
        steps(args.steps),
        end_tokens(args.end_tokens),
        seed(args.seed),
        end_count(args.end_tokens ? args.end_tokens->size(0) : 0),
        min_steps(args.min_steps),
        pad_token(args.pad_token),
        statuses(static_cast<int64_t*>(args.status.data)),
        tokens(static_cast<int64_t*>(args.tokens.data)),
        status_stride(args.status.stride(0)),
        token_stride(args.tokens.stride(0)),
        top_p(args.top_p),
        classes(static_cast<int>(args.logits.size(1))),
        top_k(args.top_k < classes ? static_cast<int>(args.top_k) : 0),
        min_p_level(
            static_cast<int>(lesser<double>(-std::log(args.min_p) * kLevelsPerUnit, kLastLevel))),
        penalty(static_cast<float>(args.penalty)),
        level_scale(static_cast<float>(clamp<double>(kLevelsPerUnit / args.temperature,
                                                     std::numeric_limits<float>::min(),
                                                     std::numeric_limits<float>::max()))) {}

  [[nodiscard]] HOPKERN_HOST_DEVICE bool is_running(int64_t row) const {
    return statuses[row * status_stride] == 0;
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE bool is_end(int64_t token) const {
    bool found = false;
    for (int64_t i = 0; i < end_count; ++i) found |= end_tokens[i] == token;
    return found;
  }

  // The scores of tokens first, first + step, and so on. Past the last class they are -inf.
  template <int kCount>
  HOPKERN_HOST_DEVICE void read(float (&scores)[kCount], int64_t row, int first, int step) const {
    const int64_t banned = steps[row] < min_steps ? end_count : 0;
    const float* own = logits + row * logit_strides[0] + first * logit_strides[1];
    for (int i = 0; i < kCount; ++i) {
      scores[i] =
          i * step < classes - first ? own[int64_t{i} * step * logit_strides[1]] : -INFINITY;
    }
    if (seen != nullptr) penalize(scores, row, first, step);
    for (int64_t end = 0; end < banned; ++end) {
      const auto token = static_cast<int>(clamp<int64_t>(end_tokens[end], -1, classes));
      for (int i = 0; i < kCount; ++i) {
        if (i * step == token - first) scores[i] = -INFINITY;
      }
    }
  }

  template <int kCount>
  HOPKERN_HOST_DEVICE void penalize(float (&scores)[kCount], int64_t row, int first,
                                    int step) const {
    const uint8_t* own = seen + row * seen_strides[0] + first * seen_strides[1];
    bool is_seen[kCount];
    for (int i = 0; i < kCount; ++i) {
      is_seen[i] = i * step < classes - first && own[int64_t{i} * step * seen_strides[1]] != 0;
    }
    for (int i = 0; i < kCount; ++i) {
      if (is_seen[i]) scores[i] = scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty;
    }
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE int level_of(float score, float peak) const {
    const float depth = (peak - score) * level_scale;
    return depth <= kLastLevel ? static_cast<int>(depth) : kNoLevel;
  }

  // The mass that top-p keeps at least.
  [[nodiscard]] HOPKERN_HOST_DEVICE Mass nucleus(Mass total) const {
    return clamp<Mass>(static_cast<Mass>(ceil(top_p * static_cast<double>(total))), 1, total);
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE Cut after_min_p(const Cut& cut) const {
    return min_p_level < cut.level ? Cut{min_p_level, 0} : cut;
  }

  // A place below `total`, from 53 random bits.
  [[nodiscard]] HOPKERN_HOST_DEVICE Mass draw(int64_t row, Mass total) const {
    const PhiloxWords words =
        philox(static_cast<uint64_t>(seed[0]),
               {{0, static_cast<uint32_t>(row), static_cast<uint32_t>(steps[row]), 0}});
    const double uniform =
        static_cast<double>(uint64_t{words.at[0]} << 21 | words.at[1] >> 11) * 0x1p-53;
    return lesser(static_cast<Mass>(uniform * static_cast<double>(total)), total - 1);
  }

  // `token` is negative if a running row had none to draw.
  HOPKERN_HOST_DEVICE void finish(int64_t row, int token) const {
    const bool was_running = is_running(row);
    if (was_running)
      statuses[row * status_stride] = token < 0 ? 2 : static_cast<int64_t>(is_end(token));
    tokens[row * token_stride] = was_running && token >= 0 ? token : pad_token;
  }

  const float* logits;
  const uint8_t* seen;
  int64_t logit_strides[2], seen_strides[2];
  Indices steps, end_tokens, seed;
  int64_t end_count, min_steps, pad_token;
  int64_t *statuses, *tokens;
  int64_t status_stride, token_stride;
  double top_p;
  int classes, top_k, min_p_level;
  float penalty, level_scale;
};

}  // namespace hopkern::sampling
