// The state of some Python objects, to tell in a few microseconds that it has not changed.
// It keeps neither them nor their tensors alive.
#pragma once

#include <cstdint>
#include <vector>

#include "binding/python.h"

namespace hopkern::binding {

// Of each of the `objects`, it notes the class and the identity of every attribute. It looks inside
// the attributes whose names are in `containers`, and inside `given`: through dicts, lists and
// tuples, to each tensor's address, dtype, shape and strides.
class Snapshot {
 public:
  Snapshot(PyObject* objects, PyObject* containers, PyObject* given);

  // If all is as it was, its tensors, which another thread then cannot free.
  [[nodiscard]] std::optional<std::vector<Owned>> check(PyObject* given) const;

 private:
  class Check;

  // One for each value, in the order of a walk.
  struct Item {
    enum Kind : uint8_t { kIdentity, kTensor, kDict, kList, kTuple };

    const PyObject* key;    // in a dict
    const PyObject* value;  // It may be gone.
    Py_ssize_t size;        // of a container
    Kind kind;
  };

  struct Object {
    Owned weak_reference;
    const PyTypeObject* type;  // It is not held, since it may refer to the object.
  };

  void add(PyObject* key, PyObject* value, bool is_open, PyObject* containers = nullptr);
  void hold(PyObject* value) { held_.emplace_back(Py_NewRef(value)); }

  std::vector<Object> objects_;
  std::vector<Item> items_;
  std::vector<int64_t> memories_;    // the tensors', one after another
  std::vector<const void*> places_;  // that a check will read
  std::vector<Owned> held_;          // so that no other value can take the address of one
};

}  // namespace hopkern::binding
