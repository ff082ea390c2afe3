// Attention's argument checks, for every device. Each message begins with the field's name in
// AttentionArgs and names no other, so that a front end can put its own word in that place.
#pragma once

#include "hopkern/attention.h"

namespace hopkern::attn {

// Shapes, dtypes, devices and options.
void check_arguments(const AttentionArgs& args);

// The values of offsets, lengths and indices, where the host may read them. Call it second.
void check_index_data(const Context& context, const AttentionArgs& args);

void check_merge(const PartialAttention& a, const PartialAttention& b,
                 const PartialAttention& merged);

}  // namespace hopkern::attn
