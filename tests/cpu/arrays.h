// What the CPU kernels' C++ tests share. An array owns exactly its bytes, so that AddressSanitizer
// sees any access past a row that ends it.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "hopkern/info.h"
#include "hopkern/tensor.h"

namespace hopkern::tests {

using Numbers = std::vector<double>;

inline constexpr DType kFloatTypes[]{DType::kFloat32, DType::kBFloat16, DType::kFloat16};

struct Format {
  int exponent_bits;
  int precision;  // bits after the point

  explicit Format(DType dtype)
      : exponent_bits(dtype == DType::kFloat8E4M3 ? 4
                      : dtype == DType::kFloat16  ? 5
                                                  : 8),
        precision((dtype == DType::kFloat32      ? 31
                   : dtype == DType::kFloat8E4M3 ? 7
                                                 : 15) -
                  exponent_bits) {}

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  // Reads the largest exponent as an ordinary one, so poison gives a large number.
  [[nodiscard]] double decode(uint64_t bits) const {
    const auto exponent = static_cast<int>((bits >> precision) & ((1U << exponent_bits) - 1));
    const double fraction = std::ldexp(bits & ((1U << precision) - 1), -precision);
    const double size =
        std::ldexp(fraction + (exponent > 0 ? 1 : 0), std::max(exponent, 1) - bias());
    return ((bits >> (precision + exponent_bits)) & 1) != 0 ? -size : size;
  }
};

// Contiguous, and at first poisoned.
class Array {
 public:
  Array(DType dtype, std::initializer_list<int64_t> shape)
      : view_(Tensor::contiguous(nullptr, dtype, {}, shape)),
        bytes_(view_.numel() * size_of(dtype), 255) {}

  // Magnitudes from 1/8 to 2, with either sign.
  static Array random(DType dtype, std::initializer_list<int64_t> shape) {
    static std::mt19937 generator(1);
    const Format format(dtype);
    Array array(dtype, shape);
    for (size_t at = 0; at < array.bytes_.size(); at += size_of(dtype)) {
      const uint32_t sign_and_exponent =
          ((generator() % 2) << format.exponent_bits) + format.bias() - generator() % 4;
      const uint64_t bits =
          (sign_and_exponent << format.precision) + generator() % (1U << format.precision);
      std::memcpy(&array.bytes_[at], &bits, size_of(dtype));
    }
    return array;
  }

  static Array indices(const std::vector<int32_t>& values) {
    Array array(DType::kInt32, {std::ssize(values)});
    std::memcpy(array.bytes_.data(), values.data(), array.bytes_.size());
    return array;
  }

  Tensor view() {
    view_.data = bytes_.data();
    return view_;
  }

  [[nodiscard]] Numbers numbers() const {
    const int size = size_of(view_.dtype);
    Numbers numbers;
    for (size_t at = 0; at < bytes_.size(); at += size) {
      uint64_t bits = 0;
      std::memcpy(&bits, &bytes_[at], size);
      numbers.push_back(Format(view_.dtype).decode(bits));
    }
    return numbers;
  }

  // The relative L2 error is within the dtype's rounding, or within 3e-6.
  void expect_near(const Numbers& exact) const {
    const Numbers found = numbers();
    ASSERT_EQ(found.size(), exact.size());
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      error += std::pow(found[i] - exact[i], 2);
      norm += std::pow(exact[i], 2);
    }
    const double allowed = std::max(std::ldexp(1, -1 - Format(view_.dtype).precision), 3e-6);
    EXPECT_LE(std::sqrt(error), allowed * std::sqrt(norm));
  }

 private:
  Tensor view_;
  std::vector<uint8_t> bytes_;
};

// Calls body() on each instruction set that this machine has.
template <class Body>
void on_each_isa(Body body) {
  const std::string widest = cpu_isa();
  if (widest.empty()) GTEST_SKIP() << "this build has no CPU kernels";
  for (const char* isa : {"baseline", "avx2", "avx512"}) {
    SCOPED_TRACE(isa);
    setenv("HOPKERN_CPU_ISA", isa, /*overwrite=*/1);
    body();
    if (isa == widest) break;
  }
}

}  // namespace hopkern::tests
