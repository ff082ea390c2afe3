// A faster way from Python into an exported function, for arguments of the usual types.
//
// tvm-ffi wraps each tensor in two owning objects, which a call of a few microseconds feels.
// The arguments outlive the call, so borrowed views will do. Any other type goes through tvm-ffi.
// Only Python's stable ABI is used.
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <array>

#include "binding/arguments.h"

namespace hopkern::binding {
namespace {

constexpr int kMaxArguments = 48;

struct Target {
  TVMFFISafeCallType function;
  const DLPackExchangeAPI* pytorch;
  PyTypeObject* tensor_type;
  PyObject* general;  // the same function through tvm-ffi
  PyObject* reraise;
};

// Returns false, perhaps with a Python error set, for an object that tvm-ffi must convert.
bool borrow(const Target& target, PyObject* object, TVMFFIAny& value, DLTensor& tensor) {
  value = {};
  if (object == Py_None) return true;
  if (PyLong_CheckExact(object) || PyBool_Check(object)) {
    value.type_index = PyBool_Check(object) ? kTVMFFIBool : kTVMFFIInt;
    value.v_int64 = PyLong_AsLongLong(object);
    return value.v_int64 != -1 || PyErr_Occurred() == nullptr;
  }
  if (PyFloat_CheckExact(object)) {
    value.type_index = kTVMFFIFloat;
    value.v_float64 = PyFloat_AsDouble(object);
    return true;
  }
  value.type_index = kTVMFFIDLTensorPtr;
  value.v_ptr = &tensor;
  return PyObject_TypeCheck(object, target.tensor_type) &&
         target.pytorch->dltensor_from_py_object_no_sync(object, &tensor) == 0;
}

PyObject* call_general(const Target& target, PyObject* const* objects, Py_ssize_t count) {
  PyErr_Clear();
  PyObject* tuple = PyTuple_New(count);
  if (tuple == nullptr) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(tuple, i, Py_NewRef(objects[i]));
  PyObject* result = PyObject_CallObject(target.general, tuple);
  Py_DECREF(tuple);
  return result;
}

PyObject* to_python(const TVMFFIAny& result) {
  if (result.type_index == kTVMFFINone) return Py_NewRef(Py_None);
  if (result.type_index == kTVMFFIInt) return PyLong_FromLongLong(result.v_int64);
  const std::string_view text = Arguments(&result, 1).text("result");
  PyObject* object = PyUnicode_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size()));
  if (result.type_index == kTVMFFIStr) TVMFFIObjectDecRef(result.v_obj);
  return object;
}

PyObject* call(PyObject* capsule, PyObject* const* objects, Py_ssize_t count) {
  const auto& target = *static_cast<Target*>(PyCapsule_GetPointer(capsule, nullptr));
  if (count > kMaxArguments) return call_general(target, objects, count);
  std::array<TVMFFIAny, kMaxArguments> values;
  std::array<DLTensor, kMaxArguments> tensors;
  int gpu = -1;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!borrow(target, objects[i], values[i], tensors[i])) {
      return call_general(target, objects, count);
    }
    const bool is_tensor = values[i].type_index == kTVMFFIDLTensorPtr;
    if (gpu < 0 && is_tensor && tensors[i].device.device_type == kDLCUDA) {
      gpu = tensors[i].device.device_id;
    }
  }

  // The function finds PyTorch's stream and allocator where tvm-ffi would have put them.
  void* stream = nullptr;
  DLPackManagedTensorAllocator allocator = nullptr;
  if (gpu >= 0) {
    if (target.pytorch->current_work_stream(kDLCUDA, gpu, &stream) != 0) return nullptr;
    TVMFFIEnvSetStream(kDLCUDA, gpu, stream, &stream);
  }
  TVMFFIEnvSetDLPackManagedTensorAllocator(target.pytorch->managed_tensor_allocator, 0, &allocator);
  TVMFFIAny result{};
  PyThreadState* thread = PyEval_SaveThread();
  const int status = target.function(nullptr, values.data(), static_cast<int>(count), &result);
  PyEval_RestoreThread(thread);
  TVMFFIEnvSetDLPackManagedTensorAllocator(allocator, 0, nullptr);
  if (gpu >= 0) TVMFFIEnvSetStream(kDLCUDA, gpu, stream, nullptr);
  return status == 0 ? to_python(result) : PyObject_CallNoArgs(target.reraise);
}

}  // namespace

// Has tvm-ffi raise the error that the last call on this thread left.
extern "C" HOPKERN_API int __tvm_ffi_reraise(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
  return -1;
}

// Python calls this through ctypes, once for each function, and keeps the result.
extern "C" HOPKERN_API PyObject* hopkern_shortcut(TVMFFISafeCallType function, PyObject* general,
                                                  PyObject* reraise, PyObject* tensor_type,
                                                  PyObject* exchange_api) {
  const auto* pytorch =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(exchange_api, "dlpack_exchange_api"));
  if (pytorch == nullptr || pytorch->dltensor_from_py_object_no_sync == nullptr) {
    PyErr_Clear();
    return Py_NewRef(general);
  }
  static PyMethodDef method{"native",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                            METH_FASTCALL, nullptr};
  auto* target =
      new Target{function, pytorch, reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor_type)),
                 Py_NewRef(general), Py_NewRef(reraise)};
  PyObject* capsule = PyCapsule_New(target, nullptr, nullptr);
  PyObject* shortcut = capsule == nullptr ? nullptr : PyCFunction_NewEx(&method, capsule, nullptr);
  Py_XDECREF(capsule);
  return shortcut;
}

}  // namespace hopkern::binding
