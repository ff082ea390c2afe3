#include "binding/arguments.h"

#include <dlfcn.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <stdexcept>

#include "hopkern/error.h"
#include "hopkern/info.h"

namespace hopkern::binding {
namespace {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An object's contents follow its header.
template <class Contents>
const Contents& contents(const TVMFFIAny& value) {
  return *reinterpret_cast<const Contents*>(value.v_obj + 1);
}

const char* python_type(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIInt:
      return "an int";
    case kTVMFFIBool:
      return "a bool";
    case kTVMFFIFloat:
      return "a float";
    case kTVMFFIRawStr:
    case kTVMFFISmallStr:
    case kTVMFFIStr:
      return "a str";
    case kTVMFFITensor:
    case kTVMFFIDLTensorPtr:
      return "a tensor";
    case kTVMFFIArray:
      return "a list or tuple";
    default:
      return "another kind of object";
  }
}

[[noreturn]] void wrong_type(const char* name, const char* wanted, const TVMFFIAny& value) {
  throw TypeError(std::string(name) + " must be " + wanted + ", got " + python_type(value));
}

DType convert(DLDataType dtype, const char* name) {
  const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kFloat8E4M3;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLBool, 8)) return DType::kBool;
  if (is(kDLUInt, 8)) return DType::kUInt8;
  if (is(kDLFloat, 64)) return DType::kFloat64;
  TVMFFIAny text{};
  TVMFFIDataTypeToString(&dtype, &text);
  const std::string spelled(Arguments(&text, 1).text(name));
  if (text.type_index == kTVMFFIStr) TVMFFIObjectDecRef(text.v_obj);
  throw TypeError(std::string(name) + " must have a dtype that hopkern supports, got " + spelled);
}

Device convert(DLDevice device) {
  if (device.device_type == kDLCUDA) return {DeviceType::kCuda, device.device_id};
  const bool host = device.device_type == kDLCPU || device.device_type == kDLCUDAHost;
  return {host ? DeviceType::kCpu : DeviceType::kOther, 0};
}

std::shared_ptr<void> allocate_in_pytorch(Device device, size_t bytes) {
  auto size = static_cast<int64_t>(bytes);
  DLTensor prototype{.device = {device.type == DeviceType::kCuda ? kDLCUDA : kDLCPU, device.index},
                     .ndim = 1,
                     .dtype = {kDLUInt, 8, 1},
                     .shape = &size};
  std::string problem = "PyTorch offers no allocator: hopkern needs PyTorch 2.10 or later";
  const auto report = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  DLManagedTensorVersioned* tensor = nullptr;
  const DLPackManagedTensorAllocator allocator = TVMFFIEnvGetDLPackManagedTensorAllocator();
  if (allocator == nullptr || allocator(&prototype, &tensor, &problem, report) != 0) {
    if (problem.find("out of memory") != std::string::npos) throw OutOfMemory(problem);
    throw std::runtime_error(problem);
  }
  return {static_cast<char*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset,
          [tensor](void*) { tensor->deleter(tensor); }};
}

// torch.get_num_threads(), through PyTorch's stable C interface. Asking OpenMP would not do: a
// thread that has yet to run one of PyTorch's parallel loops still has OpenMP's default.
int pytorch_threads() {
  using Query = int32_t (*)(uint32_t*);
  static const Query query = [] {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? reinterpret_cast<Query>(dlsym(library, "torch_get_num_threads")) : nullptr;
  }();
  uint32_t threads = 0;
  return query != nullptr && query(&threads) == 0 ? static_cast<int>(threads) : 0;
}

// CPU tensors then stand for a GPU's, and the emulator gives out its own scratch.
bool is_emulated() {
  static const bool emulated = build_info().cuda == "emulated";
  return emulated;
}

int give_text(std::string_view text, TVMFFIAny* result) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  return TVMFFIStringFromByteArray(&bytes, result);
}

