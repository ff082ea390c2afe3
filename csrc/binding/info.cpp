// Facts about the build. A device is a GPU's index, or None for the CPU.
#include "hopkern/info.h"
#include "binding/entry.h"
#include "gpu/launched.h"

namespace hopkern::binding {
namespace {

Device device_of(Arguments arguments) {
  if (arguments.empty() || arguments[0] == Py_None) return {};
  return {DeviceType::kCuda, static_cast<int>(PyLong_AsLong(arguments[0]))};
}

template <class Item, class Convert>
PyObject* list_of(const std::vector<Item>& items, Convert convert) {
  Owned list(checked(PyList_New(0)));
  for (const Item& item : items) PyList_Append(list.get(), Owned(checked(convert(item))).get());
  return list.release();
}

}  // namespace

HOPKERN_FUNCTION(build_info) {
  const auto [version, compiler, cuda] = build_info();
  return Py_BuildValue("sss", version.c_str(), compiler.c_str(), cuda.c_str());
}

HOPKERN_FUNCTION(cpu_isa) { return PyUnicode_FromString(cpu_isa().c_str()); }

HOPKERN_FUNCTION(hopper_obstacle) {
  return PyUnicode_FromString(hopper_obstacle(device_of(arguments)).c_str());
}

HOPKERN_FUNCTION(kernel_info) {
  return list_of(kernel_info(device_of(arguments)), [](const KernelInfo& kernel) {
    return Py_BuildValue("siii", kernel.name.c_str(), kernel.registers, kernel.shared_bytes,
                         kernel.spill_bytes);
  });
}

HOPKERN_FUNCTION(launched_kernels) {
  return list_of(gpu::launched_kernels(device_of(arguments)),
                 [](const std::string& name) { return PyUnicode_FromString(name.c_str()); });
}

}  // namespace hopkern::binding
