#include "arch/cpu/simd/convert.h"

#include "arch/cpu/simd/elements.h"

namespace hopkern::cpu {
inline namespace HOPKERN_ISA {
namespace {

// A format names its vector, and converts that.

struct Fp8 {
  using Stored = Bytes;
  static Floats decode(Stored x) { return from_fp8_short(x) * kFp8Shortfall; }
  static Stored encode(Floats x) { return to_fp8(x); }
};

struct Fp16 {
  using Stored = Shorts;
  static Floats decode(Stored x) { return from_fp16(x); }
  static Stored encode(Floats x) { return to_fp16(x); }
};

struct Bf16 {
  using Stored = Shorts;
  static Floats decode(Stored x) { return from_bf16(x); }
  static Stored encode(Floats x) { return to_bf16(x); }
};

struct Fp32 {
  using Stored = Floats;
  static Floats decode(Stored x) { return x; }
  static Stored encode(Floats x) { return x; }
};

// Gates and parameters may be float64 beside narrower inputs.
struct Fp64 {
  using Stored = double __attribute__((vector_size(8 * kLanes)));
  static Floats decode(const Stored& x) { return __builtin_convertvector(x, Floats); }
  static Stored encode(Floats x) { return __builtin_convertvector(x, Stored); }
};

// The conversions of one format.
template <class Format>
struct Converter {
  using Stored = typename Format::Stored;
  static constexpr int64_t kBytes = sizeof(Stored) / kLanes;

  static void read(float* to, const char* from, int64_t size, int64_t step, float factor) {
    const int64_t whole = step == kBytes ? size / kLanes * kLanes : 0;
    for (int64_t i = 0; i < whole; i += kLanes) {
      store(to + i, Format::decode(load<Stored>(from + i * kBytes)) * factor);
    }
    if (whole < size) gather(to + whole, from + whole * step, size - whole, step, factor);
  }

  static void write(char* to, int64_t size, int64_t step, const float* from, float factor) {
    const int64_t whole = step == kBytes ? size / kLanes * kLanes : 0;
    for (int64_t i = 0; i < whole; i += kLanes) {
      store(to + i * kBytes, Format::encode(load(from + i) * factor));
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
      const Floats values = Format::decode(load<Stored>(elements)) * factor;
      store(to + i, lane_numbers() < count ? values : Floats{});
    }
  }

  [[gnu::noinline]] static void scatter(char* to, int64_t size, int64_t step, const float* from,
                                        float factor) {
    for (int64_t i = 0; i < size; i += kLanes) {
      char elements[sizeof(Stored)];
      store(elements, Format::encode(load(from + i) * factor));
      for (int64_t lane = 0; lane < lesser<int64_t>(kLanes, size - i); ++lane) {
        std::memcpy(to + (i + lane) * step, elements + lane * kBytes, kBytes);
      }
    }
  }
};

template <class Body>
HOPKERN_INLINE void with_converter(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Converter<Fp32>{});
  if (dtype == DType::kBFloat16) return body(Converter<Bf16>{});
  if (dtype == DType::kFloat16) return body(Converter<Fp16>{});
  if (dtype == DType::kFloat8E4M3) return body(Converter<Fp8>{});
  body(Converter<Fp64>{});
}

}  // namespace

void read(float* to, const char* from, int64_t size, int64_t step, DType dtype, float factor) {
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
