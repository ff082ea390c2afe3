// Which instruction set the CPU kernels run on.
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "core/check.h"
#include "core/machines.h"
#include "hopkern/info.h"

namespace hopkern {
namespace cpu {
namespace {

constexpr std::array<std::string_view, 3> kNames{"baseline", "avx2", "avx512"};

// These are the features that cmake/Cpu.cmake lets the compiler use. Every AVX2 chip has F16C.
Isa widest_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

}  // namespace

Isa chosen_isa() {
  static const Isa widest = widest_isa();
  const char* wanted = std::getenv("HOPKERN_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return widest;
  std::string choices;
  for (size_t isa = 0; isa <= static_cast<size_t>(widest); ++isa) {
    if (kNames.at(isa) == wanted) return static_cast<Isa>(isa);
    choices.append(isa > 0 ? " or " : "").append(kNames.at(isa));
  }
  fail<ValueError>("HOPKERN_CPU_ISA must be ", choices, " on this CPU, got \"", wanted, '"');
}

}  // namespace cpu

std::string cpu_isa() {
  return std::string(cpu::kBuilt ? cpu::kNames.at(static_cast<size_t>(cpu::chosen_isa())) : "");
}

}  // namespace hopkern
