// The type is written against CPython itself: a vectorcall costs a fraction of
// a bound function with a variable number of arguments.
#include "binding/operator.h"

#include <structmember.h>

#include <cstring>
#include <memory>
#include <utility>

#include "binding/call.h"

namespace treadle::python {
namespace {

struct Operator {
  PyObject base;
  vectorcallfunc vectorcall;
  const Signature* signature;
};

PyObject* explained = nullptr;

// While it is set, a call raises Explained instead of running.
thread_local bool explaining = false;

const Signature& SignatureOf(PyObject* self) {
  return *reinterpret_cast<Operator*>(self)->signature;
}

const char* ProviderOf(PyObject* object, const char* op) {
  if (object == Py_None) return nullptr;
  if (!PyUnicode_Check(object)) {
    Raise(PyExc_TypeError, "%s: provider is %R; expected a name or None", op,
          object);
  }
  Py_ssize_t length = 0;
  const char* name = PyUnicode_AsUTF8AndSize(object, &length);
  if (name == nullptr) throw nb::python_error();
  if (std::strlen(name) != static_cast<size_t>(length)) {
    Raise(PyExc_ValueError, "%s: provider is %R; expected a name", op, object);
  }
  return name;
}

std::optional<void*> StreamOf(PyObject* object, const char* op) {
  if (object == Py_None) return std::nullopt;
  uintptr_t handle = 0;
  if (!nb::try_cast(nb::handle(object), handle)) {
    Raise(PyExc_TypeError, "%s: stream is %R; expected a handle or None", op,
          object);
  }
  return reinterpret_cast<void*>(handle);
}

nb::object Invoke(const Signature& signature, PyObject* const* values,
                  size_t count, PyObject* keywords) {
  const size_t members = signature.members.size();
  if (count < members || count > members + 2) {
    Raise(PyExc_TypeError,
          "%s: got %zu arguments; expected %zu, then a provider and a stream",
          signature.name, count, members);
  }
  PyObject* provider = count > members ? values[members] : Py_None;
  PyObject* stream = count > members + 1 ? values[members + 1] : Py_None;
  const Py_ssize_t named = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
  for (Py_ssize_t i = 0; i < named; ++i) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, i);
    if (PyUnicode_CompareWithASCIIString(keyword, "provider") == 0) {
      provider = values[count + i];
    } else if (PyUnicode_CompareWithASCIIString(keyword, "stream") == 0) {
      stream = values[count + i];
    } else {
      Raise(PyExc_TypeError, "%s: got keyword %R; expected provider or stream",
            signature.name, keyword);
    }
  }
  const bool explains = explaining;
  Call call(signature, values, ProviderOf(provider, signature.name), explains);
  if (explains) {
    PyErr_SetObject(explained, call.Explain().ptr());
    throw nb::python_error();
  }
  call.Run(StreamOf(stream, signature.name));
  return nb::none();
}

PyObject* Vectorcall(PyObject* self, PyObject* const* values, size_t count,
                     PyObject* keywords) {
  return Guarded([&] {
    return Invoke(SignatureOf(self), values, PyVectorcall_NARGS(count),
                  keywords);
  });
}

PyObject* New(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  const char* name = nullptr;
  if (PyArg_ParseTuple(arguments, "s:Operator", &name) == 0) return nullptr;
  return Guarded([&] {
    auto signature = std::make_unique<Signature>(name);
    nb::object self = Own(PyType_GenericAlloc(type, 0));
    auto* op = reinterpret_cast<Operator*>(self.ptr());
    op->vectorcall = Vectorcall;
    op->signature = signature.release();
    return self;
  });
}

void Delete(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete &SignatureOf(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* Members(PyObject* self, void* /*closure*/) {
  static constexpr const char* kTypes[] = {"tensor", "list", "real", "integer",
                                           "flag"};
  return Guarded([&] {
    nb::list entries;
    for (const auto& member : SignatureOf(self).members) {
      entries.append(nb::make_tuple(member.argument.name, kTypes[member.type],
                                    member.is_optional,
                                    member.argument.is_written));
    }
    return nb::tuple(entries);
  });
}

}  // namespace

void BindOperator(nb::module_& module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Operator, vectorcall),
       READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"members", Members, nullptr, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {
      {Py_tp_new, reinterpret_cast<void*>(New)},
      {Py_tp_dealloc, reinterpret_cast<void*>(Delete)},
      {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
      {Py_tp_members, members},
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
