#include "ops/attention/sm90/backward/kernel.cuh"

namespace hopkern::attn::backward {

// dK, dV, S and dP take 192 registers at most.
template <int kSize>
struct All {
  static constexpr Config kConfig{.pass = Pass::kAll,
                                  .key_size = kSize,
                                  .value_size = kSize,
                                  .rows = kSize == 64 ? 128 : 64,
                                  .keys = 128,
                                  .v_stages = kSize == 64 ? 2 : 1};
};

const Variant kVariant64{64, 64, kernel<All<64>>()};
const Variant kVariant96{96, 96, kernel<All<96>>()};
const Variant kVariant128{128, 128, kernel<All<128>>()};

}  // namespace hopkern::attn::backward
