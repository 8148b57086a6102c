// The checks that plain and quantised experts share.
#ifndef TREADLE_OPS_CHECK_EXPERTS_H_
#define TREADLE_OPS_CHECK_EXPERTS_H_

#include <cinttypes>
#include <cstdint>
#include <initializer_list>

#include "ops/check_linear.h"
#include "ops/check_silu.h"
#include "treadle/ops/experts.h"

namespace treadle {

// Kernels keep a counter for each expert in shared memory, and count the rest
// in 32 bits.
inline constexpr int64_t kMostExperts = 4096;
inline constexpr int64_t kMostChoices = int64_t{1} << 30;
inline constexpr int64_t kMostWidth = int64_t{1} << 24;

inline bool CheckExpertCount(Checker& c, NamedTensor owner, int64_t experts) {
  return (experts >= 1 && experts <= kMostExperts) ||
         c.Fail("%s has shape %s, expected from 1 to %" PRId64 " experts",
                owner.name, ShapeText(*owner.tensor).c_str(), kMostExperts);
}

inline bool HaveTypeOfX(Checker& c, const treadle_tensor& x,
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

inline bool CheckExperts(Checker& c, const ExpertsArgs& a) {
  return CheckBlock(c, a) &&
         c.Shape("gate_up_bias", a.gate_up_bias, *a.gate_up, 2, {}) &&
         HaveTypeOfX(c, *a.x,
                     {{"gate_up_bias", a.gate_up_bias}, {"out", a.out}});
}

inline bool CheckExpertsBackward(Checker& c, const ExpertsBackwardArgs& a) {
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

}  // namespace treadle

#endif  // TREADLE_OPS_CHECK_EXPERTS_H_
