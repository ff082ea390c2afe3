#include "ops/attention/sm90/kernel.cuh"

namespace hopkern::attn {

// 96 keys leave registers for the queries, and room to stage the output.
struct Head192 {
  static constexpr Config kConfig{.key_size = 192,
                                  .value_size = 128,
                                  .consumers = 2,
                                  .keys = 96,
                                  .stages = 2,
                                  .queries_in_registers = true};
  static constexpr double kStepMicroseconds = 1.35;
};

std::span<const Variant> variants_192() { return kVariants<Head192>; }

}  // namespace hopkern::attn
