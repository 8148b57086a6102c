// The check and the C functions of treadle/ops/fp8_product.h.
#include "treadle/ops/fp8_product.h"

#include "ops/check_linear.h"
#include "ops/define.h"
#include "ops/float8.h"

namespace treadle {
namespace {

// Unlike CeilDiv it cannot overflow: an empty matrix may have any other extent.
int64_t ScaleBlocksIn(int64_t extent) {
  return extent / kScaleBlock + (extent % kScaleBlock > 0 ? 1 : 0);
}

bool CheckLinearFp8(Checker& c, const LinearFp8Args& a) {
  if (!c.Rank("x", a.x, 2, 2) ||
      !CheckLinearShapes(c, {"x", a.x}, {"weight", a.weight}, {"out", a.out}) ||
      !c.Rank("weight_scale", a.weight_scale, 2, 2))
    return false;
  const int64_t outputs = a.weight->shape[0];
  const int64_t blocks = ScaleBlocksIn(a.x->shape[1]);
  const bool has_squares = a.weight_scale->shape[0] == ScaleBlocksIn(outputs);
  return c.RowsOf("x_scale", a.x_scale, *a.x, blocks) &&
         c.Shape("weight_scale", a.weight_scale,
                 {has_squares ? ScaleBlocksIn(outputs) : outputs, blocks}) &&
         c.Shape("bias", a.bias, {outputs});
}

}  // namespace

TREADLE_OPERATOR(linear_fp8, 7, CheckLinearFp8,
                 INPUT(x).Of(DataType::kFloat8E4M3FN),
                 INPUT(x_scale).Of(DataType::kFloat32),
                 INPUT(weight).Of(DataType::kFloat8E4M3FN),
                 INPUT(weight_scale).Of(DataType::kFloat32),
                 INPUT(bias).Optional(), INPUT(addend).Optional().Like("out"),
                 OUTPUT(out).MayBe("addend"));

}  // namespace treadle
