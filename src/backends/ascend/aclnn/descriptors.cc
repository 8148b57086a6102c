#include "backends/ascend/aclnn/descriptors.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

namespace treadle::ascend {
namespace {

int64_t Address(const void* data) { return reinterpret_cast<intptr_t>(data); }

}  // namespace

int AclTypeOf(DataType dtype) {
  switch (dtype) {
    case DataType::kFloat32:
      return kAclFloat32;
    case DataType::kFloat16:
      return kAclFloat16;
    case DataType::kBFloat16:
      return kAclBFloat16;
    case DataType::kInt8:
      return kAclInt8;
    case DataType::kInt16:
      return kAclInt16;
    case DataType::kInt32:
      return kAclInt32;
    case DataType::kInt64:
      return kAclInt64;
    case kMask:
      return kAclBool;
    default:
      return kAclUndefinedType;
  }
}

bool Storage::Contains(const Storage& other) const {
  const int64_t offset = Address(other.data) - Address(data);
  return offset >= 0 && offset + other.bytes <= bytes;
}

Storage LeastStorage(const treadle_tensor& tensor) {
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const auto lead = static_cast<int64_t>(
      reinterpret_cast<uintptr_t>(tensor.data) % kBlockBytes);
  return {static_cast<char*>(tensor.data) - lead,
          lead + span * SizeOf(TypeOf(tensor))};
}

Descriptors::~Descriptors() {
  for (aclnn::T tensor : tensors_) Nnopbase().aclDestroyTensor(tensor);
  for (aclnn::S scalar : scalars_) Nnopbase().aclDestroyScalar(scalar);
  for (aclnn::Ints array : arrays_) Nnopbase().aclDestroyIntArray(array);
  for (aclnn::List list : lists_) Nnopbase().aclDestroyTensorList(list);
}

aclnn::T Descriptors::OfTensor(const treadle_tensor& tensor) {
  return OfTensor({tensor, LeastStorage(tensor)});
}

aclnn::T Descriptors::OfTensor(const StoredView& stored) {
  const auto& [tensor, storage] = stored;
  int64_t shape[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {1};
  int64_t span = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    shape[axis] = tensor.shape[axis];
    // CANN compares even the stride of an axis of one element with a dense one.
    strides[axis] = shape[axis] > 1 ? tensor.strides[axis] : span;
    span += (shape[axis] - 1) * strides[axis];
  }
  const int64_t element_bytes = SizeOf(TypeOf(tensor));
  const int64_t offset =
      (Address(tensor.data) - Address(storage.data)) / element_bytes;
  const int64_t storage_size = storage.bytes / element_bytes;
  // Kernels read the storage's shape, so a view that fills its storage gives it
  // its own.
  const bool whole = storage_size == span && IsDense(tensor);
  const uint64_t rank = std::max(tensor.rank, 1);
  return tensors_.emplace_back(Nnopbase().aclCreateTensor(
      shape, rank, AclTypeOf(TypeOf(tensor)), strides, offset, kAclPlainFormat,
      whole ? shape : &storage_size, whole ? rank : 1, storage.data));
}

aclnn::T Descriptors::OfTensor(const TransposeOf& transpose) {
  const Tensor& dense = transpose.dense;
  const Tensor view =
      Tensor(dense.data, TypeOf(dense), std::span(dense.shape, dense.rank))
          .Transpose(dense.rank - 2, dense.rank - 1);
  const int64_t count = ElementCount(dense);
  return tensors_.emplace_back(Nnopbase().aclCreateTensor(
      view.shape, view.rank, AclTypeOf(TypeOf(view)), view.strides, 0,
      kAclPlainFormat, &count, 1, view.data));
}

aclnn::List Descriptors::OfList(aclnn::T member) {
  if (member == nullptr) return nullptr;
  // Destroying a list destroys its tensors.
  tensors_.pop_back();
  return lists_.emplace_back(Nnopbase().aclCreateTensorList(&member, 1));
}

aclnn::S Descriptors::OfScalar(Scalar value) {
  float* real = std::get_if<float>(&value);
  return scalars_.emplace_back(
      real != nullptr ? Nnopbase().aclCreateScalar(real, kAclFloat32)
                      : Nnopbase().aclCreateScalar(std::get_if<int64_t>(&value),
                                                   kAclInt64));
}

aclnn::Ints Descriptors::OfIntegers(const std::vector<int64_t>& values) {
  return arrays_.emplace_back(
      Nnopbase().aclCreateIntArray(values.data(), values.size()));
}

}  // namespace treadle::ascend
