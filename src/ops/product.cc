// The checks and the C functions of treadle/ops/product.h.
#include "treadle/ops/product.h"

#include <algorithm>

#include "ops/check_linear.h"
#include "ops/define.h"

namespace treadle {
namespace {

bool CheckLinear(Checker& c, const LinearArgs& a) {
  return CheckLinearShapes(c, {"x", a.x}, {"weight", a.weight},
                           {"out", a.out}) &&
         c.Shape("bias", a.bias, {a.weight->shape[0]});
}

bool CheckLinearBackward(Checker& c, const LinearBackwardArgs& a) {
  return CheckLinearShapes(c, {"x", a.x}, {"weight", a.weight},
                           {"grad_out", a.grad_out}) &&
         c.Shape("grad_bias", a.grad_bias, {a.weight->shape[0]});
}

int64_t ExtentOrOne(const treadle_tensor& tensor, int from_end) {
  return -from_end <= tensor.rank ? Extent(tensor, from_end) : 1;
}

template <typename Args>
bool CheckGemmShapes(Checker& c, const Args& args, const char* out_name,
                     const treadle_tensor* out) {
  const treadle_tensor& a = *args.a;
  const treadle_tensor& b = *args.b;
  if (!c.Rank("a", &a, 2) || !c.Rank("b", &b, 2) ||
      !c.Finite("alpha", args.alpha) || !c.Finite("beta", args.beta))
    return false;
  const bool trans_a = args.trans_a != 0;
  const bool trans_b = args.trans_b != 0;
  if (Extent(a, trans_a ? -2 : -1) != Extent(b, trans_b ? -1 : -2)) {
    return c.Fail(
        "a has shape %s%s and b has shape %s%s, expected equal inner extents",
        ShapeText(a).c_str(), trans_a ? " (transposed)" : "",
        ShapeText(b).c_str(), trans_b ? " (transposed)" : "");
  }
  treadle_tensor batch;
  batch.rank = std::max(a.rank, b.rank) - 2;
  for (int axis = 0; axis < batch.rank; ++axis) {
    const int64_t of_a = ExtentOrOne(a, axis - batch.rank - 2);
    const int64_t of_b = ExtentOrOne(b, axis - batch.rank - 2);
    if (of_a != of_b && of_a != 1 && of_b != 1) {
      return c.Fail(
          "a has shape %s and b has shape %s, expected leading axes that "
          "broadcast",
          ShapeText(a).c_str(), ShapeText(b).c_str());
    }
    batch.shape[axis] = of_a == 1 ? of_b : of_a;
  }
  return c.Shape(out_name, out, batch, batch.rank,
                 {Extent(a, trans_a ? -1 : -2), Extent(b, trans_b ? -2 : -1)});
}

bool CheckBroadcasts(Checker& c, const char* name, const treadle_tensor* tensor,
                     const treadle_tensor& out) {
  if (tensor == nullptr) return true;
  bool fits = tensor->rank <= out.rank;
  for (int from_end = -tensor->rank; fits && from_end < 0; ++from_end) {
    fits = Extent(*tensor, from_end) == 1 ||
           Extent(*tensor, from_end) == Extent(out, from_end);
  }
  return fits ||
         c.Fail("%s has shape %s, expected one that broadcasts to %s", name,
                ShapeText(*tensor).c_str(), ShapeText(out).c_str());
}

bool CheckGemm(Checker& c, const GemmArgs& a) {
  return CheckGemmShapes(c, a, "out", a.out) &&
         CheckBroadcasts(c, "c", a.c, *a.out) &&
         c.Shape("bias", a.bias, {Extent(*a.out, -1)}) &&
         (a.c != nullptr || a.beta == 0 ||
          c.Fail("beta is %g and c is not given, expected a c or a beta of 0",
                 a.beta));
}

bool CheckGemmBackward(Checker& c, const GemmBackwardArgs& a) {
  return CheckGemmShapes(c, a, "grad_out", a.grad_out) &&
         CheckBroadcasts(c, "grad_c", a.grad_c, *a.grad_out) &&
         c.Shape("grad_bias", a.grad_bias, {Extent(*a.grad_out, -1)});
}

}  // namespace

TREADLE_OPERATOR(linear, 5, CheckLinear, INPUT(x), INPUT(weight),
                 INPUT(bias).Optional(), OUTPUT(out), FLAG(allow_tf32));

TREADLE_OPERATOR(gemm, 10, CheckGemm, INPUT(a), INPUT(b), INPUT(c).Optional(),
                 INPUT(bias).Optional(), OUTPUT(out).MayBe("c"), REAL(alpha),
                 REAL(beta), FLAG(trans_a), FLAG(trans_b), FLAG(allow_tf32));

TREADLE_OPERATOR(linear_backward, 7, CheckLinearBackward, INPUT(grad_out),
                 INPUT(x), INPUT(weight), OUTPUT(grad_x).Optional().Like("x"),
                 OUTPUT(grad_weight).Optional().Like("weight"),
                 OUTPUT(grad_bias).Optional(), FLAG(allow_tf32));

TREADLE_OPERATOR(gemm_backward, 12, CheckGemmBackward, INPUT(grad_out),
                 INPUT(a), INPUT(b), OUTPUT(grad_a).Optional().Like("a"),
                 OUTPUT(grad_b).Optional().Like("b"), OUTPUT(grad_c).Optional(),
                 OUTPUT(grad_bias).Optional(), REAL(alpha), REAL(beta),
                 FLAG(trans_a), FLAG(trans_b), FLAG(allow_tf32));

}  // namespace treadle
