#include "ops/attention/sm90/kernel.cuh"

namespace hopkern::attn {

// Two stages leave room to stage the output.
struct Head128 {
  static constexpr Config kConfig{.key_size = 128,
                                  .value_size = 128,
                                  .consumers = 2,
                                  .keys = 128,
                                  .stages = 2,
                                  .queries_in_registers = true};
  static constexpr double kStepMicroseconds = 1.3;
};

std::span<const Variant> variants_128() { return kVariants<Head128>; }

}  // namespace hopkern::attn
