// Attention on Hopper. The arguments have been checked.
#pragma once

#include "hopkern/attention.h"

namespace hopkern::attn {

// Both throw Unsupported, before any launch, for dtypes and sizes that have no kernel.
void run_hopper(const Context& context, const AttentionArgs& args);
void merge_hopper(const Context& context, const PartialAttention& a, const PartialAttention& b,
                  const PartialAttention& merged);

}  // namespace hopkern::attn
