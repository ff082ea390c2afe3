// The small layers on the CPU. The arguments have been checked.
#pragma once

#include "cpu/isa.h"
#include "ops/layers/qk_norm_rope.h"

namespace hopkern::layers {

template <cpu::Isa isa>
void qk_norm_rope_cpu(cpu::Target<isa> target, const Context& context, const QkNormRopeArgs& args);

}  // namespace hopkern::layers
