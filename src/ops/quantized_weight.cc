// The checks and the C functions of treadle/ops/quantized_weight.h.
#include "ops/quantized_weight.h"

#include "ops/check_codes.h"
#include "ops/define.h"

namespace treadle {
namespace {

template <typename Args>
bool CheckQuantizedWeight(Checker& c, const Args& a) {
  return c.Rank("weight", a.weight, 2, 2) && c.Rank("scale", a.scale, 2, 2) &&
         CheckCodes(c, {"weight", ""}, *a.weight, *a.scale, a.zero_point,
                    a.group);
}

bool CheckLinearQuantized(Checker& c, const LinearQuantizedArgs& a) {
  return CheckQuantizedWeight(c, a) && c.Rank("x", a.x, 1) &&
         c.RowsOf("x", a.x, *a.x, InputsOf(*a.weight)) &&
         c.RowsOf("out", a.out, *a.x, a.weight->shape[0]) &&
         c.Shape("bias", a.bias, {a.weight->shape[0]});
}

bool CheckLinearQuantizedBackward(Checker& c,
                                  const LinearQuantizedBackwardArgs& a) {
  return CheckQuantizedWeight(c, a) && c.Rank("grad_out", a.grad_out, 1) &&
         c.RowsOf("grad_out", a.grad_out, *a.grad_out, a.weight->shape[0]) &&
         c.RowsOf("grad_x", a.grad_x, *a.grad_out, InputsOf(*a.weight)) &&
         c.Shape("grad_bias", a.grad_bias, {a.weight->shape[0]});
}

bool CheckDequantize(Checker& c, const DequantizeArgs& a) {
  return CheckQuantizedWeight(c, a) &&
         c.RowsOf("out", a.out, *a.weight, InputsOf(*a.weight));
}

}  // namespace

#define TREADLE_QUANTIZED_WEIGHT          \
  INPUT(weight).Of(kCodes), INPUT(scale), \
      INPUT(zero_point).Optional().Of(DataType::kInt8).Like("scale")

TREADLE_OPERATOR(linear_quantized, 7, CheckLinearQuantized, INPUT(x),
                 TREADLE_QUANTIZED_WEIGHT, INPUT(bias).Optional(), OUTPUT(out),
                 INTEGER(group));

TREADLE_OPERATOR(linear_quantized_backward, 7, CheckLinearQuantizedBackward,
                 INPUT(grad_out), TREADLE_QUANTIZED_WEIGHT,
                 OUTPUT(grad_x).Optional(), OUTPUT(grad_bias).Optional(),
                 INTEGER(group));

TREADLE_OPERATOR(dequantize, 5, CheckDequantize, TREADLE_QUANTIZED_WEIGHT,
                 OUTPUT(out), INTEGER(group));

#undef TREADLE_QUANTIZED_WEIGHT

}  // namespace treadle
