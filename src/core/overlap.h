// Whether views share memory. The tensors are valid and not empty.
#ifndef TREADLE_CORE_OVERLAP_H_
#define TREADLE_CORE_OVERLAP_H_

#include <cstdint>

#include "core/tensor.h"

namespace treadle {

struct ByteRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool Intersects(const ByteRange& other) const {
    return begin < other.end && other.begin < end;
  }
};

inline bool IsSameView(const treadle_tensor& a, const treadle_tensor& b) {
  return a.data == b.data && SizeOf(TypeOf(a)) == SizeOf(TypeOf(b)) &&
         SameShape(a, b) && SameStrides(a, b);
}

// False only if the axes, in some order, each clear the ones before.
bool OverlapsItself(const treadle_tensor& tensor);

// Whether the two are disjoint columns of the same rows, as are the slices of a
// fused qkv.
bool Interleave(const treadle_tensor& a, const treadle_tensor& b);

}  // namespace treadle

#endif  // TREADLE_CORE_OVERLAP_H_
