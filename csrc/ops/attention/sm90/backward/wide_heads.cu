#define HOPKERN_MORE_WGMMA_WIDTHS
#include "ops/attention/sm90/backward/kernel.cuh"

namespace hopkern::attn::backward {

template <int kKeySize, int kValueSize>
struct Keys {
  static constexpr int kStages = kKeySize + kValueSize <= 320 ? 3 : 2;  // that fit
  static constexpr Config kConfig{.pass = Pass::kKeys,
                                  .key_size = kKeySize,
                                  .value_size = kValueSize,
                                  .rows = 64,
                                  .keys = 64,
                                  .q_stages = kStages,
                                  .out_grad_stages = kStages,
                                  .k_stages = 1,
                                  .v_stages = 1,
                                  .kept_columns = 128};
};

// As many keys as two stages of shared memory, and the registers, can hold.
template <int kKeySize, int kValueSize, int kKeys, int kKeptColumns>
struct Queries {
  static constexpr Config kConfig{.pass = Pass::kQueries,
                                  .key_size = kKeySize,
                                  .value_size = kValueSize,
                                  .rows = 128,
                                  .keys = kKeys,
                                  .q_stages = 1,
                                  .out_grad_stages = 1,
                                  .kept_columns = kKeptColumns};
};

const Variant kVariant192{192, 128, kernel<Keys<192, 128>>(), kernel<Queries<192, 128, 96, 0>>()};
const Variant kVariant256{256, 256, kernel<Keys<256, 256>>(), kernel<Queries<256, 256, 48, 128>>()};

}  // namespace hopkern::attn::backward
