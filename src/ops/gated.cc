// The checks and the C functions of treadle/ops/gated.h.
#include "treadle/ops/gated.h"

#include "ops/check_silu.h"
#include "ops/define.h"

namespace treadle {
namespace {

bool CheckHalf(Checker& c, const treadle_tensor& x, int64_t dim,
               const char* name, const treadle_tensor* half) {
  if (!c.Rank("x", &x, 1)) return false;
  if (dim < -x.rank || dim >= x.rank) {
    return c.Fail("dim is %" PRId64 ", expected %d to %d for x of shape %s",
                  dim, -x.rank, x.rank - 1, ShapeText(x).c_str());
  }
  const int64_t axis = dim < 0 ? dim + x.rank : dim;
  if (x.shape[axis] % 2 != 0) {
    return c.Fail("x has shape %s, expected an even extent along dim %" PRId64,
                  ShapeText(x).c_str(), dim);
  }
  treadle_tensor expected = x;
  expected.shape[axis] /= 2;
  return c.Shape(name, half, expected, x.rank, {});
}

template <typename Args>
bool CheckHalves(Checker& c, const Args& a) {
  return CheckHalf(c, *a.x, a.dim, "out", a.out) && CheckSiluOptions(c, a);
}

template <typename Args>
bool CheckHalvesBackward(Checker& c, const Args& a) {
  return CheckHalf(c, *a.x, a.dim, "grad_out", a.grad_out) &&
         CheckSiluOptions(c, a);
}

}  // namespace

TREADLE_OPERATOR(silu_and_mul, 3, CheckHalves, INPUT(x), OUTPUT(out),
                 INTEGER(dim), REAL(limit), REAL(alpha_minus_one),
                 REAL(up_offset));

TREADLE_OPERATOR(swiglu, 3, CheckSiluOptions, INPUT(x), INPUT(gate).Like("x"),
                 OUTPUT(out).Like("x").MayBe("x gate"), REAL(limit),
                 REAL(alpha_minus_one), REAL(up_offset));

TREADLE_OPERATOR(gelu_and_mul, 4, CheckHalves, INPUT(x), OUTPUT(out),
                 INTEGER(dim), FLAG(exact));

TREADLE_OPERATOR(geglu, 4, CheckSiluOptions, INPUT(x), INPUT(gate).Like("x"),
                 OUTPUT(out).Like("x").MayBe("x gate"), FLAG(exact));

TREADLE_OPERATOR(silu_and_mul_backward, 5, CheckHalvesBackward, INPUT(grad_out),
                 INPUT(x), OUTPUT(grad_x).Like("x").MayBe("x"),
                 OUTPUT(out).Optional().Like("grad_out").MayBe("grad_out"),
                 INTEGER(dim), REAL(limit), REAL(alpha_minus_one),
                 REAL(up_offset));

TREADLE_OPERATOR(swiglu_backward, 6, CheckSiluOptions,
                 INPUT(grad_out).Like("x"), INPUT(x), INPUT(gate).Like("x"),
                 OUTPUT(grad_x).Like("x").MayBe("grad_out x gate"),
                 OUTPUT(grad_gate).Like("x").MayBe("grad_out x gate"),
                 OUTPUT(out).Optional().Like("x").MayBe("grad_out x gate"),
                 REAL(limit), REAL(alpha_minus_one), REAL(up_offset));

TREADLE_OPERATOR(gelu_and_mul_backward, 6, CheckHalvesBackward, INPUT(grad_out),
                 INPUT(x), OUTPUT(grad_x).Like("x").MayBe("x"),
                 OUTPUT(out).Optional().Like("grad_out").MayBe("grad_out"),
                 INTEGER(dim), FLAG(exact));

TREADLE_OPERATOR(geglu_backward, 7, CheckSiluOptions, INPUT(grad_out).Like("x"),
                 INPUT(x), INPUT(gate).Like("x"),
                 OUTPUT(grad_x).Like("x").MayBe("grad_out x gate"),
                 OUTPUT(grad_gate).Like("x").MayBe("grad_out x gate"),
                 OUTPUT(out).Optional().Like("x").MayBe("grad_out x gate"),
                 FLAG(exact));

}  // namespace treadle
