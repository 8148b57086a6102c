// The check and the C functions of treadle/ops/copy.h.
#include "treadle/ops/copy.h"

#include "ops/define.h"

namespace treadle {
namespace {

constexpr TypeSet kAllTypes = 2 * Only(DataType::kFloat8E4M3FN) - 1;

bool CheckCopy(Checker& c, const CopyArgs& a) {
  const TypeSet both = Only(TypeOf(*a.x)) | Only(TypeOf(*a.out));
  return (both & ~kFloats) == 0 || c.SameType("out", a.out, "x", *a.x);
}

}  // namespace

TREADLE_OPERATOR(copy, 2, CheckCopy, INPUT(x).Of(kAllTypes),
                 OUTPUT(out).Like("x").Of(kAllTypes));

}  // namespace treadle
