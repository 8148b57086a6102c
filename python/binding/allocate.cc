#include "binding/allocate.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "binding/tensor.h"
#include "binding/torch.h"

namespace treadle::python {
namespace {

// Nothing unless it is a plain torch tensor that has elements.
std::optional<DLTensor> Describe(const Torch* torch, nb::handle object) {
  if (torch == nullptr || torch->exchange() == nullptr ||
      !torch->IsPlain(object.ptr())) {
    return std::nullopt;
  }
  DLTensor tensor;
  if (torch->exchange()->dltensor_from_py_object_no_sync(object.ptr(),
                                                         &tensor) != 0) {
    PyErr_Clear();  // The operator will report it.
    return std::nullopt;
  }
  if (tensor.ndim < 1 || tensor.ndim > TREADLE_MAX_RANK ||
      tensor.strides == nullptr ||
      std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0) {
    return std::nullopt;
  }
  return tensor;
}

// Whether its elements fill their span, in any order of axes.
bool IsDense(const DLTensor& tensor) {
  int64_t filled = 1;
  // Each round finds the next axis outwards.
  for (auto left = std::count_if(tensor.shape, tensor.shape + tensor.ndim,
                                 [](int64_t extent) { return extent > 1; });
       left > 0; --left) {
    int axis = tensor.ndim - 1;
    while (axis >= 0 &&
           (tensor.shape[axis] == 1 || tensor.strides[axis] != filled)) {
      --axis;
    }
    if (axis < 0) return false;
    filled *= tensor.shape[axis];
  }
  return true;
}

using Extents = std::array<int64_t, TREADLE_MAX_RANK>;

// On the device of `layout`, with as many axes as it has.
nb::object EmptyRowMajor(const Torch& torch, DLTensor layout, Extents shape,
                         nb::handle like, nb::handle dtype) {
  Extents strides;
  int64_t count = 1;
  for (int axis = layout.ndim - 1; axis >= 0; --axis) {
    strides[axis] = count;
    if (__builtin_mul_overflow(count, shape[axis], &count)) return {};
  }
  layout.shape = shape.data();
  layout.strides = strides.data();
  return torch.Allocate(layout, like, dtype);
}

// With the shape of `layout` but another last extent.
nb::object EmptyRows(const Torch& torch, const DLTensor& layout, int64_t width,
                     nb::handle like, nb::handle dtype) {
  Extents shape;
  std::copy_n(layout.shape, layout.ndim, shape.begin());
  shape[layout.ndim - 1] = width;
  return EmptyRowMajor(torch, layout, shape, like, dtype);
}

}  // namespace

nb::object EmptyLike(nb::handle like, nb::handle dtype) {
  if (like.is_none()) return nb::none();
  const Torch* torch = Torch::Find();
  if (const auto tensor = Describe(torch, like); tensor && IsDense(*tensor)) {
    nb::object result = torch->Allocate(*tensor, like, dtype);
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_like")(like, dtype);
}

nb::object EmptyForLinear(nb::handle x, nb::handle weight, nb::handle dtype) {
  const Torch* torch = Torch::Find();
  const auto matrix = Describe(torch, weight);
  if (const auto layout = Describe(torch, x); layout && matrix) {
    nb::object result = EmptyRows(*torch, *layout, matrix->shape[0], x, dtype);
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_for_linear")(x, weight, dtype);
}

nb::object EmptyIfUntraced(nb::handle like, nb::handle shape,
                           nb::handle dtype) {
  const Torch* torch = Torch::Find();
  auto layout = Describe(torch, like);
  const bool is_tuple = PyTuple_Check(shape.ptr());
  const bool is_listed = is_tuple || PyList_Check(shape.ptr());
  if (!layout || !is_listed || torch->IsTracing() ||
      Py_SIZE(shape.ptr()) > TREADLE_MAX_RANK) {
    return nb::none();
  }
  layout->ndim = static_cast<int32_t>(Py_SIZE(shape.ptr()));
  Extents extents;
  for (int axis = 0; axis < layout->ndim; ++axis) {
    const nb::handle extent = is_tuple ? NB_TUPLE_GET_ITEM(shape.ptr(), axis)
                                       : NB_LIST_GET_ITEM(shape.ptr(), axis);
    if (!nb::try_cast(extent, extents[axis], /*convert=*/false) ||
        extents[axis] <= 0)
      return nb::none();
  }
  nb::object result = EmptyRowMajor(*torch, *layout, extents, like, dtype);
  return result.is_valid() ? result : nb::none();
}

nb::object EmptyPerRow(nb::handle x) {
  const Torch* torch = Torch::Find();
  if (const auto layout = Describe(torch, x)) {
    nb::object result = EmptyRows(*torch, *layout, 1, x, torch->float32());
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_per_row")(x);
}

nb::object EmptyForAttention(nb::handle query, nb::handle value,
                             nb::handle dtype) {
  const Torch* torch = Torch::Find();
  const auto values = Describe(torch, value);
  if (const auto layout = Describe(torch, query); layout && values) {
    nb::object result = EmptyRows(
        *torch, *layout, values->shape[values->ndim - 1], query, dtype);
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_for_attention")(query, value, dtype);
}

nb::object EmptyPerHead(nb::handle query) {
  const Torch* torch = Torch::Find();
  if (auto layout = Describe(torch, query); layout && layout->ndim > 1) {
    --layout->ndim;
    nb::object result =
        EmptyRows(*torch, *layout, layout->shape[layout->ndim - 1], query,
                  torch->float32());
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_per_head")(query);
}

}  // namespace treadle::python
