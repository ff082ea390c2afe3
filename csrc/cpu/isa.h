// Whether the CPU kernels serve a call, and on which instruction set.
#pragma once

#include <cstdint>

#include "hopkern/context.h"
#include "hopkern/tensor.h"

namespace hopkern::cpu {

// The emulator's build has no CPU kernels: there, CPU tensors stand for a GPU's.
inline constexpr bool kBuilt = HOPKERN_WITH_CPU;

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

// The first argument of a function that is compiled once for each instruction set.
template <Isa isa>
struct Target {};

// The widest that this machine has, unless HOPKERN_CPU_ISA names another.
Isa chosen_isa();

// Whether a call whose main input is `input` is the CPU's. Throws Unsupported for float64.
bool accepts(const Context& context, const Tensor& input);

// If it is, calls kernel(target) and returns true.
template <class Kernel>
bool run(const Context& context, const Tensor& input, Kernel kernel) {
  if constexpr (kBuilt) {
    if (!accepts(context, input)) return false;
    const Isa isa = chosen_isa();
#ifdef __x86_64__
    if (isa == Isa::kAvx512) kernel(Target<Isa::kAvx512>{});
    if (isa == Isa::kAvx2) kernel(Target<Isa::kAvx2>{});
#endif
    if (isa == Isa::kBaseline) kernel(Target<Isa::kBaseline>{});
  }
  return kBuilt;
}

}  // namespace hopkern::cpu
