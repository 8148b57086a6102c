#include "binding/signature.h"

#include <cstring>
#include <utility>

namespace treadle::python {
namespace {

template <typename Value>
Value Read(const void* args, const treadle_field& field) {
  Value value;
  std::memcpy(&value, static_cast<const char*>(args) + field.offset,
              sizeof(value));
  return value;
}

nb::object DefaultIn(const void* args, const treadle_field& field) {
  switch (field.type) {
    case TREADLE_FIELD_REAL:
      return nb::float_(Read<double>(args, field));
    case TREADLE_FIELD_INTEGER:
      return nb::int_(Read<int64_t>(args, field));
    case TREADLE_FIELD_FLAG:
      return nb::bool_(Read<int64_t>(args, field) != 0);
    default:
      return nb::none();
  }
}

}  // namespace

Signature::Signature(const char* name, nb::handle results)
    : op_(treadle_operator_find(name)) {
  if (op_ == nullptr) Check(TREADLE_INVALID_ARGUMENT);
  name_ = treadle_operator_name(op_);
  if (treadle_operator_args_size(op_) > (kMaxMembers + 1) * sizeof(uint64_t)) {
    Raise(PyExc_RuntimeError, "%s has too many arguments", name_);
  }
  const void* defaults = treadle_operator_default_args(op_);
  for (size_t i = 0; const auto* field = treadle_operator_field(op_, i); ++i) {
    if (field->type == TREADLE_FIELD_LIST_LENGTH) {
      length_offset_ = field->offset;
      continue;
    }
    members_.push_back({{name_, field->name, field->is_written != 0}, field});
    const size_t index =
        AddParameter(nb::str(field->name), DefaultIn(defaults, *field));
    if (field->is_appended == 0) positional_.push_back(index);
  }
  positional_.push_back(AddParameter(nb::str("provider"), nb::none()));
  positional_.push_back(AddParameter(nb::str("stream"), nb::none()));

  for (const nb::handle entry : results) {
    const nb::object member = entry[0];
    Result& result =
        results_.emplace_back(Result{IndexOf(member.ptr()), entry[1], {}});
    if (result.member >= members_.size() ||
        members_[result.member].field->type != TREADLE_FIELD_TENSOR ||
        !members_[result.member].argument.is_written) {
      Raise(PyExc_TypeError, "%s: %S is not an output", name_, member.ptr());
    }
    for (const nb::handle source : entry[2]) {
      const size_t index = Find(source.ptr());
      result.sources.push_back(
          index < names_.size() ? index : AddParameter(source, nb::none()));
    }
    if (results_.size() > kMaxResults ||
        result.sources.size() > kMaxParameters) {
      Raise(PyExc_RuntimeError, "%s has too many results or sources", name_);
    }
  }
}

size_t Signature::AddParameter(nb::handle name, nb::object fallback) {
  if (names_.size() == kMaxParameters) {
    Raise(PyExc_RuntimeError, "%s has too many parameters", name_);
  }
  names_.push_back(Own(PyUnicode_InternFromString(nb::str(name).c_str())));
  defaults_.push_back(std::move(fallback));
  return names_.size() - 1;
}

// Returns the count of parameters for an unknown name.
size_t Signature::Find(PyObject* name) const {
  // A name from source code is interned, and so is the very same object.
  for (size_t i = 0; i < names_.size(); ++i) {
    if (names_[i].ptr() == name) return i;
  }
  size_t i = 0;
  while (i < names_.size() && !names_[i].equal(nb::handle(name))) ++i;
  return i;
}

size_t Signature::IndexOf(PyObject* name) const {
  const size_t index = Find(name);
  if (index == names_.size()) {
    Raise(PyExc_TypeError,
          "%s: got keyword %R; expected one of its members, provider or stream",
          name_, name);
  }
  return index;
}

void Signature::SetDefaults(Values* values) const {
  for (size_t i = 0; i < defaults_.size(); ++i)
    (*values)[i] = defaults_[i].ptr();
}

void Signature::Bind(PyObject* const* arguments, size_t count,
                     PyObject* keywords, Values* values) const {
  if (count > positional_.size()) {
    Raise(PyExc_TypeError,
          "%s: got %zu arguments; expected up to %zu, then a provider and a "
          "stream",
          name_, count, positional_.size() - 2);
  }
  SetDefaults(values);
  for (size_t i = 0; i < count; ++i) (*values)[positional_[i]] = arguments[i];
  const Py_ssize_t named =
      keywords != nullptr ? NB_TUPLE_GET_SIZE(keywords) : 0;
  for (Py_ssize_t i = 0; i < named; ++i) {
    (*values)[IndexOf(NB_TUPLE_GET_ITEM(keywords, i))] = arguments[count + i];
  }
}

void Signature::Bind(PyObject* dict, Values* values) const {
  if (!PyDict_CheckExact(dict)) {
    Raise(PyExc_TypeError, "%s: the arguments are a %s; expected a dict", name_,
          TypeName(dict).c_str());
  }
  SetDefaults(values);
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value) != 0;) {
    (*values)[IndexOf(name)] = value;
  }
}

}  // namespace treadle::python
