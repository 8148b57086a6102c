#include "binding/call.h"

#include <algorithm>
#include <cstring>

#include "treadle/device.h"

namespace treadle::python {
namespace {

// Below this many elements a CPU call is over before another thread could make
// use of the interpreter.
constexpr uint64_t kLongCall = 1 << 15;

[[noreturn]] void RaiseNotA(const char* expected, PyObject* object,
                            const Argument& argument) {
  const bool overflowed = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
  PyErr_Clear();
  if (overflowed) {
    Raise(PyExc_ValueError, "%s: %s is %R; expected %s of at most 64 bits",
          argument.op, argument.name, object, expected);
  }
  Raise(PyExc_TypeError, "%s: %s is of type %s; expected %s", argument.op,
        argument.name, TypeName(object).c_str(), expected);
}

double RealOf(PyObject* object, const Argument& argument) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) {
    RaiseNotA("a number", object, argument);
  }
  return value;
}

int64_t IntegerOf(PyObject* object, const Argument& argument) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) {
    RaiseNotA("an integer", object, argument);
  }
  return value;
}

int64_t FlagOf(PyObject* object, const Argument& argument) {
  if (object == Py_False) return 0;
  const int value = PyUnicode_Check(object) ? -1 : PyObject_IsTrue(object);
  if (value < 0) RaiseNotA("a bool", object, argument);
  return value;
}

void* PointerOf(nb::handle address) {
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(address));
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

}  // namespace

template <typename Value>
void Call::Store(size_t offset, Value value) {
  static_assert(sizeof(Value) == sizeof(uint64_t));
  std::memcpy(&args_[offset / sizeof(uint64_t)],
              static_cast<const void*>(&value), sizeof(uint64_t));
}

Call::Call(const Signature& signature, Values* values, bool takes_outlines)
    : signature_(signature), values_(*values), takes_outlines_(takes_outlines) {
  context_.provider =
      ProviderOf(values_[signature.provider()], signature.name());
  stream_ = StreamOf(values_[signature.stream()], signature.name());
  AllocateResults();
  const size_t args_size = treadle_operator_args_size(signature.op());
  std::memset(args_, 0, args_size);
  Store(0, args_size);
  for (size_t i = 0; i < signature.members().size(); ++i) {
    const auto& [argument, field] = signature.members()[i];
    switch (field->type) {
      case TREADLE_FIELD_TENSOR:
        if (values_[i] == Py_None && argument.is_written &&
            field->is_optional == 0)
          RequireAllocator(argument);
        Store(field->offset,
              TakeTensor(values_[i], argument, (fresh_members_ >> i & 1) != 0,
                         &slots_[i].view));
        break;
      case TREADLE_FIELD_TENSOR_LIST:
        Store(field->offset, TakeList(values_[i], argument));
        break;
      case TREADLE_FIELD_REAL:
        Store(field->offset, RealOf(values_[i], argument));
        break;
      case TREADLE_FIELD_INTEGER:
        Store(field->offset, IntegerOf(values_[i], argument));
        break;
      default:
        Store(field->offset, FlagOf(values_[i], argument));
    }
  }
}

void Call::AllocateResults() {
  nb::object* fresh = fresh_;
  for (const Signature::Result& result : signature_.results()) {
    if (values_[result.member] != Py_None) continue;
    Values sources;
    size_t count = 0;
    for (const size_t source : result.sources)
      sources[count++] = values_[source];
    *fresh = Own(PyObject_Vectorcall(result.allocate.ptr(), sources.data(),
                                     count, nullptr));
    values_[result.member] = (fresh++)->ptr();
    fresh_members_ |= uint64_t{1} << result.member;
  }
}

nb::object Call::Results() const {
  nb::object results = Own(PyTuple_New(std::ssize(signature_.results())));
  Py_ssize_t count = 0;
  for (const Signature::Result& result : signature_.results()) {
    NB_TUPLE_SET_ITEM(results.ptr(), count++,
                      Py_NewRef(values_[result.member]));
  }
  return results;
}

