// Argument checks. A message names the argument, what it must be and what it was.
#pragma once

#include <initializer_list>
#include <optional>
#include <ostream>
#include <span>
#include <sstream>
#include <string>

#include "hopkern/error.h"
#include "hopkern/tensor.h"

namespace hopkern {

// In an expected shape: any size will do.
inline constexpr int64_t kAnySize = -1;

// Prints as "[2, 3]".
struct Shape {
  std::span<const int64_t> sizes;
};

inline Shape shape_of(const Tensor& tensor) {
  return {{tensor.shape.data(), static_cast<size_t>(tensor.rank)}};
}

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, Shape shape);

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string text(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return message.str();
}

template <class Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

// Throws ValueError. The message's parts are evaluated only then.
#define HOPKERN_REQUIRE(condition, ...) \
  ((condition) ? void() : ::hopkern::fail<::hopkern::ValueError>(__VA_ARGS__))

// An argument that may be absent.
struct Operand {
  Operand(const Tensor& tensor) : tensor(&tensor) {}
  Operand(const std::optional<Tensor>& given) : tensor(given ? &*given : nullptr) {}

  const Tensor* tensor;
};

inline constexpr std::initializer_list<DType> kFloating{DType::kBFloat16, DType::kFloat16,
                                                        DType::kFloat32, DType::kFloat64};
inline constexpr std::initializer_list<DType> kIndices{DType::kInt32, DType::kInt64};

// All that there is to say of a tensor. One that is absent passes.
void check_tensor(const char* name, Operand operand, std::initializer_list<DType> allowed,
                  std::initializer_list<int64_t> shape, Device device);

// Exported, for entries of the binding that allow less than the C++ API.
HOPKERN_API void check_dtype(const char* name, const Tensor& tensor,
                             std::initializer_list<DType> allowed);
void check_rank(const char* name, const Tensor& tensor, int rank);
void check_shape(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape);
void check_device(const char* name, const Tensor& tensor, Device device);
void check_same_shape(const char* name, const Tensor& tensor, const Tensor& like);

// Of any shape.
void check_floating(const char* name, const Tensor& tensor, Device device);
void check_indices(const char* name, const Tensor& tensor, Device device);

// The dtype, shape and device of `like`.
void check_like(const char* name, const Tensor& tensor, const Tensor& like);

struct Output {
  const char* name;
  Operand operand;
};

// Outputs need memory of their own for each element. But one may be the very same view as one of
// `in_place`, the inputs that the kernels read an element of before they write it.
void check_writable(std::initializer_list<Output> outputs, std::initializer_list<Operand> inputs,
                    std::initializer_list<Operand> in_place = {});

// Whether HOPKERN_CHECK=1 asks for index data on the GPU to be checked, at the cost of a sync.
bool index_checks_requested();

}  // namespace hopkern
