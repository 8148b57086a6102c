// The checks and the C functions of treadle/ops/quantized.h.
#include "treadle/ops/quantized.h"

#include "ops/define.h"
#include "ops/float8.h"

namespace treadle {
namespace {

template <typename Args>
bool CheckQuantized(Checker& c, const Args& a, int64_t width) {
  if ((a.scale == nullptr) == (a.scale_out == nullptr)) {
    return c.Fail("%s of scale and scale_out given, expected exactly one",
                  a.scale == nullptr ? "neither" : "both");
  }
  if (a.scale_block != 0 &&
      (a.scale_block != kScaleBlock || a.scale != nullptr)) {
    return c.Fail("scale_block is %" PRId64
                  ", expected 0, or 128 with scale_out",
                  a.scale_block);
  }
  if (a.scale_block != 0 && width % a.scale_block != 0) {
    return c.Fail(
        "x has shape %s, expected a result whose width is a multiple of 128",
        ShapeText(*a.x).c_str());
  }
  return c.RowsOf("out", a.out, *a.x, width) &&
         c.OneElement("scale", a.scale) &&
         c.RowsOf("scale_out", a.scale_out, *a.x,
                  a.scale_block != 0 ? width / a.scale_block : 1);
}

bool CheckNorm(Checker& c, const RmsNormFp8Args& a) {
  return c.Rank("x", a.x, 1) &&
         c.Shape("weight", a.weight, {Extent(*a.x, -1)}) &&
         c.NotNegative("eps", a.eps) &&
         c.Finite("weight_offset", a.weight_offset) &&
         CheckQuantized(c, a, Extent(*a.x, -1));
}

bool CheckSiluAndMul(Checker& c, const SiluAndMulFp8Args& a) {
  return c.Rank("x", a.x, 1) &&
         (Extent(*a.x, -1) % 2 == 0 ||
          c.Fail("x has shape %s, expected an even last extent",
                 ShapeText(*a.x).c_str())) &&
         CheckQuantized(c, a, Extent(*a.x, -1) / 2);
}

}  // namespace

TREADLE_OPERATOR(rms_norm_fp8, 9, CheckNorm, INPUT(x),
                 OUTPUT(residual).Optional().Like("x"),
                 INPUT(weight).Optional(),
                 INPUT(scale).Optional().Of(DataType::kFloat32),
                 OUTPUT(out).Of(DataType::kFloat8E4M3FN),
                 OUTPUT(scale_out).Optional().Of(DataType::kFloat32),
                 INTEGER(scale_block), REAL(eps), REAL(weight_offset));

TREADLE_OPERATOR(silu_and_mul_fp8, 5, CheckSiluAndMul, INPUT(x),
                 INPUT(scale).Optional().Of(DataType::kFloat32),
                 OUTPUT(out).Of(DataType::kFloat8E4M3FN),
                 OUTPUT(scale_out).Optional().Of(DataType::kFloat32),
                 INTEGER(scale_block));

}  // namespace treadle
