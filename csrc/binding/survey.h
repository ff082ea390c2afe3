// What keeps a call's tensors from going straight to a kernel.
#pragma once

#include <array>
#include <optional>

#include "binding/python.h"

namespace hopkern::binding {

// The bits of the answer, as in _runtime/operator.py.
inline constexpr int kNotPlain = 1;  // a subclass, a lazy negation, or no memory of its own
inline constexpr int kWantsGradient = 2;

// Nothing for what is no tensor, or not plain.
std::optional<DLTensor> plain_memory(PyObject* value);

class Survey {
 public:
  // Of all the tensors in `value`, through tuples and dicts.
  int inspect(PyObject* value, bool has_gradients);

  // As borrow(), which takes long enough not to repeat for a tensor that was inspected.
  [[nodiscard]] std::optional<DLTensor> memory_of(PyObject* tensor) const;

 private:
  static constexpr int kCapacity = 24;
  std::array<PyObject*, kCapacity> tensors_;
  std::array<DLTensor, kCapacity> memories_;
  int count_ = 0;
};

}  // namespace hopkern::binding
