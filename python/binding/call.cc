#include "binding/call.h"

#include <algorithm>
#include <cstring>
#include <string_view>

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
        argument.name, Py_TYPE(object)->tp_name, expected);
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

}  // namespace

Signature::Signature(const char* name) : op(treadle_operator_find(name)) {
  if (op == nullptr) Check(TREADLE_INVALID_ARGUMENT);
  this->name = treadle_operator_name(op);
  args_size = treadle_operator_args_size(op);
  if (args_size > (kMaxMembers + 1) * sizeof(uint64_t)) {
    Raise(PyExc_RuntimeError, "%s has too many arguments", name);
  }
  for (size_t i = 0; const auto* field = treadle_operator_field(op, i); ++i) {
    if (field->type == TREADLE_FIELD_LIST_LENGTH) {
      length_offset = field->offset;
      continue;
    }
    const bool is_written = field->is_written != 0;
    members.push_back(
        {{this->name, field->name, is_written},
         field->offset,
         field->type,
         field->is_optional != 0,
         is_written && !std::string_view(field->name).ends_with("_cache")});
  }
}

template <typename Value>
void Call::Store(size_t offset, Value value) {
  static_assert(sizeof(Value) == sizeof(uint64_t));
  std::memcpy(&args_[offset / sizeof(uint64_t)],
              static_cast<const void*>(&value), sizeof(uint64_t));
}

Call::Call(const Signature& signature, PyObject* const* values,
           const char* provider, bool takes_outlines)
    : signature_(signature), values_(values), takes_outlines_(takes_outlines) {
  context_.provider = provider;
  std::memset(args_, 0, signature.args_size);
  Store(0, signature.args_size);
  for (size_t i = 0; i < signature.members.size(); ++i) {
    const Signature::Member& member = signature.members[i];
    const Argument& argument = member.argument;
    switch (member.type) {
      case TREADLE_FIELD_TENSOR:
        if (values[i] == Py_None && argument.is_written && !member.is_optional)
          RequireAllocator(argument);
        Store(member.offset, TakeTensor(values[i], argument, &slots_[i].view));
        break;
      case TREADLE_FIELD_TENSOR_LIST:
        Store(member.offset, TakeList(values[i], argument));
        break;
      case TREADLE_FIELD_REAL:
        Store(member.offset, RealOf(values[i], argument));
        break;
      case TREADLE_FIELD_INTEGER:
        Store(member.offset, IntegerOf(values[i], argument));
        break;
      default:
        Store(member.offset, FlagOf(values[i], argument));
    }
  }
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
        output.op, output.name, Py_TYPE(first_)->tp_name);
}

const treadle_tensor* Call::TakeTensor(PyObject* object,
                                       const Argument& argument,
                                       treadle_tensor* view) {
  if (object == Py_None) return nullptr;
  new (view) treadle_tensor;
  if (takes_outlines_ && nb::isinstance<Outline>(object)) {
    *view = nb::cast<const Outline&>(nb::handle(object)).view();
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
  Store(signature_.length_offset, length);
  list.views.resize(length);
  // One more, so that an empty list is not taken for an absent one.
  list.pointers.resize(length + 1);
  for (size_t i = 0; i < length; ++i) {
    list.pointers[i] = TakeTensor(PyTuple_GET_ITEM(list.objects.ptr(), i),
                                  argument, &list.views[i]);
  }
  return list.pointers.data();
}

template <typename Visit>
void Call::ForEachTensor(bool only_written, Visit visit) const {
  for (size_t i = 0; i < signature_.members.size(); ++i) {
    const Signature::Member& member = signature_.members[i];
    if (member.type == TREADLE_FIELD_TENSOR && values_[i] != Py_None &&
        (member.argument.is_written || !only_written)) {
      visit(values_[i]);
    }
  }
  for (const List& list : lists_) {
    if (only_written && !list.is_written) continue;
    for (size_t i = 0; i < list.views.size(); ++i) {
      if (list.pointers[i] != nullptr) {
        visit(PyTuple_GET_ITEM(list.objects.ptr(), i));
      }
    }
  }
}

void Call::PrepareCpu() {
  if (first_ != nullptr && IsTorch(first_)) {
    context_.thread_count = torch_->ThreadCount();
  }
  if (largest_ < kLongCall) return;
  for (size_t i = 0; i < signature_.members.size(); ++i) {
    const Signature::Member& member = signature_.members[i];
    if (member.type == TREADLE_FIELD_TENSOR && member.is_filled &&
        values_[i] != Py_None &&
        slots_[i].view.device_type == TREADLE_DEVICE_CPU) {
      AdviseHugePages(slots_[i].view);
    }
  }
}

void* Call::CurrentStream() const {
  if (device_type_ == TREADLE_DEVICE_ASCEND) {
    nb::list tensors;
    ForEachTensor(false, [&](nb::handle tensor) { tensors.append(tensor); });
    return PointerOf(ArrayHelper("npu_stream")(signature_.name, tensors));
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

void Call::TakeWorkspace(std::optional<void*> stream) {
  size_t size = 0;
  Check(treadle_workspace_size(signature_.op, &context_, args_, &size));
  const nb::object handle =
      stream ? nb::cast(reinterpret_cast<uintptr_t>(*stream)) : nb::none();
  const nb::object workspace = ArrayHelper("workspace")(
      signature_.name, nb::handle(first_), size, handle);
  held_.push_back(workspace);
  treadle_tensor view;
  View(workspace.ptr(), {signature_.name, "the workspace", true}, torch_,
       &held_, &view);
  if (device_type_ == TREADLE_DEVICE_CPU) AdviseHugePages(view);
  context_.workspace = view.data;
  context_.workspace_size = size;
}

treadle_status Call::Launch() {
  if (device_type_ == TREADLE_DEVICE_CPU && largest_ < kLongCall &&
      lists_.empty()) {
    return treadle_call(signature_.op, &context_, args_);
  }
  // A launch waits too, when the device's queue is full.
  const nb::gil_scoped_release release;
  return treadle_call(signature_.op, &context_, args_);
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
      PyTuple_SET_ITEM(tensors.ptr(), count++, Py_NewRef(tensor));
    }
  });
  torch_->IncrementVersions(tensors);
}

void Call::Run(std::optional<void*> stream) {
  if (device_type_ == TREADLE_DEVICE_CPU) PrepareCpu();
  // Another thread may change the policy, and with it the size, in between.
  constexpr int kMostAttempts = 64;
  treadle_status status = TREADLE_OK;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (attempt > 0) TakeWorkspace(stream);
    // Reading torch_npu's stream drains its queue, so it comes last and always.
    if (device_type_ == TREADLE_DEVICE_ASCEND ||
        (device_type_ == TREADLE_DEVICE_CUDA && !stream)) {
      context_.stream = CurrentStream();
    }
    if (stream) context_.stream = *stream;
    status = Launch();
    if (status != TREADLE_WORKSPACE_TOO_SMALL) break;
  }
  Check(status);
  IncrementVersions();
}

nb::object Call::Explain() {
  const nb::list reports;
  if (first_ != nullptr && IsTorch(first_)) {
    context_.thread_count = torch_->ThreadCount();
  }
  Check(treadle_explain(signature_.op, &context_, args_, AppendReport,
                        reports.ptr()));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::make_tuple(signature_.name, treadle_device_type_name(device_type_),
                        reports);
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
