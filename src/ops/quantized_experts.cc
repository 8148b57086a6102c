// The checks and the C functions of treadle/ops/quantized_experts.h.
#include "ops/quantized_experts.h"

#include "ops/check_codes.h"
#include "ops/check_experts.h"
#include "ops/define.h"

namespace treadle {
namespace {

bool CheckStackedCodes(Checker& c, CodeNames names, const char* scale_name,
                       const StackedCodes& x) {
  return c.Rank(names.codes, x.codes, 3, 3) &&
         c.Rank(scale_name, x.scale, 3, 3) &&
         c.Shape(scale_name, x.scale, *x.codes, 1,
                 {x.scale->shape[1], x.scale->shape[2]}) &&
         CheckCodes(c, names, *x.codes, *x.scale, x.zero_point, x.group);
}

// A message on a weight's shape counts its codes, not the words that hold them.
template <auto kCheckPlain, typename Args>
bool CheckQuantizedBlock(Checker& c, const Args& a) {
  if (!CheckStackedCodes(c, {"gate_up", "gate_up_"}, "gate_up_scale",
                         GateUpCodesOf(a)) ||
      !CheckStackedCodes(c, {"down", "down_"}, "down_scale", DownCodesOf(a)))
    return false;
  Tensor gate_up = GateUpCodesOf(a).Extents(), down = DownCodesOf(a).Extents();
  gate_up.dtype = down.dtype = a.x->dtype;
  return kCheckPlain(c, PlainArgsOf(a, gate_up, down));
}

}  // namespace

#define TREADLE_QUANTIZED_EXPERTS_INPUTS                         \
  INPUT(x), INPUT(weights).Like("ids"), INPUT(ids).Of(kIndices), \
      INPUT(gate_up).Of(kCodes), INPUT(gate_up_scale),           \
      INPUT(gate_up_zero_point)                                  \
          .Optional()                                            \
          .Of(DataType::kInt8)                                   \
          .Like("gate_up_scale"),                                \
      INPUT(down).Of(kCodes), INPUT(down_scale),                 \
      INPUT(down_zero_point).Optional().Of(DataType::kInt8).Like("down_scale")

#define TREADLE_QUANTIZED_EXPERTS_OPTIONS                                     \
  INTEGER(gate_up_group), INTEGER(down_group), FLAG(interleaved), FLAG(gelu), \
      FLAG(exact), REAL(limit), REAL(alpha_minus_one), REAL(up_offset)

TREADLE_OPERATOR(experts_quantized, 21, CheckQuantizedBlock<CheckExperts>,
                 TREADLE_QUANTIZED_EXPERTS_INPUTS,
                 INPUT(gate_up_bias).Optional(), INPUT(down_bias).Optional(),
                 OUTPUT(out).Like("x"), OUTPUT(projected).Optional(),
                 TREADLE_QUANTIZED_EXPERTS_OPTIONS);

TREADLE_OPERATOR(experts_quantized_backward, 24,
                 CheckQuantizedBlock<CheckExpertsBackward>,
                 INPUT(grad_out).Like("x"), TREADLE_QUANTIZED_EXPERTS_INPUTS,
                 INPUT(down_bias).Optional(), INPUT(projected),
                 OUTPUT(grad_x).Optional().Like("x"),
                 OUTPUT(grad_weights).Optional().Like("ids"),
                 OUTPUT(grad_gate_up_bias).Optional(),
                 OUTPUT(grad_down_bias).Optional(),
                 TREADLE_QUANTIZED_EXPERTS_OPTIONS);

}  // namespace treadle
