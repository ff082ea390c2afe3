// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

#include "core/arithmetic.h"

namespace hopkern {

struct PhiloxWords {
  uint32_t at[4];  // NOLINT(modernize-avoid-c-arrays): device code reads it
};

HOPKERN_HOST_DEVICE constexpr PhiloxWords philox(uint64_t key, PhiloxWords x) {
  auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t a = uint64_t{0xD2511F53} * x.at[0], b = uint64_t{0xCD9E8D57} * x.at[2];
    x = {static_cast<uint32_t>(b >> 32) ^ x.at[1] ^ low, static_cast<uint32_t>(b),
         static_cast<uint32_t>(a >> 32) ^ x.at[3] ^ high, static_cast<uint32_t>(a)};
  }
  return x;
}

}  // namespace hopkern
