#include "binding/torch.h"

namespace treadle::python {
namespace {

nb::object Interned(const char* text) {
  return Own(PyUnicode_InternFromString(text));
}

bool IsTrue(PyObject* result) { return Own(result).ptr() == Py_True; }

int64_t Count(const nb::object& function) {
  return PyLong_AsLongLong(Own(PyObject_CallNoArgs(function.ptr())).ptr());
}

nb::object Optional(nb::handle owner, const char* name) {
  return nb::getattr(owner, name, nb::none());
}

nb::object TupleOf(const int64_t* values, int count) {
  nb::object tuple = Own(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    NB_TUPLE_SET_ITEM(tuple.ptr(), i,
                      Own(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return tuple;
}

PyTypeObject* AsType(nb::object type) {
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

const DLPackExchangeAPI* ExchangeOf(nb::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = Optional(type, "__dlpack_c_exchange_api__");
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(capsule.ptr(), kName));
  const bool usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

}  // namespace

Torch::Torch(nb::handle module) : reader_(module) {
  const nb::object tensor = module.attr("Tensor");
  const nb::object internal = module.attr("_C");
  tensor_ = AsType(tensor);
  parameter_ = AsType(module.attr("nn").attr("Parameter"));
  dtype_ = AsType(module.attr("dtype"));
  exchange_ = ExchangeOf(tensor);
  default_dispatch_ = tensor.attr("__torch_dispatch__");
  is_grad_enabled_ = module.attr("is_grad_enabled");
  is_autocasting_ = internal.attr("_is_any_autocast_enabled");
  is_tracing_ = internal.attr("_is_tracing");
  mode_count_ = internal.attr("_len_torch_dispatch_stack");
  thread_count_ = module.attr("get_num_threads");
  increment_version_ = internal.attr("_increment_version");
  float32_ = module.attr("float32");
  uint8_ = module.attr("uint8");
  const nb::object guards = Optional(Optional(internal, "_dynamo"), "guards");
  allocate_on_cpu_ = Optional(guards, "_empty_strided_cpu");
  allocate_on_cuda_ = Optional(guards, "_empty_strided_cuda");
  current_cuda_device_ = Optional(internal, "_cuda_getDevice");
  forward_mode_globals_ =
      module.attr("autograd").attr("forward_ad").attr("__dict__");
  requires_grad_name_ = Interned("requires_grad");
  is_meta_name_ = Interned("is_meta");
  dtype_name_ = Interned("dtype");
  level_name_ = Interned("_current_level");
}

const Torch* Torch::Look() {
  static PyObject* const name = PyUnicode_InternFromString("torch");
  const nb::object module = nb::steal(PyImport_GetModule(name));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (!module.is_valid() || module.is_none()) return nullptr;
  // Never freed: the interpreter may be gone when destructors run.
  found_ = new Torch(module);
  return found_;
}

bool Torch::IsWrapper(PyObject* tensor) const {
  return !IsPlain(tensor) &&
         !nb::getattr(nb::handle(tensor).type(), "__torch_dispatch__")
              .is(default_dispatch_);
}

bool Torch::IsAutocasting() const {
  return IsTrue(PyObject_CallNoArgs(is_autocasting_.ptr()));
}

bool Torch::IsTracing() const {
  return Count(mode_count_) > 0 ||
         IsTrue(PyObject_CallNoArgs(is_tracing_.ptr()));
}

int64_t Torch::ThreadCount() const { return Count(thread_count_); }

void Torch::IncrementVersions(nb::handle tensors) const {
  Apply(increment_version_, tensors);
}

nb::object Torch::Allocate(const DLTensor& layout, nb::handle like,
                           nb::handle dtype) const {
  nb::handle allocate = nb::none();
  if (layout.device.device_type == kDLCPU) {
    allocate = allocate_on_cpu_;
  } else if (layout.device.device_type == kDLCUDA &&
             !current_cuda_device_.is_none() &&
             Count(current_cuda_device_) == layout.device.device_id) {
    allocate = allocate_on_cuda_;
  }
  const nb::object chosen =
      dtype.is_none() ? nb::getattr(like, dtype_name_) : nb::borrow(dtype);
  if (allocate.is_none() || Py_TYPE(chosen.ptr()) != dtype_) return {};
  return Apply(allocate, TupleOf(layout.shape, layout.ndim),
               TupleOf(layout.strides, layout.ndim), chosen);
}

nb::object Torch::AllocateBytes(PyObject* like, size_t size) const {
  DLTensor layout;
  if (exchange_ == nullptr) return {};
  if (exchange_->dltensor_from_py_object_no_sync(like, &layout) != 0)
    throw nb::python_error();
  auto extent = static_cast<int64_t>(size);
  int64_t stride = 1;
  layout.ndim = 1;
  layout.shape = &extent;
  layout.strides = &stride;
  return Allocate(layout, like, uint8_);
}

bool Torch::IsInForwardMode() const {
  PyObject* level =
      PyDict_GetItem(forward_mode_globals_.ptr(), level_name_.ptr());
  return level != nullptr && PyLong_AsLong(level) >= 0;
}

Route Torch::RouteOf(std::span<PyObject* const> arguments) const {
  bool any = false;
  bool grad_enabled = false;
  bool records = false;
  for (PyObject* argument : arguments) {
    if (argument == Py_None || !Owns(argument)) continue;
    if (!IsPlain(argument)) return Route::kDispatcher;
    if (!any) {
      any = true;
      if (IsTracing() ||
          IsTrue(PyObject_GetAttr(argument, is_meta_name_.ptr()))) {
        return Route::kDispatcher;
      }
      // Autograd refuses a tangent, which a direct call would drop.
      records = IsInForwardMode();
      grad_enabled = IsTrue(PyObject_CallNoArgs(is_grad_enabled_.ptr()));
    }
    if (grad_enabled && !records) {
      records = IsTrue(PyObject_GetAttr(argument, requires_grad_name_.ptr()));
    }
  }
  return records ? Route::kAutograd : Route::kDirect;
}

}  // namespace treadle::python
