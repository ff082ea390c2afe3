// What happens to a tile of Q Kᵀ before the softmax: caps, temperature and masks.
#pragma once

#include "ops/attention/sm90/shared.cuh"

namespace hopkern::attn {

// A thread has kKeys / 4 scores in each of its two rows. Bit i stands for the i-th.
template <int kKeys>
struct ScoreBits {
  static_assert(kKeys < 256);
  using Word = std::conditional_t<kKeys <= 128, uint32_t, uint64_t>;

  HOPKERN_DEVICE static constexpr int bit_of(int value) { return value / 4 * 2 + value % 2; }

  // The scores left of `column`.
  HOPKERN_DEVICE static Word before(int column) {
    const int limit = clamp(column, 0, kKeys);
    const int count = limit / 8 * 2 + clamp(limit % 8 - Accumulator<kKeys>::column(0), 0, 2);
    return static_cast<Word>((uint64_t{1} << count) - 1);
  }
};

// One of a thread's two rows. Rows past the tile's end repeat its last.
HOPKERN_DEVICE Query own_query(const Params& p, const Work& work, int first_row, int half) {
  const int row = first_row + Accumulator<8>::row(2 * half);
  return {p.geometry.group, work.place, lesser(row, work.place.rows - 1)};
}

// A head's sink, as a score in base 2.
template <class T>
HOPKERN_DEVICE float read_sink(const Params& p, int head) {
  return kLog2E * (p.sinks_are_fp32 ? static_cast<const float*>(p.sinks)[head]
                                    : float{static_cast<const T*>(p.sinks)[head]});
}

// Those of the `wanted` scores that a row of a mask shows. The other entries are not read. No load
// depends on another, so a row costs one trip to memory.
template <int kKeys, class Word>
HOPKERN_DEVICE Word shown_scores(const uint8_t* row, int64_t stride, Word wanted) {
  const uint8_t* entry = row + Accumulator<kKeys>::column(0) * stride;
  uint32_t entries[kKeys / 4];
#pragma unroll
  for (int bit = 0; bit < kKeys / 4; ++bit) {
    entries[bit] = wanted >> bit & 1 ? *entry : 0;
    entry += bit % 2 ? 7 * stride : stride;
  }
  Word shown = 0;
#pragma unroll
  for (int bit = 0; bit < kKeys / 4; ++bit) shown |= Word{entries[bit] != 0} << bit;
  return shown;
}

template <int kKeys>
HOPKERN_DEVICE auto visible_scores(const Params& p, const Work& work, const Step& step,
                                   Query query) {
  using Bits = ScoreBits<kKeys>;
  const int position = work.sequence.position() + query.token;
  const int end = lesser(position + p.geometry.right + 1, step.end_key);
  typename Bits::Word visible =
      Bits::before(end - step.first_key) &
      ~Bits::before(greater(position - p.geometry.left, 0) - step.first_key);
  if (!(step.flags & Step::kMasked)) return visible;

  const Mask& mask = p.mask;
  const uint64_t row = work.mask_start + query.head * mask.head_stride +
                       query.token * work.mask_token_stride + step.first_key * mask.key_stride;
  if (mask.starts) {
    visible &= Bits::before(row < mask.size ? lesser<uint64_t>(mask.size - row, kKeys) : 0);
  }
  return shown_scores<kKeys>(mask.data + row, mask.key_stride, visible);
}

// Afterwards `scores` times the result, which is positive, is in base 2.
// `first_row` is the warpgroup's, in the tile.
template <int kKeys>
HOPKERN_DEVICE float adjust_scores(Accumulator<kKeys>& scores, const Params& p, const Work& work,
                                   const Step& step, int first_row) {
  float scale = step.scale;
  if (step.flags & Step::kScoreMod) {
    if (p.softcap > 0) {
      const float inner = scale * fast_reciprocal(p.softcap);
#pragma unroll
      for (float& value : scores.values) value = fast_tanh(value * inner);
      scale = p.softcap;
    }
    if (p.temperature_length > 0 || !(scale > 0)) {
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int position = work.sequence.position() + own_query(p, work, first_row, half).token;
        const int length = p.temperature_length;
        const bool warm = length > 0 && position > length;
        factors[half] =
            scale * (warm ? fast_log2(position) * fast_reciprocal(fast_log2(length)) : 1);
      }
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] *= factors[scores.half(i)];
      scale = 1;
    }
  }
  if (step.flags & (Step::kShort | Step::kWindowed | Step::kMasked)) {
    typename ScoreBits<kKeys>::Word visible[2];
    visible[0] = visible[1] = ScoreBits<kKeys>::before(step.end_key - step.first_key);
    if (step.flags & (Step::kWindowed | Step::kMasked)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visible[half] = visible_scores<kKeys>(p, work, step, own_query(p, work, first_row, half));
      }
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (!(visible[scores.half(i)] >> ScoreBits<kKeys>::bit_of(i) & 1)) scores[i] = -INFINITY;
    }
  }
  return scale;
}

}  // namespace hopkern::attn
