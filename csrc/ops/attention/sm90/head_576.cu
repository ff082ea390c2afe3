#include "ops/attention/sm90/kernel.cuh"

namespace hopkern::attn {

// Absorbed MLA. The queries and two stages of 64 keys fill shared memory.
struct Head576 {
  static constexpr Config kConfig{.key_size = 576,
                                  .value_size = 512,
                                  .consumers = 2,
                                  .keys = 64,
                                  .stages = 2,
                                  .staged_output = false};
  static constexpr double kStepMicroseconds = 1.75;
};

std::span<const Variant> variants_576() { return kVariants<Head576>; }

}  // namespace hopkern::attn
