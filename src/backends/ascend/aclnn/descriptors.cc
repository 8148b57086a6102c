#include "backends/ascend/aclnn/descriptors.h"

#include <algorithm>
#include <cstdint>
#include <variant>
#include <vector>

namespace treadle::ascend {

int AclTypeOf(DataType dtype) {
  switch (dtype) {
    case DataType::kFloat32:
      return kAclFloat32;
    case DataType::kFloat16:
      return kAclFloat16;
    case DataType::kBFloat16:
      return kAclBFloat16;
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

Descriptors::~Descriptors() {
  for (aclnn::T tensor : tensors_) Nnopbase().aclDestroyTensor(tensor);
  for (aclnn::S scalar : scalars_) Nnopbase().aclDestroyScalar(scalar);
  for (aclnn::Ints array : arrays_) Nnopbase().aclDestroyIntArray(array);
}

aclnn::T Descriptors::OfTensor(const treadle_tensor& tensor) {
  int64_t shape[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {1};
  int64_t span = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    shape[axis] = tensor.shape[axis];
    // CANN compares even the strides that mean nothing with dense ones.
    strides[axis] = shape[axis] > 1 ? tensor.strides[axis] : span;
    span += (shape[axis] - 1) * strides[axis];
  }
  // As PyTorch does, give an aligned storage and an offset into it. Kernels
  // read the storage's shape, so a whole storage has the shape of its view.
  const auto misalignment = static_cast<int64_t>(
      reinterpret_cast<uintptr_t>(tensor.data) % kBlockBytes);
  const int64_t offset = misalignment / SizeOf(TypeOf(tensor));
  const int64_t storage_size = offset + span;
  const bool whole = offset == 0 && IsDense(tensor);
  const uint64_t rank = std::max(tensor.rank, 1);
  return tensors_.emplace_back(Nnopbase().aclCreateTensor(
      shape, rank, AclTypeOf(TypeOf(tensor)), strides, offset, kAclPlainFormat,
      whole ? shape : &storage_size, whole ? rank : 1,
      static_cast<char*>(tensor.data) - misalignment));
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
