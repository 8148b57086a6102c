#include "binding/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "treadle/treadle.hpp"

namespace treadle::python {
namespace {

// kDLAscend, which dlpack.h has only from version 1.4.
constexpr int kDlpackAscend = 21;

int64_t ElementSize(const treadle_tensor& view) {
  return SizeOf(static_cast<DataType>(view.dtype));
}

// Returns -1 for a type that Treadle does not have.
int32_t DataTypeOf(DLDataType type) {
  const int bits = type.bits;
  if (type.lanes != 1 || bits < 8 || bits > 64 ||
      !std::has_single_bit(type.bits)) {
    return -1;
  }
  const int doublings = std::countr_zero(type.bits) - 3;
  switch (type.code) {
    case kDLInt:
      return TREADLE_INT8 + doublings;
    case kDLUInt:
      return TREADLE_UINT8 + doublings;
    case kDLFloat:
      if (bits == 16) return TREADLE_FLOAT16;
      if (bits == 32) return TREADLE_FLOAT32;
      return bits == 64 ? TREADLE_FLOAT64 : -1;
    case kDLBfloat:
      return bits == 16 ? TREADLE_BFLOAT16 : -1;
    case kDLFloat8_e4m3fn:
      return TREADLE_FLOAT8_E4M3FN;
    default:
      return -1;
  }
}

// Returns -1 for a device that Treadle does not have.
int32_t DeviceTypeOf(DLDevice device) {
  switch (static_cast<int>(device.device_type)) {
    case kDLCPU:
    case kDLCUDAHost:
      return TREADLE_DEVICE_CPU;
    case kDLCUDA:
    case kDLCUDAManaged:
      return TREADLE_DEVICE_CUDA;
    case kDLExtDev:  // That it is an NPU is checked when its stream is read.
    case kDlpackAscend:
      return TREADLE_DEVICE_ASCEND;
    default:
      return -1;
  }
}

nb::object AttributeOf(PyObject* object, const char* name) {
  return nb::getattr(object, name, nb::str("another"));
}

void Convert(const DLTensor& source, PyObject* object, const Argument& argument,
             treadle_tensor* view) {
  view->dtype = DataTypeOf(source.dtype);
  if (view->dtype < 0) {
    Raise(PyExc_TypeError,
          "%s: %s has dtype %S; expected float32, float16 or bfloat16, or "
          "int32 or int64 for indices",
          argument.op, argument.name, AttributeOf(object, "dtype").ptr());
  }
  view->device_type = DeviceTypeOf(source.device);
  if (view->device_type < 0) {
    Raise(PyExc_ValueError, "%s: %s is on device %S; expected cpu, cuda or npu",
          argument.op, argument.name, AttributeOf(object, "device").ptr());
  }
  if (source.ndim > TREADLE_MAX_RANK) {
    Raise(PyExc_ValueError, "%s: %s has rank %d; expected at most %d",
          argument.op, argument.name, source.ndim, int{TREADLE_MAX_RANK});
  }
  if (view->device_type != TREADLE_DEVICE_CPU) {
    view->device_index = source.device.device_id;
  }
  if (source.data != nullptr) {
    view->data = static_cast<char*>(source.data) + source.byte_offset;
  }
  view->rank = source.ndim;
  uint64_t dense = 1;
  for (int axis = source.ndim - 1; axis >= 0; --axis) {
    view->shape[axis] = source.shape[axis];
    view->strides[axis] = source.strides != nullptr
                              ? source.strides[axis]
                              : static_cast<int64_t>(dense);
    dense *= static_cast<uint64_t>(source.shape[axis]);
  }
}

// Makes the pending error, which is the framework's, the cause of one that
// names the argument.
[[noreturn]] void RaiseNotExported(nb::python_error& cause, PyObject* object,
                                   const Argument& argument) {
  if (!cause.matches(PyExc_Exception)) throw std::move(cause);
  ArrayHelper("refuse_batched")(argument.op, argument.name, nb::handle(object));
  nb::raise_from(cause, PyExc_TypeError,
                 "%s: %s is a %s that does not export its memory; expected a "
                 "strided tensor with storage",
                 argument.op, argument.name, TypeName(object).c_str());
}

// The capsule is not consumed, so it frees the export when `held` lets it go.
void ViewCapsule(PyObject* object, const Argument& argument, Held* held,
                 treadle_tensor* view) {
  if (!nb::hasattr(object, "__dlpack__")) {
    Raise(PyExc_TypeError,
          "%s: %s is of type %s; expected a torch, NumPy or CuPy array",
          argument.op, argument.name, TypeName(object).c_str());
  }
  static PyObject* const exporter = ArrayHelper("export").release().ptr();
  try {
    held->push_back(Apply(exporter, object));
  } catch (nb::python_error& cause) {
    RaiseNotExported(cause, object, argument);
  }
  PyObject* capsule = held->back().ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    const auto* managed = static_cast<DLManagedTensor*>(
        PyCapsule_GetPointer(capsule, "dltensor"));
    Convert(managed->dl_tensor, object, argument, view);
    return;
  }
  const auto* managed = static_cast<DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    Raise(PyExc_TypeError, "%s: %s uses DLPack %u; expected version %d",
          argument.op, argument.name, managed->version.major,
          DLPACK_MAJOR_VERSION);
  }
  constexpr uint64_t kNotWritable =
      DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  if (argument.is_written && (managed->flags & kNotWritable) != 0) {
    Raise(PyExc_ValueError, "%s: %s is read-only; expected a writable array",
          argument.op, argument.name);
  }
  Convert(managed->dl_tensor, object, argument, view);
}