// Turns the exception being handled into Python's.
int raise_in_python() noexcept {
  try {
    throw;
  } catch (const ValueError& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const TypeError& error) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", error.what());
  } catch (const OutOfMemory& error) {
    TVMFFIErrorSetRaisedFromCStr("hopkern.OutOfMemoryError", error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace

const TVMFFIAny& Arguments::take(const char* name) {
  if (next_ == end_) throw TypeError(std::string(name) + " is missing");
  return *next_++;
}

bool Arguments::skip_none() {
  const bool none = next_ != end_ && next_->type_index == kTVMFFINone;
  if (none) ++next_;
  return none;
}

bool Arguments::next_is_tensor() const {
  return next_ != end_ &&
         (next_->type_index == kTVMFFITensor || next_->type_index == kTVMFFIDLTensorPtr);
}

Tensor Arguments::tensor(const char* name) {
  const bool is_tensor = next_is_tensor();
  const TVMFFIAny& value = take(name);
  if (!is_tensor) wrong_type(name, "a tensor", value);
  const DLTensor& source = value.type_index == kTVMFFITensor
                               ? contents<DLTensor>(value)
                               : *static_cast<const DLTensor*>(value.v_ptr);
  if (source.ndim > Tensor::kMaxRank) {
    throw ValueError(std::string(name) + " must have at most " + std::to_string(Tensor::kMaxRank) +
                     " dimensions, got " + std::to_string(source.ndim));
  }
  Tensor tensor{.data = static_cast<char*>(source.data) + source.byte_offset,
                .dtype = convert(source.dtype, name),
                .device = convert(source.device),
                .rank = source.ndim};
  int64_t packed = 1;
  for (int dim = source.ndim - 1; dim >= 0; packed *= source.shape[dim--]) {
    tensor.shape[dim] = source.shape[dim];
    tensor.strides[dim] = source.strides == nullptr ? packed : source.strides[dim];
  }
  if (!device_) device_ = tensor.device;
  return tensor;
}

int64_t Arguments::integer(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index != kTVMFFIInt) wrong_type(name, "an int", value);
  return value.v_int64;
}

double Arguments::real(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFIInt) return static_cast<double>(value.v_int64);
  if (value.type_index != kTVMFFIFloat) wrong_type(name, "a number", value);
  return value.v_float64;
}

bool Arguments::flag(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index != kTVMFFIBool && value.type_index != kTVMFFIInt) {
    wrong_type(name, "a bool", value);
  }
  return value.v_int64 != 0;
}

std::string_view Arguments::text(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr) return {value.v_bytes, value.small_str_len};
  if (value.type_index != kTVMFFIStr) wrong_type(name, "a str", value);
  const auto& bytes = contents<TVMFFIByteArray>(value);
  return {bytes.data, bytes.size};
}

std::optional<Tensor> Arguments::optional_tensor(const char* name) {
  return skip_none() ? std::nullopt : std::optional(tensor(name));
}

std::optional<int64_t> Arguments::optional_integer(const char* name) {
  return skip_none() ? std::nullopt : std::optional(integer(name));
}

std::optional<double> Arguments::optional_real(const char* name) {
  return skip_none() ? std::nullopt : std::optional(real(name));
}

std::optional<std::string_view> Arguments::optional_text(const char* name) {
  return skip_none() ? std::nullopt : std::optional(text(name));
}

Context Arguments::context() const {
  Context context{.check_only = backend_ == Backend::kReference || !obstacle().empty()};
  if (device_ && device_->type == DeviceType::kCuda) {
    context.stream = TVMFFIEnvGetStream(kDLCUDA, device_->index);
    context.allocator = allocate_in_pytorch;
  } else if (!is_emulated()) {
    context.allocator = allocate_in_pytorch;
    context.threads = pytorch_threads();
  }
  return context;
}

std::string Arguments::obstacle() const {
  const bool on_cpu = device_ && device_->type == DeviceType::kCpu;
  if (backend_ == Backend::kHopper && on_cpu) return hopper_obstacle({});
  if (backend_ != Backend::kCpu) return {};
  if (!on_cpu) return "the tensors are not on the CPU";
  return is_emulated() ? "the emulator's build has no CPU kernels" : "";
}

int call_operator(void (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept {
  try {
    arguments.set_backend(static_cast<Backend>(arguments.integer("backend")));
    body(arguments);
    if (const std::optional<int64_t> answer = arguments.answer()) {
      result->type_index = kTVMFFIInt;
      result->v_int64 = *answer;
    }
    return 0;
  } catch (const Unsupported& reason) {
    const std::string obstacle = arguments.obstacle();
    return give_text(obstacle.empty() ? reason.what() : obstacle, result);
  } catch (const std::exception&) {
    return raise_in_python();
  }
}

int call_query(std::string (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept {
  try {
    return give_text(body(arguments), result);
  } catch (const std::exception&) {
    return raise_in_python();
  }
}

}  // namespace hopkern::binding
