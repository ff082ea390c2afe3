// What keeps a call's tensors from going straight to a kernel.
#pragma once

#include "binding/python.h"

namespace hopkern::binding {

// The bits of the answer, as in _runtime/operator.py.
inline constexpr int kNotPlain = 1;  // a subclass, a lazy negation, or no memory of its own
inline constexpr int kWantsGradient = 2;

// Of all the tensors in `value`, through tuples and dicts.
int survey(PyObject* value, bool has_gradients);

}  // namespace hopkern::binding