// The package leaves an output as None if it does not know the framework.
void Call::RequireAllocator(const Argument& output) const {
  if (first_ == nullptr || IsTorch(first_) ||
      nb::cast<bool>(ArrayHelper("can_allocate")(nb::handle(first_)))) {
    return;
  }
  Raise(PyExc_TypeError,
        "%s: cannot allocate %s beside a %s; expected it to be given, or a "
        "torch, NumPy or CuPy array",
        output.op, output.name, TypeName(first_).c_str());
}

const treadle_tensor* Call::TakeTensor(PyObject* object,
                                       const Argument& argument, bool is_fresh,
                                       treadle_tensor* view) {
  if (object == Py_None) return nullptr;
  new (view) treadle_tensor;
  if (takes_outlines_ && nb::isinstance<Outline>(object)) {
    *view = nb::cast<const Outline&>(nb::handle(object)).view();
  } else if (is_fresh && IsTorch(object)) {
    ViewFresh(object, argument, *torch_, &held_, view);
  } else {
    View(object, argument, torch_, &held_, view);
  }
  if (first_ == nullptr) {
    first_ = object;
    device_type_ = view->device_type;
    device_index_ = view->device_index;
  }
  uint64_t count = 1;
  for (int axis = 0; axis < view->rank; ++axis) count *= view->shape[axis];
  largest_ = std::max(largest_, count);
  return view;
}

const treadle_tensor* const* Call::TakeList(PyObject* object,
                                            const Argument& argument) {
  if (object == Py_None) return nullptr;
  if (!PyList_Check(object) && !PyTuple_Check(object)) {
    RaiseNotA("a list of tensors", object, argument);
  }
  List& list = lists_.emplace_back();
  list.objects = Own(PySequence_Tuple(object));
  list.is_written = argument.is_written;
  const size_t length = nb::len(list.objects);
  if (length != nb::len(lists_.front().objects)) {
    Raise(PyExc_ValueError,
          "%s: %s has %zu tensors; expected %zu, as in the lists before it",
          argument.op, argument.name, length, nb::len(lists_.front().objects));
  }
  Store(signature_.length_offset(), length);
  list.views.resize(length);
  // One more, so that an empty list is not taken for an absent one.
  list.pointers.resize(length + 1);
  for (size_t i = 0; i < length; ++i) {
    list.pointers[i] = TakeTensor(NB_TUPLE_GET_ITEM(list.objects.ptr(), i),
                                  argument, false, &list.views[i]);
  }
  return list.pointers.data();
}

template <typename Visit>
void Call::ForEachTensor(bool only_written, Visit visit) const {
  for (size_t i = 0; i < signature_.members().size(); ++i) {
    const auto& [argument, field] = signature_.members()[i];
    const bool overwrites =
        argument.is_written && (fresh_members_ >> i & 1) == 0;
    if (field->type == TREADLE_FIELD_TENSOR && values_[i] != Py_None &&
        field->is_host_copy == 0 && (overwrites || !only_written)) {
      visit(values_[i]);
    }
  }
  for (const List& list : lists_) {
    if (only_written && !list.is_written) continue;
    for (size_t i = 0; i < list.views.size(); ++i) {
      if (list.pointers[i] != nullptr) {
        visit(NB_TUPLE_GET_ITEM(list.objects.ptr(), i));
      }
    }
  }
}

void Call::SetThreadCount() {
  if (device_type_ == TREADLE_DEVICE_CPU && first_ != nullptr &&
      IsTorch(first_)) {
    context_.thread_count = torch_->ThreadCount();
  }
}

void Call::AdviseOutputs() const {
  for (size_t i = 0; i < signature_.members().size(); ++i) {
    const treadle_field& field = *signature_.members()[i].field;
    if (field.type == TREADLE_FIELD_TENSOR && field.is_written != 0 &&
        field.is_written_in_part == 0 && values_[i] != Py_None &&
        slots_[i].view.device_type == TREADLE_DEVICE_CPU) {
      AdviseHugePages(slots_[i].view);
    }
  }
}

