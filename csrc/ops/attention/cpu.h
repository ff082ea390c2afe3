// Attention on the CPU. The arguments have been checked, and so has the index data.
#pragma once

#include "cpu/isa.h"
#include "hopkern/attention.h"

namespace hopkern::attn {

template <cpu::Isa isa>
void run_cpu(cpu::Target<isa> target, const Context& context, const AttentionArgs& args);

template <cpu::Isa isa>
void merge_cpu(cpu::Target<isa> target, const Context& context, const PartialAttention& a,
               const PartialAttention& b, const PartialAttention& merged);

}  // namespace hopkern::attn
