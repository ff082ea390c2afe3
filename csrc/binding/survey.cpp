#include "binding/survey.h"

#include "binding/entry.h"

namespace hopkern::binding {
namespace {

bool is_true(PyObject* result) { return Owned(checked(result)).get() == Py_True; }

}  // namespace

std::optional<DLTensor> Survey::memory_of(PyObject* tensor) const {
  for (int i = 0; i < count_; ++i) {
    if (tensors_[i] == tensor) return memories_[i];
  }
  return borrow(tensor);
}

bool Survey::holds_its_values(PyObject* tensor) {
  const std::optional<DLTensor> memory = borrow(tensor);
  if (!memory) return false;
  if (count_ < kCapacity) {
    tensors_[count_] = tensor;
    memories_[count_++] = *memory;
  }
  // PyTorch cannot negate bools or FP8, and the question takes longer than all the rest.
  const bool has_sign = memory->dtype.bits > 8;
  return !has_sign || !is_true(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, nullptr));
}

int Survey::inspect(PyObject* value, bool has_gradients) {
  if (value == Py_None || PyBool_Check(value)) return 0;
  const bool is_exact = Py_TYPE(value) == torch.tensor || Py_TYPE(value) == torch.parameter;
  if (is_exact || is_tensor(value)) {
    if (!is_exact || !holds_its_values(value)) return kNotPlain;
    return has_gradients && is_true(PyObject_GetAttr(value, torch.requires_grad)) ? kWantsGradient
                                                                                  : 0;
  }
  int found = 0;
  if (PyTuple_Check(value)) {
    for (Py_ssize_t i = 0, size = PyTuple_Size(value); i < size; ++i) {
      found |= inspect(PyTuple_GetItem(value, i), has_gradients);
    }
  } else if (PyDict_CheckExact(value)) {
    PyObject* item = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(value, &place, nullptr, &item) != 0;) {
      found |= inspect(item, has_gradients);
    }
  }
  return found;
}

HOPKERN_FUNCTION(is_plain) {
  Survey survey;
  return PyBool_FromLong(survey.inspect(arguments[0], false) == 0);
}

}  // namespace hopkern::binding
