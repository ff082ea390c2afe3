// Attention's argument checks, for every device. Each message begins with the field's name in
// AttentionArgs and names no other, so that a front end can put its own word in that place.
#pragma once

#include "hopkern/attention.h"

namespace hopkern::attn {

// Shapes, dtypes, devices and options.
void check_inputs(const AttentionArgs& args);

// These two follow it. The values of offsets, lengths and indices, where the host may read them.
void check_index_data(const Context& context, const AttentionArgs& args);
void check_outputs(const AttentionArgs& args);

// These two take the place of check_outputs() in the backward pass.
void check_gradients(const AttentionArgs& args, const AttentionGradients& gradients);
void check_keys_apart(const Context& context, const AttentionArgs& args);

HOPKERN_API void check_merge_inputs(const PartialAttention& a, const PartialAttention& b);
void check_merge_outputs(const PartialAttention& a, const PartialAttention& b,
                         const PartialAttention& merged);
void check_merge_gradients(const PartialAttention& a, const PartialAttention& b,
                           const MergeGradients& gradients);

}  // namespace hopkern::attn

namespace hopkern {

// What attention() checks of all but `out` and `lse`. The binding asks this for a call on PyTorch.
HOPKERN_API void check_attention_inputs(const Context& context, const AttentionArgs& args);

}  // namespace hopkern
