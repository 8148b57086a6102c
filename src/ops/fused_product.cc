// The checks and the C functions of treadle/ops/fused_product.h.
#include "treadle/ops/fused_product.h"

#include "ops/check_linear.h"
#include "ops/define.h"

namespace treadle {
namespace {

template <typename Args>
bool CheckNorm(Checker& c, const Args& a, const treadle_tensor& input) {
  return c.Shape("norm_weight", a.norm_weight, {Extent(input, -1)}) &&
         c.NotNegative("norm_eps", a.norm_eps);
}

bool CheckGatedLinear(Checker& c, const GatedLinearArgs& a) {
  return CheckLinearShapes(c, {"x", a.x}, {"gate_weight", a.gate_weight},
                           {"out", a.out}) &&
         CheckNorm(c, a, *a.x) && c.Together("gate", a.gate, "up", a.up) &&
         c.SameType("gate", a.gate, "out", *a.out) &&
         c.SameType("up", a.up, "out", *a.out) && CheckActivation(c, a) &&
         c.Together("lora_x", a.lora_x, "lora_gate_weight",
                    a.lora_gate_weight) &&
         c.Together("lora_x", a.lora_x, "lora_up_weight", a.lora_up_weight) &&
         (a.lora_x == nullptr ||
          CheckLinearShapes(c, {"lora_x", a.lora_x},
                            {"lora_gate_weight", a.lora_gate_weight},
                            {"out", a.out}));
}

bool CheckGateUpGradients(Checker& c, const GateUpGradientsArgs& a) {
  return CheckLinearShapes(c, {"gate", a.gate}, {"weight", a.weight},
                           {"grad_out", a.grad_out}) &&
         CheckActivation(c, a) &&
         c.Together("lora_grad", a.lora_grad, "lora_weight", a.lora_weight) &&
         (a.lora_grad == nullptr ||
          CheckLinearShapes(c, {"gate", a.gate}, {"lora_weight", a.lora_weight},
                            {"lora_grad", a.lora_grad}));
}

bool CheckLinearSum(Checker& c, const LinearSumArgs& a) {
  for (int64_t i = 0; i < a.count; ++i) {
    if (!CheckLinearShapes(c, {"an entry of inputs", a.inputs[i]},
                           {"an entry of weights", a.weights[i]},
                           {"out", a.out}))
      return false;
  }
  if (a.count == 0) return c.Fail("count is 0, expected at least 1");
  return c.Shape("bias", a.bias, {Extent(*a.out, -1)});
}

bool CheckLinearList(Checker& c, const LinearListArgs& a) {
  for (int64_t i = 0; i < a.count; ++i) {
    if (!CheckLinearShapes(c, {"an entry of inputs", a.inputs[i]},
                           {"an entry of weights", a.weights[i]},
                           {"an entry of outs", a.outs[i]}) ||
        !c.Shape("an entry of biases",
                 a.biases != nullptr ? a.biases[i] : nullptr,
                 {a.weights[i]->shape[0]}) ||
        !CheckNorm(c, a, *a.inputs[i]))
      return false;
  }
  return true;
}

}  // namespace

TREADLE_OPERATOR(gated_linear, 8, CheckGatedLinear, INPUT(x),
                 INPUT(gate_weight), INPUT(up_weight).Like("gate_weight"),
                 OUTPUT(out), OUTPUT(gate).Optional().Like("out"),
                 OUTPUT(up).Optional().Like("out"), FLAG(gelu), FLAG(exact),
                 INPUT(lora_x).Optional(), INPUT(lora_gate_weight).Optional(),
                 INPUT(lora_up_weight).Optional().Like("lora_gate_weight"),
                 INPUT(norm_weight).Optional(), REAL(norm_eps));

TREADLE_OPERATOR(gate_up_gradients, 9, CheckGateUpGradients, INPUT(grad_out),
                 INPUT(weight), INPUT(gate), INPUT(up).Like("gate"),
                 OUTPUT(grad_gate).Like("gate"), OUTPUT(grad_up).Like("gate"),
                 OUTPUT(hidden).Optional().Like("gate"), FLAG(gelu),
                 FLAG(exact), INPUT(lora_grad).Optional(),
                 INPUT(lora_weight).Optional());

TREADLE_OPERATOR(linear_sum, 4, CheckLinearSum, LENGTH(count), INPUTS(inputs),
                 INPUTS(weights), OUTPUT(out), INPUT(bias).Optional());

TREADLE_OPERATOR(linear_list, 5, CheckLinearList, LENGTH(count), INPUTS(inputs),
                 INPUTS(weights), OUTPUTS(outs), INPUTS(biases).Optional(),
                 INPUT(norm_weight).Optional(), REAL(norm_eps));

}  // namespace treadle
