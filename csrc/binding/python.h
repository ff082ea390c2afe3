// What the binding takes from Python's stable ABI and from PyTorch, which it does not link to.
// Tensors, streams and the allocator come through DLPack's exchange API.
#pragma once

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <dlpack/dlpack.h>

#include <memory>
#include <optional>
#include <stdexcept>

#include "hopkern/context.h"
#include "hopkern/tensor.h"

namespace hopkern::binding {

// Python's error is set already.
struct PythonError : std::exception {};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// Takes the result of a call to Python.
inline PyObject* checked(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return result;
}

struct PyTorch {
  PyTypeObject* tensor;
  PyTypeObject* parameter;
  PyObject* is_neg;         // Tensor's method
  PyObject* requires_grad;  // the attribute's name
  PyObject* increment_version;
  PyObject* get_num_threads;
  PyObject* out_of_memory;
  const DLPackExchangeAPI* exchange;
};

// Set as the module loads.
inline PyTorch torch;
void import_pytorch();

inline bool is_tensor(PyObject* object) {
  return Py_TYPE(object) == torch.parameter || PyObject_TypeCheck(object, torch.tensor) != 0;
}

// Nothing if the tensor is not strided values in memory: a sparse one, say, or one of vmap's.
std::optional<DLTensor> borrow(PyObject* tensor);

// False if hopkern has no such dtype, or the rank is too high.
bool convert(const DLTensor& source, Tensor& tensor);

// PyTorch's allocator, and its current stream or its number of threads.
Context context_for(Device device);

}  // namespace hopkern::binding