void* Call::CurrentStream() const {
  if (device_type_ == TREADLE_DEVICE_ASCEND) {
    nb::list tensors;
    ForEachTensor(false, [&](nb::handle tensor) { tensors.append(tensor); });
    return PointerOf(ArrayHelper("npu_stream")(signature_.name(), tensors));
  }
  if (!IsTorch(first_) || torch_->exchange() == nullptr) {
    return PointerOf(ArrayHelper("cuda_stream")(nb::handle(first_)));
  }
  void* stream = nullptr;
  if (torch_->exchange()->current_work_stream(kDLCUDA, device_index_,
                                              &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

void* Call::AllocateWorkspace(size_t size) {
  const Argument argument{signature_.name(), "the workspace", true};
  if (!stream_ && torch_ != nullptr && torch_->IsPlain(first_)) {
    workspace_ = torch_->AllocateBytes(first_, size);
  }
  if (!workspace_.is_valid()) {
    const nb::object handle =
        stream_ ? nb::cast(reinterpret_cast<uintptr_t>(*stream_)) : nb::none();
    workspace_ = ArrayHelper("workspace")(signature_.name(), nb::handle(first_),
                                          size, handle);
  }
  treadle_tensor view;
  if (IsTorch(workspace_.ptr())) {
    ViewFresh(workspace_.ptr(), argument, *torch_, &held_, &view);
  } else {
    View(workspace_.ptr(), argument, torch_, &held_, &view);
  }
  if (device_type_ == TREADLE_DEVICE_CPU) AdviseHugePages(view);
  return view.data;
}

// No exception may cross the C ABI, so Run throws it afterwards.
void* Call::AllocateForCore(void* call, size_t size) noexcept {
  auto* self = static_cast<Call*>(call);
  const nb::gil_scoped_acquire acquire;
  try {
    return self->AllocateWorkspace(size);
  } catch (...) {
    self->workspace_error_ = std::current_exception();
    return nullptr;
  }
}

treadle_status Call::Launch() {
  std::optional<nb::gil_scoped_release> release;
  // A launch waits too, when the device's queue is full.
  if (device_type_ != TREADLE_DEVICE_CPU || largest_ >= kLongCall ||
      !lists_.empty()) {
    release.emplace();
  }
  return treadle_call_allocating(signature_.op(), &context_, args_,
                                 AllocateForCore, this);
}

// Autograd tells by the version that a tensor it saved has been overwritten.
void Call::IncrementVersions() const {
  Py_ssize_t count = 0;
  ForEachTensor(true, [&](PyObject* tensor) { count += IsTorch(tensor); });
  if (count == 0) return;
  const nb::object tensors = Own(PyTuple_New(count));
  count = 0;
  ForEachTensor(true, [&](PyObject* tensor) {
    if (IsTorch(tensor)) {
      NB_TUPLE_SET_ITEM(tensors.ptr(), count++, Py_NewRef(tensor));
    }
  });
  torch_->IncrementVersions(tensors);
}

void Call::Run() {
  SetThreadCount();
  if (device_type_ == TREADLE_DEVICE_CPU && largest_ >= kLongCall)
    AdviseOutputs();
  // Reading torch_npu's stream drains its queue, which a given stream needs
  // too.
  if (device_type_ == TREADLE_DEVICE_ASCEND ||
      (device_type_ == TREADLE_DEVICE_CUDA && !stream_)) {
    context_.stream = CurrentStream();
  }
  if (stream_) context_.stream = *stream_;
  const treadle_status status = Launch();
  if (workspace_error_) std::rethrow_exception(workspace_error_);
  Check(status);
  IncrementVersions();
}

void Call::CheckOnly() {
  SetThreadCount();
  size_t size = 0;
  Check(treadle_workspace_size(signature_.op(), &context_, args_, &size));
}

nb::object Call::Explain() {
  const nb::list reports;
  SetThreadCount();
  Check(treadle_explain(signature_.op(), &context_, args_, AppendReport,
                        reports.ptr()));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::make_tuple(signature_.name(),
                        treadle_device_type_name(device_type_), reports);
}

void AppendReport(void* list, const treadle_provider_report* report) {
  if (PyErr_Occurred() != nullptr) return;
  const nb::object entry = nb::steal(Py_BuildValue(
      "sssss", report->provider, treadle_kind_name(report->kind),
      report->vendor, treadle_verdict_name(report->verdict), report->reason));
  if (entry.is_valid()) {
    PyList_Append(static_cast<PyObject*>(list), entry.ptr());
  }
}

}  // namespace treadle::python
