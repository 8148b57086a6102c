// GELU and its gradient.
#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in {
namespace {

// GELU is x times this share.
struct GeluShare {
  GeluShare(double x, bool by_tanh) {
    constexpr double kRoot = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    constexpr double kCubic = 0.044715;
    if (by_tanh) {
      const double tanh = std::tanh(kRoot * x * (1 + kCubic * x * x));
      value = (1 + tanh) / 2;
      slope = (1 - tanh * tanh) * kRoot * (1 + 3 * kCubic * x * x) / 2;
    } else {
      value = std::erfc(-x / std::numbers::sqrt2) / 2;
      slope = std::exp(-x * x / 2) * kRoot / 2;
    }
  }

  double value, slope;
};

}  // namespace

STAND_IN_OPERATOR(GeluV2, Handle self, int64_t approximate, Handle result) {
  STAND_IN_PLAN(p);
  const View x = p.In(self), out = p.Out(result);
  p.Require(x.is_float() && out.Matches(x), "floats of one dtype and shape");
  p.Require(approximate == 0 || approximate == 1, "the form 0 or 1");
  return p.Finish([=] {
    Values values = x.Load();
    for (double& value : values) {
      value *= GeluShare(value, approximate == 1).value;
    }
    out.Store(values);
  });
}

STAND_IN_OPERATOR(GeluBackwardV2, Handle grad_output, Handle self,
                  const char* approximate, Handle result) {
  STAND_IN_PLAN(p);
  const View grad = p.In(grad_output), x = p.In(self), out = p.Out(result);
  const std::string_view form = approximate != nullptr ? approximate : "";
  p.Require(x.is_float() && grad.type == x.type && out.type == x.type,
            "one float dtype");
  p.Require(Broadcast(grad.shape, x.shape) == out.shape,
            "shapes that broadcast");
  p.Require(form == "none" || form == "tanh", "the form none or tanh");
  return p.Finish([=, by_tanh = form == "tanh"] {
    const Values inputs = x.LoadAs(out.shape);
    Values values = grad.LoadAs(out.shape);
    for (size_t i = 0; i < values.size(); ++i) {
      const GeluShare share(inputs[i], by_tanh);
      values[i] *= share.value + inputs[i] * share.slope;
    }
    out.Store(values);
  });
}

}  // namespace treadle::stand_in
