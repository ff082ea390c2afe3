#include "arch/cpu/simd/convert.h"

#include "arch/cpu/simd/elements.h"

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {
namespace {

Floats from_fp8(Bytes x) { return from_fp8_short(x) * kFp8Shortfall; }
// An e5m2 number is the high byte of an fp16 one. Nothing writes that format.
Floats from_e5m2(Bytes x) { return from_fp16(sign_extend(x) << 8); }
Floats unchanged(Floats x) { return x; }

// Gates and parameters may be float64 beside narrower inputs.
using Doubles = double __attribute__((vector_size(8 * kLanes)));
Floats from_fp64(const Doubles& x) { return __builtin_convertvector(x, Floats); }
Doubles to_fp64(Floats x) { return __builtin_convertvector(x, Doubles); }

// The conversions of one format, whose vectors are `Stored`.
template <class Stored, auto decode, auto encode>
struct Converter {
  static constexpr int64_t kBytes = sizeof(Stored) / kLanes;

  static void read(float* to, const char* from, int64_t size, int64_t step, float factor) {
    const int64_t whole = step == kBytes ? size / kLanes * kLanes : 0;
    for (int64_t i = 0; i < whole; i += kLanes) {
      store(to + i, decode(load<Stored>(from + i * kBytes)) * factor);
    }
    if (whole < size) gather(to + whole, from + whole * step, size - whole, step, factor);
  }

  static void write(char* to, int64_t size, int64_t step, const float* from, float factor) {
    const int64_t whole = step == kBytes ? size / kLanes * kLanes : 0;
    for (int64_t i = 0; i < whole; i += kLanes) {
      store(to + i * kBytes, encode(load(from + i) * factor));
    }
    if (whole < size) scatter(to + whole * step, size - whole, step, from + whole, factor);
  }

  [[gnu::noinline]] static void gather(float* to, const char* from, int64_t size, int64_t step,
                                       float factor) {
    for (int64_t i = 0; i < size; i += kLanes) {
      char elements[sizeof(Stored)]{};
      const auto count = static_cast<int>(lesser<int64_t>(kLanes, size - i));
      for (int lane = 0; lane < count; ++lane) {
        std::memcpy(elements + lane * kBytes, from + (i + lane) * step, kBytes);
      }
      const Floats values = decode(load<Stored>(elements)) * factor;
      store(to + i, lane_numbers() < count ? values : Floats{});
    }
  }

  [[gnu::noinline]] static void scatter(char* to, int64_t size, int64_t step, const float* from,
                                        float factor) {
    for (int64_t i = 0; i < size; i += kLanes) {
      char elements[sizeof(Stored)];
      store(elements, encode(load(from + i) * factor));
      for (int64_t lane = 0; lane < lesser<int64_t>(kLanes, size - i); ++lane) {
        std::memcpy(to + (i + lane) * step, elements + lane * kBytes, kBytes);
      }
    }
  }
};

template <class Body>
HOPKERN_INLINE void with_converter(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Converter<Floats, unchanged, unchanged>{});
  if (dtype == DType::kBFloat16) return body(Converter<Shorts, from_bf16, to_bf16>{});
  if (dtype == DType::kFloat16) return body(Converter<Shorts, from_fp16, to_fp16>{});
  if (dtype == DType::kFloat8E4M3) return body(Converter<Bytes, from_fp8, to_fp8>{});
  body(Converter<Doubles, from_fp64, to_fp64>{});
}

}  // namespace

void read(float* to, const char* from, int64_t size, int64_t step, DType dtype, float factor) {
  if (dtype == DType::kFloat8E5M2) {
    return Converter<Bytes, from_e5m2, nullptr>::read(to, from, size, step, factor);
  }
  with_converter(dtype, [&](auto converter) { converter.read(to, from, size, step, factor); });
}

void write(char* to, int64_t size, int64_t step, DType dtype, const float* from, float factor) {
  with_converter(dtype, [&](auto converter) { converter.write(to, size, step, from, factor); });
}

void write_zeros(const Row& to) {
  for (int64_t i = 0; i < to.size; ++i) std::memset(&to.at<char>(i), 0, size_of(to.dtype));
}

float read_one(const Row& from, int64_t index) {
  float values[kLanes];
  read(values, from.slice(index, 1));
  return values[0];
}

void write_one(const Row& to, int64_t index, float value) {
  const float values[kLanes]{value};
  write(to.slice(index, 1), values);
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::cpu
