// The checks and the C functions of treadle/ops/experts.h.
#include "treadle/ops/experts.h"

#include <cstdint>

#include "ops/check_experts.h"
#include "ops/define.h"

namespace treadle {
namespace {

bool CheckLogits(Checker& c, const treadle_tensor& logits, double scale) {
  return c.Rank("logits", &logits, 2, 2) &&
         CheckExpertCount(c, {"logits", &logits}, logits.shape[1]) &&
         c.Finite("scale", scale);
}

bool CheckRoute(Checker& c, const RouteArgs& a) {
  if (!CheckLogits(c, *a.logits, a.scale)) return false;
  const int64_t experts = a.logits->shape[1];
  if (a.groups < 1 || experts % a.groups != 0) {
    return c.Fail("groups is %" PRId64 ", expected a divisor of the %" PRId64
                  " experts",
                  a.groups, experts);
  }
  if (a.top_groups < 1 || a.top_groups > a.groups) {
    return c.Fail("top_groups is %" PRId64 ", expected 1 to %" PRId64,
                  a.top_groups, a.groups);
  }
  const int64_t eligible = experts / a.groups * a.top_groups;
  if (a.top_k < 1 || a.top_k > eligible) {
    return c.Fail("top_k is %" PRId64 ", expected 1 to %" PRId64, a.top_k,
                  eligible);
  }
  return c.Shape("bias", a.bias, {experts}) &&
         c.RowsOf("weights", a.weights, *a.logits, a.top_k);
}

bool CheckRouteBackward(Checker& c, const RouteBackwardArgs& a) {
  if (!CheckLogits(c, *a.logits, a.scale) || !c.Rank("ids", a.ids, 2, 2))
    return false;
  const int64_t experts = a.logits->shape[1], top_k = a.ids->shape[1];
  if (top_k < 1 || top_k > experts) {
    return c.Fail("ids has shape %s, expected 1 to %" PRId64 " for each token",
                  ShapeText(*a.ids).c_str(), experts);
  }
  return c.RowsOf("ids", a.ids, *a.logits, top_k) &&
         c.IndicesBelow("ids", *a.ids, experts);
}

}  // namespace

TREADLE_OPERATOR(route, 10, CheckRoute, INPUT(logits), INPUT(bias).Optional(),
                 OUTPUT(weights).Of(DataType::kFloat32),
                 OUTPUT(ids).Of(kIndices).Like("weights"), INTEGER(top_k),
                 FLAG(sigmoid), FLAG(renormalize), INTEGER(groups),
                 INTEGER(top_groups), REAL(scale));

TREADLE_OPERATOR(route_backward, 7, CheckRouteBackward,
                 INPUT(grad_weights).Like("ids"), INPUT(logits),
                 INPUT(ids).Of(kIndices), OUTPUT(grad_logits).Like("logits"),
                 FLAG(sigmoid), FLAG(renormalize), REAL(scale));

TREADLE_OPERATOR(experts, 15, CheckExperts, INPUT(x),
                 INPUT(weights).Like("ids"), INPUT(ids).Of(kIndices),
                 INPUT(gate_up), INPUT(down), INPUT(gate_up_bias).Optional(),
                 INPUT(down_bias).Optional(), OUTPUT(out).Like("x"),
                 OUTPUT(projected).Optional(), FLAG(interleaved), FLAG(gelu),
                 FLAG(exact), REAL(limit), REAL(alpha_minus_one),
                 REAL(up_offset));

TREADLE_OPERATOR(experts_backward, 20, CheckExpertsBackward,
                 INPUT(grad_out).Like("x"), INPUT(x),
                 INPUT(weights).Like("ids"), INPUT(ids).Of(kIndices),
                 INPUT(gate_up), INPUT(down), INPUT(down_bias).Optional(),
                 INPUT(projected), OUTPUT(grad_x).Optional().Like("x"),
                 OUTPUT(grad_weights).Optional().Like("ids"),
                 OUTPUT(grad_gate_up).Optional().Like("gate_up"),
                 OUTPUT(grad_down).Optional().Like("down"),
                 OUTPUT(grad_gate_up_bias).Optional(),
                 OUTPUT(grad_down_bias).Optional(), FLAG(interleaved),
                 FLAG(gelu), FLAG(exact), REAL(limit), REAL(alpha_minus_one),
                 REAL(up_offset));

}  // namespace treadle
