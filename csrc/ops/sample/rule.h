// What every machine's kernel computes for one token, so that all draw the same ones.
//
// Each filter keeps the tokens from some key up. Among those, the highest score after Gumbel noise
// is a draw from their softmax. Probabilities are summed as integers, so in any order.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/indices.h"
#include "core/philox.h"
#include "ops/sample/entries.h"

namespace hopkern::sampling {

inline constexpr int kTokenBits = 24;
inline constexpr int64_t kMostClasses = int64_t{1} << kTokenBits;
inline constexpr int kMassBits = 38;  // so that the masses of all classes fit 63 bits

// A score's bits above a token's, which order as the pair does. NaN is the highest.
using Key = uint64_t;

HOPKERN_HOST_DEVICE Key key_of(float score, int token) {
  constexpr uint32_t kSign = 1U << 31;
  uint32_t bits = 0;
  if (score != 0) memcpy(&bits, &score, sizeof(bits));
  const bool is_nan = (bits & ~kSign) > 0x7f800000U;
  bits = (bits & kSign) != 0 ? ~bits : bits | kSign;
  return Key{is_nan ? ~0U : bits} << kTokenBits | static_cast<uint32_t>(token);
}

HOPKERN_HOST_DEVICE float score_of(Key key) {
  constexpr uint32_t kSign = 1U << 31;
  auto bits = static_cast<uint32_t>(key >> kTokenBits);
  bits = (bits & kSign) != 0 ? bits & ~kSign : ~bits;
  float score = 0;
  memcpy(&score, &bits, sizeof(bits));
  return score;
}

// A key by which the first of equal scores is the highest.
HOPKERN_HOST_DEVICE Key bid_of(float score, int token) {
  return key_of(score, token) ^ (kMostClasses - 1);
}

HOPKERN_HOST_DEVICE bool is_finite(float score) { return score - score == 0; }

HOPKERN_HOST_DEVICE uint64_t mass_of(float score, float peak) {
  return static_cast<uint64_t>(expf(score - peak) * static_cast<float>(int64_t{1} << kMassBits));
}

// One row's Gumbel noise at one step. Its large values come from uniform numbers near 0, where
// floats are dense.
struct Noise {
  uint64_t seed;
  uint32_t row, step;

  HOPKERN_HOST_DEVICE float operator()(int token) const {
    const PhiloxWords words = philox(seed, {{static_cast<uint32_t>(token), row, step, 0}});
    const uint64_t bits = uint64_t{words.at[0]} << 16 | words.at[1] >> 16 | 1;
    return -logf(-log1pf(-lesser(static_cast<float>(bits) * 0x1p-48F, 1 - 0x1p-24F)));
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
        penalty(static_cast<float>(args.penalty)),
        temperature(args.seed ? static_cast<float>(args.temperature) : 1),
        log_min_p(static_cast<float>(std::log(args.min_p))) {}

  [[nodiscard]] HOPKERN_HOST_DEVICE bool is_running(int64_t row) const {
    return statuses[row * status_stride] == 0;
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE bool is_end(int64_t token) const {
    bool found = false;
    for (int64_t i = 0; i < end_count; ++i) found |= end_tokens[i] == token;
    return found;
  }

  // The scores of tokens first, first + step, and so on. Past the last class they repeat its.
  template <int kCount>
  HOPKERN_HOST_DEVICE void read(float (&scores)[kCount], int64_t row, int first, int step) const {
    bool is_seen[kCount];
    for (int i = 0; i < kCount; ++i) {
      const int token = lesser(first + i * step, classes - 1);
      scores[i] = logits[row * logit_strides[0] + token * logit_strides[1]];
      is_seen[i] = seen != nullptr && seen[row * seen_strides[0] + token * seen_strides[1]] != 0;
    }
    const int64_t banned = steps[row] < min_steps ? end_count : 0;
    for (int i = 0; i < kCount; ++i) {
      if (is_seen[i]) scores[i] = scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty;
      scores[i] /= temperature;
    }
    for (int64_t end = 0; end < banned; ++end) {
      const int64_t token = end_tokens[end];
      for (int i = 0; i < kCount; ++i) {
        if (first + i * step == token) scores[i] = -INFINITY;
      }
    }
  }

  // The mass that top-p keeps at least.
  [[nodiscard]] HOPKERN_HOST_DEVICE uint64_t nucleus(uint64_t total) const {
    return clamp<uint64_t>(static_cast<uint64_t>(ceil(top_p * static_cast<double>(total))), 1,
                           total);
  }

  [[nodiscard]] HOPKERN_HOST_DEVICE Noise noise(int64_t row) const {
    return {static_cast<uint64_t>(seed[0]), static_cast<uint32_t>(row),
            static_cast<uint32_t>(steps[row])};
  }

  // A token's bid in the draw, or 0 if it is left out. `floor` is the lowest key that is kept.
  [[nodiscard]] HOPKERN_HOST_DEVICE Key draw(float score, int token, float peak, Key floor,
                                             const Noise& noise) const {
    if (key_of(score, token) < floor || score - peak < log_min_p) return 0;
    return bid_of(score - peak + noise(token), token);
  }

  // `best` is a running row's highest bid, or 0 if there was none.
  HOPKERN_HOST_DEVICE void finish(int64_t row, Key best) const {
    int64_t token = pad_token;
    if (is_running(row)) {
      if (best != 0) token = static_cast<int64_t>(~best & (kMostClasses - 1));
      statuses[row * status_stride] = best == 0 ? 2 : static_cast<int64_t>(is_end(token));
    }
    tokens[row * token_stride] = token;
  }

  const float* logits;
  const uint8_t* seen;
  int64_t logit_strides[2], seen_strides[2];
  Indices steps, end_tokens, seed;
  int64_t end_count, min_steps, pad_token;
  int64_t *statuses, *tokens;
  int64_t status_stride, token_stride;
  double top_p;
  int classes, top_k;
  float penalty, temperature, log_min_p;
};

}  // namespace hopkern::sampling
