// The functions of the Python module. Each registers itself as the library loads.
#pragma once

#include <span>

#include "binding/record.h"

namespace hopkern::binding {

using Arguments = std::span<PyObject* const>;

// Turns the exception being handled into Python's.
PyObject* raise_in_python() noexcept;

using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
bool add_function(const char* name, FastCall function);

template <PyObject* (*kBody)(Arguments)>
PyObject* guarded(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) noexcept {
  try {
    return kBody({arguments, static_cast<size_t>(count)});
  } catch (const std::exception&) {
    return raise_in_python();
  }
}

// One call of an operator.
class Call {
 public:
  Call(std::string_view backend, PyObject* args, PyObject* outputs, bool outputs_are_new,
       const Survey& survey)
      : in(args, survey),
        out(outputs, survey),
        outputs_are_new(outputs_are_new),
        outputs_(outputs),
        backend_(backend) {}

  // Without outputs, Python asks only whether the inputs are right.
  [[nodiscard]] bool has_outputs() const { return outputs_ != Py_None; }

  // An output. One that Python left out is empty, so that a fault in the inputs is reported first.
  [[nodiscard]] Tensor output(Field field) const {
    return out.has(field) ? out.tensor(field) : Tensor{};
  }

  // Calls function(context, args...) without the GIL.
  template <class Function, class... Args>
  void run(Device device, Function function, const Args&... args) {
    const Context context = context_on(device);
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> unlocked(PyEval_SaveThread(),
                                                                            PyEval_RestoreThread);
    function(context, args...);
  }

  // Why no kernel covers the call. Empty if one ran.
  [[nodiscard]] const std::string& declined() const { return declined_; }

  const Record in;
  const Record out;
  const bool outputs_are_new;  // and hold whatever their memory did

 private:
  Context context_on(Device device);

  PyObject* outputs_;
  std::string_view backend_;
  std::string declined_;
};

// entry(back end's name, arguments, outputs or None, allocate, whether gradients are on) gives:
//   the outputs                 if a kernel ran
//   (the outputs, the reason)   if none covers the call
//   the survey's bits           if the tensors cannot go to a kernel
//   0                           if an output overlaps an input
// With None for the last, there is no survey. With None for `allocate`, it checks the inputs alone.
using Body = void (*)(Call&, const Record&);
PyObject* call_operator(Body body, Arguments arguments);

template <Body kBody>
PyObject* entry(Arguments arguments) {
  return call_operator(kBody, arguments);
}

}  // namespace hopkern::binding

// Begins a function of the module, whose body reads `arguments`.
#define HOPKERN_FUNCTION(name)                                                   \
  static PyObject* name##_body(Arguments arguments);                             \
  static const bool name##_is_added = add_function(#name, guarded<name##_body>); \
  static PyObject* name##_body([[maybe_unused]] Arguments arguments)

// Begins an operator's entry, whose body reads `in` and ends with call.run().
#define HOPKERN_OPERATOR(name)                                                          \
  static void name##_body(Call& call, const Record& in);                                \
  static const bool name##_is_added = add_function(#name, guarded<entry<name##_body>>); \
  static void name##_body(Call& call, const Record& in)