// CuPy 14 divides a negative stride by the element's size as if it had no sign.
void RestoreSigns(treadle_tensor* view) {
  const int64_t size = ElementSize(*view);
  for (int axis = 0; axis < view->rank; ++axis) {
    int64_t& stride = view->strides[axis];
    uint64_t bytes = 0;
    if (!__builtin_mul_overflow(stride, size, &bytes)) {
      stride = static_cast<int64_t>(bytes) / size;
    }
  }
}

void CheckStorage(PyObject* tensor, const Argument& argument,
                  const Torch& torch, const treadle_tensor& view) {
  int64_t last = 0;  // torch has no negative strides.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return;
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  const TensorReader::Storage storage = torch.reader().StorageOf(tensor);
  const int64_t size = ElementSize(view);
  if (storage.bytes == 0 ||
      reinterpret_cast<intptr_t>(view.data) == storage.offset * size ||
      view.data == nullptr) {
    Raise(PyExc_ValueError,
          "%s: %s has no storage, or it was freed; expected a tensor with data",
          argument.op, argument.name);
  }
  const int64_t needed = (storage.offset + last + 1) * size;
  if (storage.bytes < needed) {
    Raise(PyExc_ValueError,
          "%s: %s has a storage of %zd bytes; expected the %zd that its view "
          "reaches",
          argument.op, argument.name, Py_ssize_t{storage.bytes},
          Py_ssize_t{needed});
  }
}

void ViewTorch(PyObject* tensor, const Argument& argument, const Torch& torch,
               Held* held, treadle_tensor* view) {
  if (torch.IsWrapper(tensor)) {
    Raise(PyExc_TypeError, "%s: %s is a %s; expected a plain tensor",
          argument.op, argument.name, TypeName(tensor).c_str());
  }
  if (torch.reader().IsNegated(tensor)) {
    if (argument.is_written) {
      Raise(PyExc_ValueError,
            "%s: %s has the negative bit set; expected a plain tensor",
            argument.op, argument.name);
    }
    held->push_back(nb::handle(tensor).attr("resolve_neg")());
    tensor = held->back().ptr();
  }
  ViewFresh(tensor, argument, torch, held, view);
  CheckStorage(tensor, argument, torch, *view);
}

}  // namespace

void ViewFresh(PyObject* tensor, const Argument& argument, const Torch& torch,
               Held* held, treadle_tensor* view) {
  DLTensor source;
  if (torch.exchange() == nullptr) {
    ViewCapsule(tensor, argument, held, view);
  } else if (torch.exchange()->dltensor_from_py_object_no_sync(tensor,
                                                               &source) == 0) {
    Convert(source, tensor, argument, view);
  } else {
    nb::python_error cause;
    RaiseNotExported(cause, tensor, argument);
  }
}

void View(PyObject* object, const Argument& argument, const Torch* torch,
          Held* held, treadle_tensor* view) {
  if (torch != nullptr && torch->Owns(object)) {
    ViewTorch(object, argument, *torch, held, view);
  } else {
    ViewCapsule(object, argument, held, view);
    RestoreSigns(view);
  }
}

nb::object ArrayHelper(const char* name) {
  static PyObject* const module =
      nb::module_::import_("treadle._arrays").release().ptr();
  // Python's cache of attributes would keep thousands of copies of the name.
  return nb::getattr(module, Own(PyUnicode_InternFromString(name)));
}

void AdviseHugePages([[maybe_unused]] const treadle_tensor& view) {
#ifdef MADV_HUGEPAGE
  constexpr uint64_t kHugePage = uint64_t{2} << 20;
  uint64_t count = 1;
  uint64_t span = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    const auto extent = static_cast<uint64_t>(view.shape[axis]);
    count *= extent;
    span += (extent - 1) * static_cast<uint64_t>(view.strides[axis]);
  }
  const uint64_t bytes = count * ElementSize(view);
  if (bytes < 2 * kHugePage || span != count) return;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  // Only advice: a refusal changes nothing.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Outline::Outline(const nb::tuple& shape, int32_t dtype, int32_t device_type) {
  if (shape.size() > TREADLE_MAX_RANK) {
    Raise(PyExc_ValueError, "the shape %R has more than %d axes", shape.ptr(),
          int{TREADLE_MAX_RANK});
  }
  view_.dtype = dtype;
  view_.device_type = device_type;
  view_.rank = static_cast<int32_t>(shape.size());
  int64_t count = 1;
  bool valid = true;
  for (int axis = view_.rank - 1; axis >= 0 && valid; --axis) {
    int64_t& extent = view_.shape[axis];
    view_.strides[axis] = count;
    valid =
        nb::try_cast(shape[axis], extent) && extent >= 0 &&
        !__builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count);
  }
  valid = valid && !__builtin_mul_overflow(count, ElementSize(view_), &bytes_);
  view_.data = valid ? mmap(nullptr, bytes_, PROT_READ,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                     : MAP_FAILED;
  if (view_.data == MAP_FAILED) {
    Raise(PyExc_ValueError, "no tensor can have the shape %R", shape.ptr());
  }
}

Outline::~Outline() { munmap(view_.data, bytes_); }

}  // namespace treadle::python
