#include "binding/entry.h"

#include "hopkern/error.h"

namespace hopkern::binding {
namespace {

std::vector<PyMethodDef>& functions() {
  static std::vector<PyMethodDef> all(1);  // an empty one ends the list
  return all;
}

Arguments four(Arguments arguments) {
  if (arguments.size() != 4) throw TypeError("an operator's entry takes four arguments");
  return arguments;
}

}  // namespace

PyObject* raise_in_python() noexcept {
  try {
    throw;
  } catch (const PythonError&) {
    return nullptr;
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const OutOfMemory& error) {
    PyErr_SetString(torch.out_of_memory, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

bool add_function(const char* name, FastCall function) {
  const auto erased = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  functions().insert(functions().begin(), {name, erased, METH_FASTCALL, nullptr});
  return true;
}

Call::Call(Arguments arguments)
    : in(four(arguments)[1]),
      out(arguments[2]),
      outputs_are_new(arguments[3] == Py_True),
      outputs_(arguments[2]),
      backend_(text_of(arguments[0])) {}

Context Call::context_on(Device device) {
  Context context = context_for(device);
  context.check_only = backend_ == "reference";
  if (backend_ == "hopper") context.backend = Backend::kHopper;
  if (backend_ == "cpu") context.backend = Backend::kCpu;
  context.declined = &declined_;
  return context;
}

PyObject* Call::result() const {
  return declined_.empty() ? Py_NewRef(Py_None) : PyUnicode_FromString(declined_.c_str());
}

PyMODINIT_FUNC PyInit_binding() {
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "binding", nullptr, -1, functions().data()};
  try {
    import_pytorch();
  } catch (const std::exception&) {
    return raise_in_python();
  }
  return PyModule_Create(&module);
}

}  // namespace hopkern::binding
