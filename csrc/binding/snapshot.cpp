#include "binding/snapshot.h"

#include <algorithm>
#include <bit>

#include "binding/survey.h"

namespace hopkern::binding {
namespace {

// Whether it refers to nothing that could lead to a module or a tensor.
bool is_constant(PyObject* value) {
  if (!PyTuple_Check(value)) {
    return PyUnicode_Check(value) || (PyNumber_Check(value) != 0 && !is_tensor(value));
  }
  for (Py_ssize_t i = 0; i < PyTuple_Size(value); ++i) {
    if (!is_constant(PyTuple_GetItem(value, i))) return false;
  }
  return true;
}

// Calls visit(word) for all that a kernel is told of a tensor, while that returns true.
template <class Visit>
bool for_each_word(const DLTensor& memory, Visit visit) {
  const int64_t words[]{
      reinterpret_cast<intptr_t>(memory.data), static_cast<int64_t>(memory.byte_offset),
      std::bit_cast<int64_t>(memory.device), std::bit_cast<int32_t>(memory.dtype), memory.ndim};
  return std::ranges::all_of(words, visit) &&
         std::all_of(memory.shape, memory.shape + memory.ndim, visit) &&
         std::all_of(memory.strides, memory.strides + memory.ndim, visit);
}

Owned attributes_of(PyObject* object) {
  return Owned(checked(PyObject_GenericGetDict(object, nullptr)));
}

}  // namespace

Snapshot::Snapshot(PyObject* objects, PyObject* containers, PyObject* given) {
  add(nullptr, given, true);
  for (Py_ssize_t i = 0; i < PyList_Size(objects); ++i) {
    PyObject* object = PyList_GetItem(objects, i);
    objects_.push_back({Owned(checked(PyWeakref_NewRef(object, nullptr))), Py_TYPE(object)});
    places_.insert(places_.end(), {objects_.back().weak_reference.get(), object});
    add(nullptr, attributes_of(object).get(), true, containers);
  }
}

// With `containers`, only those of the dict's values are open.
void Snapshot::add(PyObject* key, PyObject* value, bool is_open, PyObject* containers) {
  if (key != nullptr) hold(key);
  const auto begin = [&](Item::Kind kind, Py_ssize_t size) {
    items_.push_back({key, value, size, kind});
    if (kind != Item::kIdentity) places_.push_back(value);
  };
  if (is_open && PyDict_Check(value)) {
    begin(Item::kDict, PyDict_Size(value));
    PyObject *name = nullptr, *each = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(value, &place, &name, &each) != 0;) {
      add(name, each, containers == nullptr || PySet_Contains(containers, name) == 1);
    }
  } else if (is_open && PyList_CheckExact(value)) {
    begin(Item::kList, PyList_Size(value));
    for (Py_ssize_t i = 0; i < PyList_Size(value); ++i)
      add(nullptr, PyList_GetItem(value, i), true);
  } else if (is_open && PyTuple_CheckExact(value)) {
    begin(Item::kTuple, PyTuple_Size(value));
    for (Py_ssize_t i = 0; i < PyTuple_Size(value); ++i) {
      add(nullptr, PyTuple_GetItem(value, i), true);
    }
  } else if (const auto memory = is_open ? plain_memory(value) : std::nullopt) {
    begin(Item::kTensor, 0);
    for_each_word(*memory, [&](int64_t word) { return memories_.push_back(word), true; });
  } else {
    begin(Item::kIdentity, 0);
    if (is_constant(value)) hold(value);
  }
}

// The same walk. Each container's size is compared first, so it ends with the items.
class Snapshot::Check {
 public:
  explicit Check(const Snapshot& snapshot)
      : item_(snapshot.items_.data()), word_(snapshot.memories_.data()) {}

  bool matches(PyObject* key, PyObject* value) {
    const Item& item = *item_++;
    if (item.key != key) return false;
    // Most are, and then the value is not read.
    return item.kind == Item::kIdentity ? item.value == value : has_contents(value, item);
  }

  std::vector<Owned> tensors;

 private:
  bool has_contents(PyObject* value, const Item& item) {
    if (item.kind == Item::kTensor) {
      tensors.emplace_back(Py_NewRef(value));
      const std::optional<DLTensor> memory = plain_memory(value);
      return memory && for_each_word(*memory, [&](int64_t word) { return word == *word_++; });
    }
    if (item.kind == Item::kDict) {
      if (!PyDict_Check(value) || PyDict_Size(value) != item.size) return false;
      PyObject *name = nullptr, *each = nullptr;
      for (Py_ssize_t i = 0, place = 0; i < item.size; ++i) {
        if (PyDict_Next(value, &place, &name, &each) == 0 || !matches(name, each)) return false;
      }
      return true;
    }
    const bool is_list = item.kind == Item::kList;
    if (!Py_IS_TYPE(value, is_list ? &PyList_Type : &PyTuple_Type)) return false;
    if (Py_SIZE(value) != item.size) return false;
    for (Py_ssize_t i = 0; i < item.size; ++i) {
      if (!matches(nullptr, (is_list ? PyList_GetItem : PyTuple_GetItem)(value, i))) return false;
    }
    return true;
  }

  const Item* item_;
  const int64_t* word_;
};

std::optional<std::vector<Owned>> Snapshot::check(PyObject* given) const {
  // Between a model's calls, these leave the CPU's caches. The walk would miss them one by one.
  for (const void* place : places_) __builtin_prefetch(place);
  Check walk(*this);
  if (!walk.matches(nullptr, given)) return std::nullopt;
  for (const auto& [weak_reference, type] : objects_) {
    const Owned object(checked(PyObject_CallNoArgs(weak_reference.get())));
    if (Py_TYPE(object.get()) != type ||
        !walk.matches(nullptr, attributes_of(object.get()).get())) {
      return std::nullopt;
    }
  }
  return std::move(walk.tensors);
}

}  // namespace hopkern::binding
