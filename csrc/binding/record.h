// Reads a call's arguments by name, from a named tuple or a dict.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "binding/survey.h"

namespace hopkern::binding {

// A field's name, and what an error calls it if that differs.
struct Field {
  Field(const char* name) : name(name), label(name) {}
  Field(const char* name, const char* label) : name(name), label(label) {}

  std::string_view name;
  const char* label;
};

// A value of a wrong Python type is a TypeError.
class Record {
 public:
  Record(PyObject* object, const Survey& survey);

  [[nodiscard]] Tensor tensor(Field field) const;
  [[nodiscard]] int64_t integer(Field field) const;
  [[nodiscard]] double real(Field field) const;
  [[nodiscard]] bool flag(Field field) const;
  [[nodiscard]] std::string_view text(Field field) const;
  [[nodiscard]] Record record(Field field) const { return {find(field), survey_}; }
  [[nodiscard]] std::vector<Record> records(Field field) const;  // from a plain tuple
  [[nodiscard]] PyObject* object(Field field) const { return find(field); }

  // False for None, and for a key that a dict lacks.
  [[nodiscard]] bool has(Field field) const { return find(field) != Py_None; }

  [[nodiscard]] std::optional<Tensor> optional_tensor(Field field) const {
    return has(field) ? std::optional(tensor(field)) : std::nullopt;
  }
  [[nodiscard]] std::optional<int64_t> optional_integer(Field field) const {
    return has(field) ? std::optional(integer(field)) : std::nullopt;
  }
  [[nodiscard]] std::optional<double> optional_real(Field field) const {
    return has(field) ? std::optional(real(field)) : std::nullopt;
  }

 private:
  [[nodiscard]] PyObject* find(Field field) const;

  PyObject* object_;
  const Survey& survey_;
  const std::vector<std::string>* names_ = nullptr;  // of a named tuple's fields
  mutable size_t last_ = 0;                          // fields are mostly read in order
};

std::string_view text_of(PyObject* string);

}  // namespace hopkern::binding
