// Argument checks. A message names the argument, what it must be and what it was.
#pragma once

#include <initializer_list>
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

template <class Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// Throws ValueError. The message's parts are evaluated only then.
#define HOPKERN_REQUIRE(condition, ...) \
  ((condition) ? void() : ::hopkern::fail<::hopkern::ValueError>(__VA_ARGS__))

void check_dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed);
void check_rank(const char* name, const Tensor& tensor, int rank);
void check_shape(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape);
void check_device(const char* name, const Tensor& tensor, Device device);
void check_same_shape(const char* name, const Tensor& tensor, const Tensor& like);

// An output must not be a broadcast view.
void check_writable(const char* name, const Tensor& tensor);

// Whether HOPKERN_CHECK=1 asks for index data on the GPU to be checked, at the cost of a sync.
bool index_checks_requested();

}  // namespace hopkern
