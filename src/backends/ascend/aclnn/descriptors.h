// Describes the arguments of one aclnn call in the vendor's terms.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_DESCRIPTORS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_DESCRIPTORS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <variant>
#include <vector>

#include "backends/ascend/aclnn/api.h"
#include "core/tensor.h"

namespace treadle::ascend {

// Treadle has no bool dtype, so here uint8 stands for CANN's.
inline constexpr DataType kMask = DataType::kUint8;

// CANN's kernels move memory in blocks of this size.
inline constexpr int64_t kBlockBytes = 32;

int AclTypeOf(DataType dtype);

using Scalar = std::variant<float, int64_t>;

// The memory in which CANN is told that a tensor lies. It starts on a block.
struct Storage {
  bool Contains(const Storage& other) const;

  void* data = nullptr;
  int64_t bytes = 0;
};

// From the block of the tensor's first element to its last element. No stride
// may be negative.
Storage LeastStorage(const treadle_tensor& tensor);

struct StoredView {
  const treadle_tensor& view;
  Storage storage;
};

// A dense tensor with its last two axes swapped. CANN tells a transpose by its
// strides, even those of an axis of one element.
struct TransposeOf {
  Tensor dense;
};

// Owns what it converts, which must last until the call has been launched.
class Descriptors {
 public:
  Descriptors() = default;
  Descriptors(const Descriptors&) = delete;
  Descriptors& operator=(const Descriptors&) = delete;
  ~Descriptors();

  template <typename Param, typename Arg>
  Param Convert(const Arg& arg) {
    if constexpr (std::is_null_pointer_v<Arg>) {
      return nullptr;
    } else if constexpr (std::is_same_v<Param, aclnn::T>) {
      return OfTensor(arg);
    } else if constexpr (std::is_same_v<Param, aclnn::S>) {
      return OfScalar(arg);
    } else if constexpr (std::is_same_v<Param, aclnn::Ints>) {
      return OfIntegers(arg);
    } else if constexpr (std::is_same_v<Param, aclnn::List>) {
      return OfList(OfTensor(arg));
    } else {
      return static_cast<Param>(arg);
    }
  }

 private:
  aclnn::T OfTensor(const treadle_tensor& tensor);
  aclnn::T OfTensor(const StoredView& stored);
  template <typename Given>
  aclnn::T OfTensor(const std::optional<Given>& tensor) {
    return tensor ? OfTensor(*tensor) : nullptr;
  }
  aclnn::T OfTensor(const TransposeOf& transpose);
  // A list of the tensor that was last converted, or null for null.
  aclnn::List OfList(aclnn::T member);
  aclnn::S OfScalar(Scalar value);
  aclnn::Ints OfIntegers(const std::vector<int64_t>& values);

  std::vector<aclnn::T> tensors_;
  std::vector<aclnn::S> scalars_;
  std::vector<aclnn::Ints> arrays_;
  std::vector<aclnn::List> lists_;
};

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_DESCRIPTORS_H_
