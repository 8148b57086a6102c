// The checks and the C functions of treadle/ops/experts.h.
#include "treadle/ops/experts.h"

#include <cstdint>
#include <initializer_list>

#include "ops/check_linear.h"
#include "ops/check_silu.h"
#include "ops/define.h"

namespace treadle {
namespace {

// Kernels keep a counter for each expert in shared memory, and count the rest
// in 32 bits.
constexpr int64_t kMostExperts = 4096;
constexpr int64_t kMostChoices = int64_t{1} << 30;
constexpr int64_t kMostWidth = int64_t{1} << 24;

bool CheckExpertCount(Checker& c, NamedTensor owner, int64_t experts) {
  return (experts >= 1 && experts <= kMostExperts) ||
         c.Fail("%s has shape %s, expected from 1 to %" PRId64 " experts",
                owner.name, ShapeText(*owner.tensor).c_str(), kMostExperts);
}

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

bool HaveTypeOfX(Checker& c, const treadle_tensor& x,
                 std::initializer_list<NamedTensor> tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!c.SameType(name, tensor, "x", x)) return false;
  }
  return true;
}

template <typename Args>
bool CheckGate(Checker& c, const Args& a) {
  const bool has_options =
      a.limit != 0 || a.alpha_minus_one != 0 || a.up_offset != 0;
  return CheckActivation(c, a) && CheckSiluOptions(c, a) &&
         (a.gelu == 0 || !has_options ||
          c.Fail("gelu is set with limit, alpha or up_offset, expected them "
                 "only with SiLU"));
}

// What the forward and the backward both take.
template <typename Args>
bool CheckBlock(Checker& c, const Args& a) {
  if (!c.Rank("x", a.x, 2, 2) || !c.Rank("ids", a.ids, 2, 2) ||
      !c.Rank("down", a.down, 3, 3) ||
      !CheckExpertCount(c, {"down", a.down}, a.down->shape[0]))
    return false;
  const int64_t tokens = a.x->shape[0], width = a.x->shape[1];
  const int64_t experts = a.down->shape[0], inner = a.down->shape[2];
  if (!c.RowsOf("ids", a.ids, *a.x, a.ids->shape[1])) return false;
  const int64_t choices = ElementCount(*a.ids);
  if (choices > kMostChoices || tokens > kMostChoices || width > kMostWidth ||
      inner > kMostWidth) {
    return c.Fail(
        "ids has shape %s and down %s, expected at most 2^30 ids and widths of "
        "at most 2^24",
        ShapeText(*a.ids).c_str(), ShapeText(*a.down).c_str());
  }
  constexpr int64_t kNoExpert = -1;
  return c.Shape("down", a.down, {experts, width, inner}) &&
         c.Shape("gate_up", a.gate_up, {experts, 2 * inner, width}) &&
         c.Shape("down_bias", a.down_bias, {experts, width}) &&
         c.Shape("projected", a.projected, {choices, 2 * inner}) &&
         HaveTypeOfX(c, *a.x,
                     {{"gate_up", a.gate_up},
                      {"down", a.down},
                      {"down_bias", a.down_bias},
                      {"projected", a.projected}}) &&
         CheckGate(c, a) &&
         c.IndicesBelow("ids, in which -1 and the number of experts mean none,",
                        *a.ids, experts + 1, &kNoExpert);
}

bool CheckExperts(Checker& c, const ExpertsArgs& a) {
  return CheckBlock(c, a) &&
         c.Shape("gate_up_bias", a.gate_up_bias, *a.gate_up, 2, {}) &&
         HaveTypeOfX(c, *a.x,
                     {{"gate_up_bias", a.gate_up_bias}, {"out", a.out}});
}

bool CheckExpertsBackward(Checker& c, const ExpertsBackwardArgs& a) {
  return CheckBlock(c, a) &&
         c.Shape("grad_gate_up_bias", a.grad_gate_up_bias, *a.gate_up, 2, {}) &&
         c.Shape("grad_down_bias", a.grad_down_bias, *a.down, 2, {}) &&
         HaveTypeOfX(c, *a.x,
                     {{"grad_out", a.grad_out},
                      {"grad_x", a.grad_x},
                      {"grad_gate_up", a.grad_gate_up},
                      {"grad_down", a.grad_down},
                      {"grad_gate_up_bias", a.grad_gate_up_bias},
                      {"grad_down_bias", a.grad_down_bias}});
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
