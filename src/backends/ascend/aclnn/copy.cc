// copy. A chip may lack a dtype other than f32, f16 and bf16, so those move as
// signed integers of the same size.
#include "ops/copy.h"

#include "backends/ascend/aclnn/provider.h"

namespace treadle::ascend {
namespace {

Tensor AsIntegers(const treadle_tensor& tensor) {
  const auto bytes = SizeOf(TypeOf(tensor));
  Tensor view(tensor);
  view.dtype = bytes == 1   ? TREADLE_INT8
               : bytes == 2 ? TREADLE_INT16
               : bytes == 4 ? TREADLE_INT32
                            : TREADLE_INT64;
  return view;
}

struct Copier : AclnnProvider<Copier> {
  static void Describe(Sequence& s, const CopyArgs& a) {
    const DataType dtype = TypeOf(*a.x);
    if (dtype == kF32 || dtype == DataType::kFloat16 ||
        dtype == DataType::kBFloat16) {
      return s.Copy(*a.out, *a.x);
    }
    s.Copy(AsIntegers(*a.out), AsIntegers(*a.x));
  }
};

const Registration<Copier, CopyOps> kCopier;

}  // namespace
}  // namespace treadle::ascend
