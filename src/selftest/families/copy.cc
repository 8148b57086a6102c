#include "selftest/formulas.h"

namespace treadle::selftest {
namespace {

void DescribeCopy(Builder& b) {
  if (b.Has("integers") || b.Has("float8")) {
    const DataType dtype = b.Has("float8") ? kFp8 : b.IndexType();
    const double size = b.Has("float8") ? 400 : 2e9;
    b.Input("x", b.shape(), dtype, b.Uniform(-size, size));
    b.Output("out", b.shape(), dtype);
    return;
  }
  b.Activation("x", b.shape(), b.Dtype("f32_in"));
  b.Output("out", b.shape(), b.Dtype("f32_out"));
}

void SolveCopy(Call& call) { call.Expect("out", Exactly(call["x"].values)); }

void AddCopyFamilies(std::vector<Family>& families) {
  families.push_back(
      RowFamily("", "copy", DescribeCopy, SolveCopy,
                "integers,integers int32,float8,f32_in,f32_out nan,any_dtypes "
                "infinity,subnormal f32_in,subnormal f32_out"));
}
const FamilyRegistration kCopyFamilies(AddCopyFamilies);

}  // namespace
}  // namespace treadle::selftest
