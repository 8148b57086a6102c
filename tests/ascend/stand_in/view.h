// Tensors in the stand-in's memory, read and written as doubles.
#ifndef TREADLE_TESTS_ASCEND_STAND_IN_VIEW_H_
#define TREADLE_TESTS_ASCEND_STAND_IN_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace treadle::stand_in {

enum Type {
  kF32 = 0,
  kF16 = 1,
  kI8 = 2,
  kI32 = 3,
  kI16 = 6,
  kI64 = 9,
  kBool = 12,
  kBF16 = 27
};

using Shape = std::vector<int64_t>;
using Values = std::vector<double>;

// 0 for a type that the stand-in does not know.
int64_t BytesOf(int type);
int64_t CountOf(const Shape& shape);
Shape DenseStrides(const Shape& shape);

// Empty if the shapes do not broadcast.
Shape Broadcast(const Shape& a, const Shape& b);

struct View {
  char* data = nullptr;
  int type = kF32;
  Shape shape, strides;
  // The memory that its descriptor declares, all of which a kernel may read.
  char* storage = nullptr;
  int64_t storage_bytes = 0;

  int64_t count() const { return CountOf(shape); }
  // Counted from the end; 1 where there is no such axis.
  int64_t extent(int from_end) const;
  size_t span_bytes() const;
  bool is_float() const {
    return type == kF32 || type == kF16 || type == kBF16;
  }
  bool is_dense() const { return strides == DenseStrides(shape); }
  // Whether its strides are those of dense matrices that were transposed.
  bool is_transposed() const;
  bool Matches(const View& other) const {
    return shape == other.shape && type == other.type;
  }
  bool Overlaps(const void* first, size_t bytes) const;

  // In row-major order.
  Values Load() const { return LoadAs(shape); }
  Values LoadAs(const Shape& broadcast) const;
  void Store(const Values& values) const;
};

// An index outside the matrix is a fault.
Values GatherRows(const View& matrix, const View& indices);

// Rotates the first cos.size() / tokens channels of each head, where cos and
// sin have a value for each such channel of each token.
Values Rotated(const Values& heads, const Values& cos, const Values& sin,
               int64_t tokens, int64_t head_size, bool interleaved);

}  // namespace treadle::stand_in

#endif  // TREADLE_TESTS_ASCEND_STAND_IN_VIEW_H_
