#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/attention/sm90/kernel.cuh"

namespace hopkern::attn {

// For short rows, where tiles are few.
struct Head64 {
  static constexpr Config kConfig{.key_size = 64,
                                  .value_size = 64,
                                  .consumers = 2,
                                  .keys = 128,
                                  .stages = 4,
                                  .queries_in_registers = true};
  static constexpr double kStepMicroseconds = 1.05;
};

// The most keys that the registers hold: fewer steps, and other lengths that fill the last one.
struct Head64Long {
  static constexpr Config kConfig{.key_size = 64,
                                  .value_size = 64,
                                  .consumers = 2,
                                  .keys = 208,
                                  .stages = 3,
                                  .query_stages = 2};
  static constexpr double kStepMicroseconds = 1.6;
};

// A third warpgroup hides more of the softmax. Its registers hold 112 keys.
struct Head64Tall {
  static constexpr Config kConfig{.key_size = 64,
                                  .value_size = 64,
                                  .consumers = 3,
                                  .keys = 112,
                                  .stages = 4,
                                  .query_stages = 2};
  static constexpr double kStepMicroseconds = 1.13;
};

std::span<const Variant> variants_64() { return kVariants<Head64, Head64Long, Head64Tall>; }

}  // namespace hopkern::attn
