#include "core/check.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/layout.h"

namespace hopkern {
namespace {

void check_sizes(const char* name, const Tensor& tensor, Shape expected) {
  const auto fits = [](int64_t size, int64_t wanted) {
    return wanted == kAnySize || size == wanted;
  };
  const auto sizes = shape_of(tensor).sizes;
  HOPKERN_REQUIRE(
      std::equal(sizes.begin(), sizes.end(), expected.sizes.begin(), expected.sizes.end(), fits),
      name, " must have shape ", expected, ", got ", shape_of(tensor));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, DType dtype) {
  static constexpr std::array kNames{"bool",    "uint8",    "int32",   "int64",   "float8_e4m3fn",
                                     "float16", "bfloat16", "float32", "float64", "float8_e5m2"};
  return out << kNames.at(static_cast<size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, Device device) {
  if (device.type == DeviceType::kCuda) return out << "cuda:" << device.index;
  return out << (device.type == DeviceType::kCpu ? "cpu" : "another kind of device");
}

std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '[';
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) {
    out << (dim > 0 ? ", " : "");
    out << (shape.sizes[dim] == kAnySize ? "*" : std::to_string(shape.sizes[dim]));
  }
  return out << ']';
}

void check_dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed) {
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  std::ostringstream choices;
  for (const DType* dtype = allowed.begin(); dtype != allowed.end(); ++dtype) {
    if (std::find(allowed.begin(), dtype, *dtype) != dtype) continue;  // listed twice
    choices << (dtype == allowed.begin() ? "" : " or ") << *dtype;
  }
  fail<TypeError>(name, " must be ", choices.str(), ", got ", tensor.dtype);
}

void check_rank(const char* name, const Tensor& tensor, int rank) {
  HOPKERN_REQUIRE(tensor.rank == rank, name, " must have ", rank,
                  rank == 1 ? " dimension" : " dimensions", ", got shape ", shape_of(tensor));
}

void check_shape(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape) {
  check_sizes(name, tensor, {{shape.begin(), shape.size()}});
}

void check_same_shape(const char* name, const Tensor& tensor, const Tensor& like) {
  check_sizes(name, tensor, shape_of(like));
}

void check_device(const char* name, const Tensor& tensor, Device device) {
  HOPKERN_REQUIRE(tensor.device == device, name, " must be on ", device, ", got ", tensor.device);
}

void check_tensor(const char* name, Operand operand, std::initializer_list<DType> allowed,
                  std::initializer_list<int64_t> shape, Device device) {
  if (operand.tensor == nullptr) return;
  check_dtype(name, *operand.tensor, allowed);
  check_device(name, *operand.tensor, device);
  check_shape(name, *operand.tensor, shape);
}

void check_floating(const char* name, const Tensor& tensor, Device device) {
  check_dtype(name, tensor, kFloating);
  check_device(name, tensor, device);
}

void check_indices(const char* name, const Tensor& tensor, Device device) {
  check_dtype(name, tensor, kIndices);
  check_device(name, tensor, device);
}

void check_like(const char* name, const Tensor& tensor, const Tensor& like) {
  check_dtype(name, tensor, {like.dtype});
  check_same_shape(name, tensor, like);
  check_device(name, tensor, like.device);
}

void check_writable(std::initializer_list<Output> outputs, std::initializer_list<Operand> inputs,
                    std::initializer_list<Operand> in_place) {
  for (const Output& output : outputs) {
    if (output.operand.tensor == nullptr) continue;
    const Tensor& tensor = *output.operand.tensor;
    HOPKERN_REQUIRE(!is_broadcast(tensor), output.name,
                    " must have memory for each element, got a broadcast view");
    const auto overlaps = [&](Operand other) {
      return other.tensor != nullptr && may_overlap(tensor, *other.tensor);
    };
    for (const Output* other = outputs.begin(); other != &output; ++other) {
      HOPKERN_REQUIRE(!overlaps(other->operand), output.name, " must have memory of its own, got ",
                      other->name, "'s");
    }
    const auto shifts = [&](Operand input) {
      return overlaps(input) && !is_same_view(tensor, *input.tensor);
    };
    if (std::ranges::any_of(inputs, overlaps) || std::ranges::any_of(in_place, shifts)) {
      fail<OverlapError>(output.name, " must have memory of its own, got an input's");
    }
  }
}

bool index_checks_requested() {
  const char* value = std::getenv("HOPKERN_CHECK");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace hopkern
