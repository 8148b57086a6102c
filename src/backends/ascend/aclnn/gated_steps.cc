#include "backends/ascend/aclnn/gated_steps.h"

#include <cstdint>
#include <vector>

#include "backends/ascend/aclnn/arithmetic.h"

namespace treadle::ascend {
namespace aclnn {

TREADLE_ACLNN_OPERATOR(GeluBackwardV2, T, T, const char*, T);
TREADLE_ACLNN_OPERATOR(GeluV2, T, int64_t, T);

}  // namespace aclnn
namespace {

// An input in f32, held to a limit. CANN does not say that its own clamp keeps
// a NaN, and the gradient needs the masks anyway.
class Limited {
 public:
  Limited(Sequence& s, const Tensor& input, float limit, bool on_both_sides)
      : sequence_(s) {
    if (limit == SiluOptions::kNoLimit) {
      values_ = s.Input(input, kF32);
      return;
    }
    values_ = s.Clone(input, kF32);
    Replace(Compare(s, aclnn::kGtScalar, values_, limit), limit);
    if (on_both_sides) {
      Replace(Compare(s, aclnn::kGtScalar, Scaled(s, values_, -1), limit),
              -limit);
    }
  }

  const Tensor& values() const { return values_; }

  // Zeroes the gradient where the input lay beyond the limit.
  Tensor PassBack(const Tensor& gradient) const {
    for (const Tensor& mask : masks_) {
      sequence_.Call(aclnn::kInplaceMaskedFillScalar, gradient, mask, 0.0F);
    }
    return gradient;
  }

 private:
  void Replace(const Tensor& mask, float bound) {
    sequence_.Call(aclnn::kInplaceMaskedFillScalar, values_, mask, bound);
    masks_.push_back(mask);
  }

  Sequence& sequence_;
  Tensor values_;
  std::vector<Tensor> masks_;
};

}  // namespace

void GeluBySteps(Sequence& s, const GatedTensors& tensors, bool exact) {
  if (ElementCount(tensors.inputs.gate) == 0) return;
  const Tensor gate = s.Input(tensors.inputs.gate, kF32);
  const Tensor value = s.Input(tensors.inputs.value, kF32);
  const Tensor activated = Apply(s, aclnn::kGeluV2, gate, exact ? 0 : 1);
  if (tensors.out != nullptr) {
    s.Deliver(*tensors.out, Times(s, activated, value));
  }
  if (tensors.grad_out == nullptr) return;
  const Tensor grad_out = s.Input(*tensors.grad_out, kF32);
  s.Deliver(tensors.gradients.value, Times(s, grad_out, activated));
  s.Deliver(tensors.gradients.gate,
            Apply(s, aclnn::kGeluBackwardV2, Times(s, grad_out, value), gate,
                  exact ? "none" : "tanh"));
}

void SiluBySteps(Sequence& s, const GatedTensors& tensors,
                 const SiluOptions& options) {
  if (ElementCount(tensors.inputs.gate) == 0) return;
  const Limited gate(s, tensors.inputs.gate, options.limit, false);
  const Limited up(s, tensors.inputs.value, options.limit, true);
  const Tensor value = options.up_offset != 0
                           ? Shifted(s, up.values(), options.up_offset)
                           : up.values();
  const Tensor z = Scaled(s, gate.values(), options.alpha);
  const Tensor sigmoid = Apply(s, aclnn::kSigmoid, z);
  const Tensor activated = Times(s, gate.values(), sigmoid);
  if (tensors.out != nullptr) {
    s.Deliver(*tensors.out, Times(s, activated, value));
  }
  if (tensors.grad_out == nullptr) return;
  const Tensor grad_out = s.Input(*tensors.grad_out, kF32);
  const Tensor rest = Apply(s, aclnn::kSigmoid, Scaled(s, z, -1));
  const Tensor slope = Times(s, sigmoid, Shifted(s, Times(s, z, rest), 1));
  s.Deliver(tensors.gradients.value,
            up.PassBack(Times(s, grad_out, activated)));
  s.Deliver(tensors.gradients.gate,
            gate.PassBack(Times(s, Times(s, grad_out, value), slope)));
}

}  // namespace treadle::ascend
