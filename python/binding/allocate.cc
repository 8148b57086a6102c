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

}  // namespace

nb::object EmptyLike(nb::handle like, nb::handle dtype) {
  const Torch* torch = Torch::Find();
  if (const auto tensor = Describe(torch, like); tensor && IsDense(*tensor)) {
    nb::object result = torch->Allocate(*tensor, like, dtype);
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_like")(like, dtype);
}

nb::object EmptyForLinear(nb::handle x, nb::handle weight) {
  const Torch* torch = Torch::Find();
  const auto matrix = Describe(torch, weight);
  if (auto layout = Describe(torch, x); layout && matrix) {
    std::array<int64_t, TREADLE_MAX_RANK> shape, strides;
    std::copy_n(layout->shape, layout->ndim, shape.begin());
    shape[layout->ndim - 1] = matrix->shape[0];
    int64_t count = 1;
    bool fits = true;
    for (int axis = layout->ndim - 1; axis >= 0 && fits; --axis) {
      strides[axis] = count;
      fits = !__builtin_mul_overflow(count, shape[axis], &count);
    }
    layout->shape = shape.data();
    layout->strides = strides.data();
    nb::object result =
        fits ? torch->Allocate(*layout, x, nb::none()) : nb::object();
    if (result.is_valid()) return result;
  }
  return ArrayHelper("empty_for_linear")(x, weight);
}

}  // namespace treadle::python
