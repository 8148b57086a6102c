// Validates one call. Nothing here allocates until a check has failed, except
// for operators that take lists.
#ifndef TREADLE_CORE_CHECK_H_
#define TREADLE_CORE_CHECK_H_

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string>

#include "core/operator.h"
#include "core/overlap.h"
#include "core/tensor.h"

namespace treadle {

// As in "[2, 3]".
std::string ShapeText(const treadle_tensor& tensor);

// Each check returns whether it holds, and otherwise sets the last error, so
// that they chain with &&. Those that take a pointer hold for a null one.
class Checker {
 public:
  explicit Checker(const treadle_operator& op) : op_(op) {}

  // The rules of the operator's members, then its own check, then overlap.
  treadle_status Run(const void* args);

  // These two describe a call that has passed.
  Device device() const { return device_; }
  bool writes_nothing() const { return has_output_ && !has_output_element_; }

  bool Fail(const char* format, ...)
      __attribute__((cold, format(printf, 2, 3)));

  bool Rank(const char* name, const treadle_tensor* tensor, int least,
            int most = kMaxRank) {
    return tensor == nullptr ||
           (tensor->rank >= least && tensor->rank <= most) ||
           FailRank(name, *tensor, least, most);
  }

  bool Shape(const char* name, const treadle_tensor* tensor,
             std::initializer_list<int64_t> shape) {
    return Shape(name, tensor, std::span<const int64_t>(), shape);
  }

  // The first `axes` axes of `like`, and then `rest`.
  bool Shape(const char* name, const treadle_tensor* tensor,
             const treadle_tensor& like, int axes,
             std::initializer_list<int64_t> rest) {
    return Shape(name, tensor, std::span(like.shape, axes), rest);
  }

  // The shape of `like`, with another last extent.
  bool RowsOf(const char* name, const treadle_tensor* tensor,
              const treadle_tensor& like, int64_t width) {
    return Shape(name, tensor, like, like.rank - 1, {width});
  }

  bool SameType(const char* name, const treadle_tensor* tensor,
                const char* other_name, const treadle_tensor& other);
  bool OneElement(const char* name, const treadle_tensor* tensor);
  // Either both are given or neither is.
  bool Together(const char* name, const void* one, const char* other_name,
                const void* other);

  // Kernels take their scalars as f32, so it must be finite as one.
  bool Finite(const char* name, double value) {
    return std::abs(value) <= std::numeric_limits<float>::max() ||
           Fail("%s is %g, expected a finite float32", name, value);
  }
  bool NotNegative(const char* name, double value) {
    return Finite(name, value) &&
           (value >= 0 || Fail("%s is %g, expected at least 0", name, value));
  }

  // On the CPU, every index is in [0, limit) or equals *exempt. A device's
  // values cannot be read without waiting for it, so its kernels answer NaN.
  bool IndicesBelow(const char* name, const treadle_tensor& indices,
                    int64_t limit, const int64_t* exempt = nullptr);

 private:
  // A member, or an entry of a list.
  struct Argument {
    const Field* field;
    const treadle_tensor* tensor;
    int64_t entry;  // -1 outside lists.
    ByteRange range;

    std::string Name() const;
  };

  bool Shape(const char* name, const treadle_tensor* tensor,
             std::span<const int64_t> leading,
             std::initializer_list<int64_t> rest);
  bool FailRank(const char* name, const treadle_tensor& tensor, int least,
                int most);
  bool CheckTensor(Argument& argument);
  bool CheckHeader(const Argument& argument);
  bool CheckHostCopy(const Argument& copy, const Argument& original);
  bool CheckLikes(std::span<const Argument> arguments);
  bool CheckPair(const Argument& output, const Argument& other, bool may_be);
  bool CheckLists(const void* args, std::span<const Argument> members);
  bool CheckAll(const void* args);

  const treadle_operator& op_;
  treadle_status status_ = TREADLE_INVALID_ARGUMENT;  // If a check fails.
  Device device_;
  const char* device_owner_ = nullptr;
  bool has_output_ = false;
  bool has_output_element_ = false;
};

}  // namespace treadle

#endif  // TREADLE_CORE_CHECK_H_
