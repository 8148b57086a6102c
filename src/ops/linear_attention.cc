// The checks and the C functions of treadle/ops/linear_attention.h.
#include "ops/linear_attention.h"

#include <cstdint>

#include "ops/check_heads.h"
#include "ops/define.h"

namespace treadle {
namespace {

bool CheckStarts(Checker& c, const treadle_tensor* starts, const char* name,
                 const treadle_tensor& x) {
  if (starts == nullptr) return true;
  if (x.shape[0] != 1) {
    return c.Fail("%s has shape %s, expected a batch of 1 as starts is given",
                  name, ShapeText(x).c_str());
  }
  return c.Rank("starts", starts, 1, 1) &&
         (starts->shape[0] > 0 ||
          c.Fail("starts is empty, expected at least one offset")) &&
         CheckOffsets(c, "starts", starts, x.shape[1]);
}

bool CheckLastExtent(Checker& c, const char* name, const treadle_tensor& x,
                     int most) {
  return (Extent(x, -1) >= 1 && Extent(x, -1) <= most) ||
         c.Fail("%s has shape %s, expected a last extent from 1 to %d", name,
                ShapeText(x).c_str(), most);
}

template <typename Args>
bool CheckDeltaState(Checker& c, const Args& a, const char* name,
                     const treadle_tensor* state) {
  return c.Shape(name, state,
                 {SequencesOf(*a.key, a.starts).count, a.value->shape[2],
                  a.key->shape[3], a.value->shape[3]});
}

template <typename Args>
bool CheckDeltaInputs(Checker& c, const Args& a) {
  constexpr int kMost = DeltaRuleInputs::kMostWidth;
  if (!c.Rank("query", a.query, 4, 4) || !c.Rank("value", a.value, 4, 4) ||
      !CheckLastExtent(c, "query", *a.query, kMost) ||
      !CheckLastExtent(c, "value", *a.value, kMost))
    return false;
  const int64_t heads = a.value->shape[2], key_heads = a.key->shape[2];
  if (heads == 0 || key_heads == 0 || heads % key_heads != 0) {
    return c.Fail(
        "value has shape %s and key has shape %s, expected some heads, and a "
        "multiple of the keys'",
        ShapeText(*a.value).c_str(), ShapeText(*a.key).c_str());
  }
  return c.Shape("value", a.value, *a.key, 2, {heads, a.value->shape[3]}) &&
         c.Shape("log_decay", a.log_decay, *a.value, 3, {}) &&
         c.Shape("beta", a.beta, *a.value, 3, {}) &&
         CheckStarts(c, a.starts, "query", *a.query) &&
         CheckDeltaState(c, a, "state", a.state) && c.Finite("scale", a.scale);
}

bool CheckDeltaRule(Checker& c, const GatedDeltaRuleArgs& a) {
  return CheckDeltaInputs(c, a) &&
         CheckDeltaState(c, a, "state_out", a.state_out);
}

bool CheckDeltaRuleBackward(Checker& c, const GatedDeltaRuleBackwardArgs& a) {
  return CheckDeltaInputs(c, a) &&
         CheckDeltaState(c, a, "grad_state_out", a.grad_state_out) &&
         CheckDeltaState(c, a, "grad_state", a.grad_state);
}

template <typename Args>
bool CheckLastInputs(Checker& c, const Args& a, const char* name,
                     const treadle_tensor* state) {
  return c.Shape(name, state,
                 {SequencesOf(*a.x, a.starts).count, a.weight->shape[1] - 1,
                  a.x->shape[2]});
}

template <typename Args>
bool CheckConvolutionInputs(Checker& c, const Args& a) {
  return c.Rank("x", a.x, 3, 3) && c.Rank("weight", a.weight, 2, 2) &&
         c.Shape("weight", a.weight, {a.x->shape[2], a.weight->shape[1]}) &&
         CheckLastExtent(c, "weight", *a.weight,
                         ConvolutionInputs::kMostTaps) &&
         c.Shape("bias", a.bias, {a.x->shape[2]}) &&
         CheckStarts(c, a.starts, "x", *a.x) &&
         CheckLastInputs(c, a, "state", a.state);
}

bool CheckConvolution(Checker& c, const CausalConv1dArgs& a) {
  return CheckConvolutionInputs(c, a) &&
         CheckLastInputs(c, a, "state_out", a.state_out);
}

bool CheckConvolutionBackward(Checker& c, const CausalConv1dBackwardArgs& a) {
  return CheckConvolutionInputs(c, a) &&
         c.Shape("grad_bias", a.grad_bias, {a.x->shape[2]}) &&
         CheckLastInputs(c, a, "grad_state_out", a.grad_state_out) &&
         CheckLastInputs(c, a, "grad_state", a.grad_state);
}

}  // namespace

#define TREADLE_DELTA_RULE_INPUTS                                         \
  INPUT(query), INPUT(key).Like("query"), INPUT(value), INPUT(log_decay), \
      INPUT(beta), INPUT(state).Optional().Of(DataType::kFloat32),        \
      INPUT(starts).Optional().Of(DataType::kInt32)

TREADLE_OPERATOR(
    gated_delta_rule, 11, CheckDeltaRule, TREADLE_DELTA_RULE_INPUTS,
    OUTPUT(out).Like("value"),
    OUTPUT(state_out).Optional().Of(DataType::kFloat32).MayBe("state"),
    REAL(scale), FLAG(normalize_qk));

TREADLE_OPERATOR(gated_delta_rule_backward, 17, CheckDeltaRuleBackward,
                 INPUT(grad_out).Like("value"),
                 INPUT(grad_state_out).Optional().Of(DataType::kFloat32),
                 TREADLE_DELTA_RULE_INPUTS, OUTPUT(grad_query).Like("query"),
                 OUTPUT(grad_key).Like("key"), OUTPUT(grad_value).Like("value"),
                 OUTPUT(grad_log_decay).Like("log_decay"),
                 OUTPUT(grad_beta).Like("beta"),
                 OUTPUT(grad_state).Optional().Of(DataType::kFloat32),
                 REAL(scale), FLAG(normalize_qk));

#define TREADLE_CONVOLUTION_INPUTS                                          \
  INPUT(x), INPUT(weight), INPUT(bias).Optional(), INPUT(state).Optional(), \
      INPUT(starts).Optional().Of(DataType::kInt32)

TREADLE_OPERATOR(causal_conv1d, 8, CheckConvolution, TREADLE_CONVOLUTION_INPUTS,
                 OUTPUT(out).Like("x"),
                 OUTPUT(state_out).Optional().MayBe("state"), FLAG(silu));

TREADLE_OPERATOR(causal_conv1d_backward, 12, CheckConvolutionBackward,
                 INPUT(grad_out).Like("x"), INPUT(grad_state_out).Optional(),
                 TREADLE_CONVOLUTION_INPUTS, OUTPUT(grad_x).Like("x"),
                 OUTPUT(grad_weight).Optional().Like("weight"),
                 OUTPUT(grad_bias).Optional(), OUTPUT(grad_state).Optional(),
                 FLAG(silu));

}  // namespace treadle
