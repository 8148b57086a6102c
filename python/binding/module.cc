// treadle._native: the C ABI, as the package's Python uses it.
#include <array>
#include <cstdint>
#include <cstring>

#include "binding/allocate.h"
#include "binding/call.h"
#include "binding/operator.h"
#include "binding/tensor.h"
#include "binding/torch.h"
#include "treadle/treadle.h"

namespace treadle::python {
namespace {

PyObject* RouteOf(PyObject* /*module*/, PyObject* const* values,
                  Py_ssize_t count) {
  return Guarded([&] {
    const Torch* torch = Torch::Find();
    const Route route =
        torch != nullptr ? torch->RouteOf({values, static_cast<size_t>(count)})
                         : Route::kDirect;
    return Own(PyLong_FromLong(static_cast<int>(route)));
  });
}

bool IsAutocasting() {
  const Torch* torch = Torch::Find();
  return torch != nullptr && torch->IsAutocasting();
}

// C would stop reading at a null character, and take the rest for granted.
const char* TextOf(const nb::str& text) {
  Py_ssize_t length = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &length);
  if (data == nullptr) throw nb::python_error();
  if (std::strlen(data) != static_cast<size_t>(length)) {
    Raise(PyExc_ValueError, "%R holds a null character", text.ptr());
  }
  return data;
}

nb::list OperatorNames() {
  nb::list names;
  for (size_t i = 0; const auto* op = treadle_operator_at(i); ++i) {
    names.append(treadle_operator_name(op));
  }
  return names;
}

nb::list DeviceTypes() {
  nb::list names;
  for (int32_t i = 0; const char* name = treadle_device_type_name(i); ++i) {
    names.append(name);
  }
  return names;
}

nb::list DescribeDevices(int32_t device_type) {
  int32_t count = 0;
  Check(treadle_device_count(device_type, &count));
  nb::list descriptions;
  for (int32_t index = 0; index < count; ++index) {
    std::array<char, 512> text{};
    Check(
        treadle_device_describe(device_type, index, text.data(), text.size()));
    descriptions.append(text.data());
  }
  return descriptions;
}

nb::list Providers(const nb::str& name, int32_t device_type) {
  const treadle_operator* op = treadle_operator_find(TextOf(name));
  if (op == nullptr) Check(TREADLE_INVALID_ARGUMENT);
  nb::list reports;
  Check(
      treadle_providers(op, nullptr, device_type, AppendReport, reports.ptr()));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return reports;
}

void AddCount(void* counts, const char* op, int32_t device_type,
              const char* provider, uint64_t calls) {
  if (PyErr_Occurred() != nullptr) return;
  const nb::object key = nb::steal(Py_BuildValue(
      "sss", op, treadle_device_type_name(device_type), provider));
  const nb::object value = nb::steal(PyLong_FromUnsignedLongLong(calls));
  if (key.is_valid() && value.is_valid()) {
    PyDict_SetItem(static_cast<PyObject*>(counts), key.ptr(), value.ptr());
  }
}

nb::dict CallCounts() {
  nb::dict counts;
  Check(treadle_call_counts(AddCount, counts.ptr()));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return counts;
}

// Python holds a policy as its address, and no policy as 0.
uintptr_t HandleOf(const treadle_policy* policy) {
  return reinterpret_cast<uintptr_t>(policy);
}

const treadle_policy* PolicyOf(uintptr_t handle) {
  return reinterpret_cast<const treadle_policy*>(handle);
}

uintptr_t GetPolicy(const nb::str& prefer, const nb::str& per_op,
                    const nb::str& allow_vendors, const nb::str& deny_vendors,
                    bool strict, bool batch_invariant) {
  const treadle_policy_options options{
      .prefer = TextOf(prefer),
      .per_op = TextOf(per_op),
      .allow_vendors = TextOf(allow_vendors),
      .deny_vendors = TextOf(deny_vendors),
      .strict = strict ? 1 : 0,
      .batch_invariant = batch_invariant ? 1 : 0};
  const treadle_policy* policy = nullptr;
  Check(treadle_policy_get(&options, &policy));
  return HandleOf(policy);
}

// That of the policy in force, or 0 if it is not batch invariant.
uintptr_t PolicyForGradients() {
  const treadle_policy* policy = nullptr;
  Check(treadle_policy_in_force(&policy));
  const treadle_policy* const relaxed = treadle_policy_for_gradients(policy);
  return relaxed == policy ? 0 : HandleOf(relaxed);
}

void Bind(nb::module_& module) {
  // Objects that the module keeps for good are not leaks.
  nb::set_leak_warnings(false);
  unsupported_error =
      Own(PyErr_NewExceptionWithDoc(
              "treadle.UnsupportedError",
              "The call is valid, but no provider that may run it serves it.",
              PyExc_RuntimeError, nullptr))
          .release()
          .ptr();
  module.attr("UnsupportedError") = nb::handle(unsupported_error);
  module.attr("version") = treadle_version();

  static PyMethodDef functions[] = {
      {"route",
       reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(RouteOf)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) {
    throw nb::python_error();
  }
  module.attr("DIRECT") = static_cast<int>(Route::kDirect);
  module.attr("AUTOGRAD") = static_cast<int>(Route::kAutograd);
  module.def("is_autocasting", IsAutocasting);
  const auto dtype = nb::arg("dtype").none() = nb::none();
  module.def("empty_like", EmptyLike, nb::arg().none(), dtype);
  module.def("empty_for_linear", EmptyForLinear, nb::arg().none(),
             nb::arg().none(), dtype);
  module.def("empty_if_untraced", EmptyIfUntraced, nb::arg(), nb::arg(),
             nb::arg().none());
  module.def("empty_per_row", EmptyPerRow, nb::arg().none());
  module.def("empty_for_attention", EmptyForAttention, nb::arg().none(),
             nb::arg().none(), dtype);
  module.def("empty_per_head", EmptyPerHead, nb::arg().none());

  BindOperator(module);
  nb::class_<Outline>(module, "Outline")
      .def(nb::init<const nb::tuple&, int32_t, int32_t>());

  module.def("operator_names", OperatorNames);
  module.def("device_types", DeviceTypes);
  module.def("describe_devices", DescribeDevices);
  module.def("providers", Providers);
  module.def("call_counts", CallCounts);
  module.def("reset_call_counts", treadle_reset_call_counts);
  module.def("get_policy", GetPolicy);
  module.def("policy_for_gradients", PolicyForGradients);
  module.def("set_policy",
             [](uintptr_t handle) { treadle_set_policy(PolicyOf(handle)); });
  module.def("set_thread_policy", [](uintptr_t handle) {
    return HandleOf(treadle_set_thread_policy(PolicyOf(handle)));
  });
  module.def("load_plugin", [](const nb::str& path) {
    Check(treadle_load_plugin(TextOf(path)));
  });
}

}  // namespace
}  // namespace treadle::python

NB_MODULE(_native, module) { treadle::python::Bind(module); }
