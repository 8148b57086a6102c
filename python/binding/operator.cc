// The type is written against CPython itself: a vectorcall costs a fraction of
// a bound function with a variable number of arguments.
#include "binding/operator.h"

#include <structmember.h>

#include <memory>
#include <utility>

#include "binding/call.h"

namespace treadle::python {
namespace {

struct Operator {
  PyObject base;
  vectorcallfunc vectorcall;
  const Signature* signature;
  // Null, or what takes a call that autograd or the dispatcher must see.
  PyObject* through_torch;
};

PyObject* explained = nullptr;

// While it is set, a call raises Explained instead of running.
thread_local bool explaining = false;

const Signature& SignatureOf(PyObject* self) {
  return *reinterpret_cast<Operator*>(self)->signature;
}

nb::object Invoke(const Signature& signature, Values* values) {
  const bool explains = explaining;
  Call call(signature, values, explains);
  if (explains) {
    PyErr_SetObject(explained, call.Explain().ptr());
    throw nb::python_error();
  }
  call.Run();
  return call.Results();
}

bool IsDirect(const Signature& signature, const Values& values) {
  const Torch* torch = Torch::Find();
  return torch == nullptr ||
         torch->RouteOf({values.data(), signature.members().size()}) ==
             Route::kDirect;
}

PyObject* Vectorcall(PyObject* self, PyObject* const* arguments, size_t count,
                     PyObject* keywords) {
  return Guarded([&] {
    const Signature& signature = SignatureOf(self);
    Values values;
    signature.Bind(arguments, PyVectorcall_NARGS(count), keywords, &values);
    PyObject* through_torch = reinterpret_cast<Operator*>(self)->through_torch;
    if (through_torch == nullptr || IsDirect(signature, values)) {
      return Invoke(signature, &values);
    }
    return Own(PyObject_Vectorcall(through_torch, arguments, count, keywords));
  });
}

PyObject* Run(PyObject* self, PyObject* dict) {
  return Guarded([&] {
    Values values;
    SignatureOf(self).Bind(dict, &values);
    return Invoke(SignatureOf(self), &values);
  });
}

PyObject* CheckOnly(PyObject* self, PyObject* dict) {
  return Guarded([&] {
    Values values;
    SignatureOf(self).Bind(dict, &values);
    Call(SignatureOf(self), &values, false).CheckOnly();
    return nb::none();
  });
}

PyObject* New(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  const char* name = nullptr;
  PyObject* results = nullptr;
  PyObject* through_torch = nullptr;
  if (PyArg_ParseTuple(arguments, "s|OO:Operator", &name, &results,
                       &through_torch) == 0)
    return nullptr;
  return Guarded([&] {
    auto signature = std::make_unique<Signature>(
        name,
        results != nullptr ? nb::borrow(results) : nb::object(nb::tuple()));
    nb::object self = Own(PyType_GenericAlloc(type, 0));
    auto* op = reinterpret_cast<Operator*>(self.ptr());
    op->vectorcall = Vectorcall;
    op->signature = signature.release();
    op->through_torch =
        through_torch == Py_None ? nullptr : Py_XNewRef(through_torch);
    return self;
  });
}

void Delete(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete &SignatureOf(self);
  Py_XDECREF(reinterpret_cast<Operator*>(self)->through_torch);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* Members(PyObject* self, void* /*closure*/) {
  static constexpr const char* kTypes[] = {"tensor", "list", "real", "integer",
                                           "flag"};
  return Guarded([&] {
    nb::list entries;
    for (const auto& [argument, field] : SignatureOf(self).members()) {
      entries.append(nb::make_tuple(argument.name, kTypes[field->type],
                                    field->is_optional != 0,
                                    argument.is_written));
    }
    return nb::tuple(entries);
  });
}

PyObject* Defaults(PyObject* self, void* /*closure*/) {
  return Guarded([&] {
    const Signature& signature = SignatureOf(self);
    nb::dict defaults;
    for (size_t i = 0; i < signature.members().size(); ++i) {
      defaults[signature.members()[i].argument.name] = signature.DefaultOf(i);
    }
    return defaults;
  });
}

// The names of the members that have the flag.
template <int64_t treadle_field::* kFlag>
PyObject* MembersThat(PyObject* self, void* /*closure*/) {
  return Guarded([&] {
    nb::list names;
    for (const auto& [argument, field] : SignatureOf(self).members()) {
      if (field->*kFlag != 0) names.append(argument.name);
    }
    return nb::tuple(names);
  });
}

}  // namespace

void BindOperator(nb::module_& module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Operator, vectorcall),
       READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"members", Members, nullptr, nullptr, nullptr},
      {"defaults", Defaults, nullptr, nullptr, nullptr},
      {"appended", MembersThat<&treadle_field::is_appended>, nullptr, nullptr,
       nullptr},
      {"host_copies", MembersThat<&treadle_field::is_host_copy>, nullptr,
       nullptr, nullptr},
      {}};
  static PyMethodDef methods[] = {
      {"run", Run, METH_O, nullptr}, {"check", CheckOnly, METH_O, nullptr}, {}};
  static PyType_Slot slots[] = {
      {Py_tp_new, reinterpret_cast<void*>(New)},
      {Py_tp_dealloc, reinterpret_cast<void*>(Delete)},
      {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
      {Py_tp_members, members},
      {Py_tp_methods, methods},
      {Py_tp_getset, properties},
      {}};
  static PyType_Spec spec = {"treadle._native.Operator", sizeof(Operator), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_IMMUTABLETYPE,
                             slots};
  module.attr("Operator") = Own(PyType_FromSpec(&spec));

  // Not an Exception, so that a caller's fallback does not swallow it.
  explained = Own(PyErr_NewException("treadle._native.Explained",
                                     PyExc_BaseException, nullptr))
                  .release()
                  .ptr();
  module.attr("Explained") = nb::handle(explained);
  module.def("set_explaining",
             [](bool value) { return std::exchange(explaining, value); });
}

}  // namespace treadle::python
