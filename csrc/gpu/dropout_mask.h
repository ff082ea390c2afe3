// Dropout's mask, as ops/dropout/entries.h defines it, for eight 16-bit channels at a time.
#pragma once

#include <cmath>

#include "core/philox.h"

namespace hopkern::gpu {

struct DropoutMask {
  uint32_t stream = 0;
  uint32_t threshold = 0;  // 0 keeps all
  float scale = 1;         // of what is kept

  DropoutMask() = default;
  DropoutMask(int64_t stream, double probability)
      : stream(static_cast<uint32_t>(stream)),
        threshold(static_cast<uint32_t>(std::ceil(probability * 0x1p16))),
        scale(probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0) {}

  // `values` is a uint4 that begins at `channel`. What it keeps is not yet scaled.
  template <class Words>
  [[nodiscard]] HOPKERN_HOST_DEVICE Words apply(Words values, uint64_t seed, int row,
                                                int channel) const {
    const PhiloxWords words =
        philox(seed, {static_cast<uint32_t>(row), static_cast<uint32_t>(channel) / 8, stream, 0});
    const auto kept = [&](uint32_t pair, uint32_t word) {
      if ((word & 0xffff) < threshold) pair &= 0xffff0000;
      return word >> 16 < threshold ? pair & 0xffff : pair;
    };
    return {kept(values.x, words.at[0]), kept(values.y, words.at[1]), kept(values.z, words.at[2]),
            kept(values.w, words.at[3])};
  }
};

}  // namespace hopkern::gpu
