#include "binding/record.h"

#include <unordered_map>

#include "core/check.h"

namespace hopkern::binding {
namespace {

[[noreturn]] void wrong_type(Field field, const char* wanted, PyObject* value) {
  const Owned type(checked(PyType_GetName(Py_TYPE(value))));
  fail<TypeError>(field.label, " must be ", wanted, ", got ",
                  value == Py_None ? "None" : text_of(type.get()));
}

[[noreturn]] void refuse(Field field, PyObject* tensor, int rank) {
  HOPKERN_REQUIRE(rank <= Tensor::kMaxRank, field.label, " must have at most ", Tensor::kMaxRank,
                  " dimensions, got ", rank);
  const Owned dtype(checked(PyObject_GetAttrString(tensor, "dtype")));
  const Owned name(checked(PyObject_Str(dtype.get())));
  fail<TypeError>(field.label, " must have a dtype that hopkern supports, got ",
                  text_of(name.get()));
}

// A tensor would convert too, but only by waiting for its device.
bool is_number(PyObject* value) {
  return PyNumber_Check(value) != 0 && !PyBool_Check(value) && !is_tensor(value);
}

const std::vector<std::string>& field_names(PyObject* tuple) {
  static std::unordered_map<PyTypeObject*, std::vector<std::string>> known;  // guarded by the GIL
  if (const auto found = known.find(Py_TYPE(tuple)); found != known.end()) return found->second;
  const Owned fields(checked(PyObject_GetAttrString(tuple, "_fields")));
  Py_INCREF(
      reinterpret_cast<PyObject*>(Py_TYPE(tuple)));  // so that no other type takes its address
  std::vector<std::string>& names = known[Py_TYPE(tuple)];
  for (Py_ssize_t i = 0; i < PyTuple_Size(fields.get()); ++i) {
    names.emplace_back(text_of(PyTuple_GetItem(fields.get(), i)));
  }
  return names;
}

}  // namespace

std::string_view text_of(PyObject* string) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(string, &size);
  if (data == nullptr) throw PythonError();
  return {data, static_cast<size_t>(size)};
}

Record::Record(PyObject* object, const Survey& survey) : object_(object), survey_(survey) {
  if (object != Py_None && !PyDict_CheckExact(object)) names_ = &field_names(object);
}

PyObject* Record::find(Field field) const {
  if (object_ == Py_None) return Py_None;
  if (names_ == nullptr) {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(object_, &place, &key, &value) != 0;) {
      if (text_of(key) == field.name) return value;
    }
    return Py_None;
  }
  for (size_t tries = names_->size(); tries > 0; --tries) {
    if ((*names_)[last_] == field.name)
      return PyTuple_GetItem(object_, static_cast<Py_ssize_t>(last_));
    if (++last_ == names_->size()) last_ = 0;
  }
  fail<std::logic_error>("the arguments have no field named ", field.name);
}

Tensor Record::tensor(Field field) const {
  PyObject* value = find(field);
  if (!is_tensor(value)) wrong_type(field, "a tensor", value);
  const std::optional<DLTensor> source = survey_.memory_of(value);
  if (!source) fail<TypeError>(field.label, " must be a dense tensor with memory of its own");
  Tensor view;
  if (!convert(*source, view)) refuse(field, value, source->ndim);
  return view;
}

std::vector<Record> Record::records(Field field) const {
  PyObject* value = find(field);
  if (!PyTuple_Check(value)) wrong_type(field, "a tuple", value);
  std::vector<Record> all;
  all.reserve(PyTuple_Size(value));
  for (Py_ssize_t i = 0; i < PyTuple_Size(value); ++i) {
    all.emplace_back(PyTuple_GetItem(value, i), survey_);
  }
  return all;
}

int64_t Record::integer(Field field) const {
  PyObject* value = find(field);
  if (!is_number(value) || PyIndex_Check(value) == 0) wrong_type(field, "an int", value);
  return PyNumber_AsSsize_t(Owned(checked(PyNumber_Index(value))).get(), nullptr);  // saturates
}

double Record::real(Field field) const {
  PyObject* value = find(field);
  if (!PyFloat_CheckExact(value) && !is_number(value)) wrong_type(field, "a number", value);
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return number;
}

bool Record::flag(Field field) const {
  PyObject* value = find(field);
  if (PyBool_Check(value)) return value == Py_True;
  if (!is_number(value) || PyFloat_Check(value)) wrong_type(field, "a bool", value);
  return real(field) != 0;
}

std::string_view Record::text(Field field) const {
  PyObject* value = find(field);
  if (!PyUnicode_Check(value)) wrong_type(field, "a str", value);
  return text_of(value);
}

}  // namespace hopkern::binding
