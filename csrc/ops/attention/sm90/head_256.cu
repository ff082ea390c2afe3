#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/attention/sm90/kernel.cuh"

namespace hopkern::attn {

// The queries and two stages of 80 keys fill shared memory.
struct Head256 {
  static constexpr Config kConfig{.key_size = 256,
                                  .value_size = 256,
                                  .consumers = 2,
                                  .keys = 80,
                                  .stages = 2,
                                  .staged_output = false};
  static constexpr double kStepMicroseconds = 1.75;
};

std::span<const Variant> variants_256() { return kVariants<Head256>; }

}  // namespace hopkern::attn
