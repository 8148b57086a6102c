// Turns statuses into Python exceptions, and C++ exceptions back into them.
#ifndef TREADLE_BINDING_ERRORS_H_
#define TREADLE_BINDING_ERRORS_H_

#include <nanobind/nanobind.h>

#include <exception>

#include "treadle/base.h"

namespace treadle::python {

namespace nb = nanobind;

// Made when the module is imported.
inline PyObject* unsupported_error = nullptr;

// The format is that of PyUnicode_FromFormat.
template <typename... Values>
[[noreturn]] void Raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

// What CPython's own messages call the type. The stable ABI hides its tp_name.
inline nb::str TypeName(nb::handle object) {
  const nb::handle type = object.type();
  nb::str name(type.attr("__name__"));
  if ((PyType_GetFlags(Py_TYPE(object.ptr())) & Py_TPFLAGS_HEAPTYPE) != 0) {
    return name;
  }
  const nb::str module(type.attr("__module__"));
  return module.equal(nb::str("builtins"))
             ? name
             : nb::str("{}.{}").format(module, name);
}

inline PyObject* ExceptionFor(treadle_status status) {
  switch (status) {
    case TREADLE_INVALID_ARGUMENT:
      return PyExc_ValueError;
    case TREADLE_INVALID_TYPE:
      return PyExc_TypeError;
    case TREADLE_UNSUPPORTED:
      return unsupported_error;
    case TREADLE_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

inline void Check(treadle_status status) {
  if (status != TREADLE_OK) {
    Raise(ExceptionFor(status), "%s", treadle_last_error());
  }
}

// Owns the result of a CPython function, or throws its error.
inline nb::object Own(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Unlike nanobind's call it counts no references, each of which is a call of a
// function under the stable ABI.
template <typename... Arguments>
nb::object Apply(nb::handle function, const Arguments&... arguments) {
  PyObject* const pointers[] = {nb::handle(arguments).ptr()...};
  return Own(PyObject_Vectorcall(function.ptr(), pointers, sizeof...(arguments),
                                 nullptr));
}

// Runs the body of a function that CPython calls directly.
template <typename Body>
PyObject* Guarded(Body body) noexcept {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace treadle::python

#endif  // TREADLE_BINDING_ERRORS_H_
