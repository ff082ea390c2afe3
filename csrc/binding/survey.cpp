// survey(arguments, outputs or None, whether gradients are on): what keeps a call's tensors from
// going straight to a kernel. In Python these questions would take a microsecond for every few
// tensors.
#include "binding/entry.h"
#include "core/layout.h"

namespace hopkern::binding {
namespace {

// The bits of the answer, as in _runtime/operator.py.
constexpr int kNotPlain = 1;  // a subclass, a lazy negation, or no memory of its own
constexpr int kWantsGradient = 2;
constexpr int kOverlaps = 4;  // an output may share memory with an input

template <class Visit>
void for_each_tensor(PyObject* value, const Visit& visit) {
  if (value == Py_None || PyBool_Check(value)) return;
  if (is_tensor(value)) return visit(value);
  if (!PyTuple_Check(value)) return;
  for (Py_ssize_t i = 0, size = PyTuple_Size(value); i < size; ++i) {
    for_each_tensor(PyTuple_GetItem(value, i), visit);
  }
}

bool is_true(PyObject* result) { return Owned(checked(result)).get() == Py_True; }

}  // namespace

HOPKERN_FUNCTION(survey) {
  int found = 0;
  const auto inspect = [&](PyObject* tensor) -> std::optional<DLTensor> {
    if (arguments[2] == Py_True && is_true(PyObject_GetAttr(tensor, torch.requires_grad))) {
      found |= kWantsGradient;
    }
    if (Py_TYPE(tensor) == torch.tensor || Py_TYPE(tensor) == torch.parameter) {
      const std::optional<DLTensor> memory = borrow(tensor);
      if (memory && !is_true(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, nullptr)))
        return memory;
    }
    found |= kNotPlain;
    return std::nullopt;
  };

  std::vector<Tensor> outputs;
  PyObject* output = nullptr;
  for (Py_ssize_t place = 0;
       arguments[1] != Py_None && PyDict_Next(arguments[1], &place, nullptr, &output) != 0;) {
    const std::optional<DLTensor> memory = is_tensor(output) ? inspect(output) : std::nullopt;
    if (const std::optional<Tensor> view = memory ? view_of(*memory) : std::nullopt)
      outputs.push_back(*view);
  }
  for_each_tensor(arguments[0], [&](PyObject* input) {
    const std::optional<DLTensor> memory = inspect(input);
    if (!memory || outputs.empty()) return;
    const std::optional<Tensor> view = view_of(*memory);
    for (const Tensor& written : outputs) {
      if (view && may_overlap(written, *view)) found |= kOverlaps;
    }
  });
  return PyLong_FromLong(found);
}

}  // namespace hopkern::binding
