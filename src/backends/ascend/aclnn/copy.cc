// copy. Within one dtype it moves integers of the same size, which keeps the
// bits, and serves the dtypes that a chip lacks.
#include "ops/copy.h"

#include <cstdint>

#include "backends/ascend/aclnn/provider.h"

namespace treadle::ascend {
namespace {

Tensor AsIntegers(const treadle_tensor& tensor) {
  const auto bytes = SizeOf(TypeOf(tensor));
  Tensor view(tensor);
  view.dtype = bytes == 1   ? TREADLE_INT8
               : bytes == 2 ? TREADLE_FLOAT16
               : bytes == 4 ? TREADLE_INT32
                            : TREADLE_INT64;
  return view;
}

struct Copier : AclnnProvider<Copier> {
  static void Describe(Sequence& s, const CopyArgs& a) {
    if (a.x->dtype != a.out->dtype) return s.Copy(*a.out, *a.x);
    s.Copy(AsIntegers(*a.out), AsIntegers(*a.x));
  }
};

const Registration<Copier, CopyOps> kCopier;

}  // namespace
}  // namespace treadle::ascend
