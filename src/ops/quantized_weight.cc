// The checks and the C functions of treadle/ops/quantized_weight.h.
#include "ops/quantized_weight.h"

#include "ops/define.h"

namespace treadle {
namespace {

constexpr TypeSet kCodes = Only(DataType::kFloat8E4M3FN) |
                           Only(DataType::kInt8) | Only(DataType::kInt32);

int64_t InputsOf(const treadle_tensor& weight) {
  return weight.shape[1] * CodesPerElement(TypeOf(weight));
}

template <typename Args>
bool CheckQuantizedWeight(Checker& c, const Args& a) {
  if (!c.Rank("weight", a.weight, 2, 2) || !c.Rank("scale", a.scale, 2, 2))
    return false;
  if (a.group < 0)
    return c.Fail("group is %" PRId64 ", expected at least 0", a.group);
  if (a.weight->shape[1] > INT64_MAX / 16)
    return c.Fail("weight has too many columns");
  if (a.zero_point != nullptr && TypeOf(*a.weight) == DataType::kFloat8E4M3FN)
    return c.Fail("zero_point is given, expected none with a float8 weight");
  const int64_t n = a.weight->shape[0];
  const int64_t blocks = GroupCount(n, kScaledRows);
  const int64_t groups = GroupCount(InputsOf(*a.weight), a.group);
  return ((a.scale->shape[0] == n || a.scale->shape[0] == blocks) &&
          a.scale->shape[1] == groups) ||
         c.Fail("scale has shape %s, expected [%" PRId64 ", %" PRId64
                "] or [%" PRId64 ", %" PRId64 "] for a weight of %" PRId64
                " inputs and a group of %" PRId64,
                ShapeText(*a.scale).c_str(), n, groups, blocks, groups,
                InputsOf(*a.weight), a.group);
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
