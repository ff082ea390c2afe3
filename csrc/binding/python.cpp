#include "binding/python.h"

#include <algorithm>
#include <string>

#include "hopkern/info.h"

namespace hopkern::binding {
namespace {

std::optional<DType> dtype_of(DLDataType dtype) {
  const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kFloat8E4M3;
  if (is(kDLFloat8_e5m2, 8)) return DType::kFloat8E5M2;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLBool, 8)) return DType::kBool;
  if (is(kDLUInt, 8)) return DType::kUInt8;
  if (is(kDLFloat, 64)) return DType::kFloat64;
  return std::nullopt;
}

Device device_of(DLDevice device) {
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
  std::string problem;
  const auto report = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  DLManagedTensorVersioned* tensor = nullptr;
  if (torch.exchange->managed_tensor_allocator(&prototype, &tensor, &problem, report) != 0) {
    if (problem.find("out of memory") != std::string::npos) throw OutOfMemory(problem);
    throw std::runtime_error(problem);
  }
  return {static_cast<char*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset,
          [tensor](void*) { tensor->deleter(tensor); }};
}

}  // namespace

void import_pytorch() {
  const auto member = [](PyObject* owner, const char* name) {
    return checked(PyObject_GetAttrString(owner, name));  // kept for the life of the process
  };
  PyObject* module = checked(PyImport_ImportModule("torch"));
  PyObject* tensor = member(module, "Tensor");
  void* exchange =
      PyCapsule_GetPointer(member(tensor, "__dlpack_c_exchange_api__"), "dlpack_exchange_api");
  if (exchange == nullptr) throw PythonError();
  torch = {
      .tensor = reinterpret_cast<PyTypeObject*>(tensor),
      .parameter = reinterpret_cast<PyTypeObject*>(member(member(module, "nn"), "Parameter")),
      .is_neg = member(tensor, "is_neg"),
      .requires_grad = checked(PyUnicode_InternFromString("requires_grad")),
      .increment_version = member(member(member(module, "autograd"), "graph"), "increment_version"),
      .get_num_threads = member(module, "get_num_threads"),
      .out_of_memory = member(module, "OutOfMemoryError"),
      .exchange = static_cast<const DLPackExchangeAPI*>(exchange)};
}

std::optional<DLTensor> borrow(PyObject* tensor) {
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const bool is_empty = std::count(view.shape, view.shape + view.ndim, 0) > 0;
  return view.data != nullptr || is_empty ? std::optional(view) : std::nullopt;
}

bool convert(const DLTensor& source, Tensor& tensor) {
  const std::optional<DType> dtype = dtype_of(source.dtype);
  if (!dtype || source.ndim > Tensor::kMaxRank) return false;
  tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  tensor.dtype = *dtype;
  tensor.device = device_of(source.device);
  tensor.rank = source.ndim;
  for (int dim = 0; dim < source.ndim; ++dim) {
    tensor.shape[dim] = source.shape[dim];
    tensor.strides[dim] = source.strides[dim];
  }
  return true;
}

Context context_for(Device device) {
  // CPU tensors then stand for a GPU's, and the emulator gives out its own scratch.
  static const bool is_emulated = build_info().cuda == "emulated";
  if (is_emulated) return {};
  Context context{.allocator = allocate_in_pytorch};
  if (device.type != DeviceType::kCuda) {
    const Owned threads(checked(PyObject_CallNoArgs(torch.get_num_threads)));
    context.threads = static_cast<int>(PyLong_AsLong(threads.get()));
  } else if (torch.exchange->current_work_stream(kDLCUDA, device.index, &context.stream) != 0) {
    throw PythonError();
  }
  return context;
}

}  // namespace hopkern::binding
