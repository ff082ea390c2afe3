#include "binding/survey.h"

#include "binding/entry.h"

namespace hopkern::binding {
namespace {

bool is_true(PyObject* result) { return Owned(checked(result)).get() == Py_True; }

}  // namespace

std::optional<DLTensor> plain_memory(PyObject* value) {
  if (Py_TYPE(value) != torch.tensor && Py_TYPE(value) != torch.parameter) return std::nullopt;
  const std::optional<DLTensor> memory = borrow(value);
  // PyTorch cannot negate bools or FP8, and the question takes longer than all the rest.
  const bool has_sign = memory && memory->dtype.bits > 8;
  if (has_sign && is_true(PyObject_CallFunctionObjArgs(torch.is_neg, value, nullptr))) return {};
  return memory;
}

std::optional<DLTensor> Survey::memory_of(PyObject* tensor) const {
  for (int i = 0; i < count_; ++i) {
    if (tensors_[i] == tensor) return memories_[i];
  }
  return borrow(tensor);
}

int Survey::inspect(PyObject* value, bool has_gradients) {
  if (value == Py_None || PyBool_Check(value)) return 0;
  if (is_tensor(value)) {
    const std::optional<DLTensor> memory = plain_memory(value);
    if (!memory) return kNotPlain;
    if (count_ < kCapacity) {
      tensors_[count_] = value;
      memories_[count_++] = *memory;
    }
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
