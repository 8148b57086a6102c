#include "backends/ascend/aclnn/gated_steps.h"

#include <algorithm>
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

// Temporaries, for those outputs that the call has.
struct GatedResults {
  Tensor out, grad_gate, grad_value;
};

GatedResults GeluOf(Sequence& s, const GatedTensors& tensors, bool exact) {
  const Tensor gate = s.Input(tensors.inputs.gate, kF32);
  const Tensor value = s.Input(tensors.inputs.value, kF32);
  const Tensor activated = Apply(s, aclnn::kGeluV2, gate, exact ? 0 : 1);
  GatedResults results;
  if (tensors.out) results.out = Times(s, activated, value);
  if (!tensors.grad_out) return results;
  const Tensor grad_out = s.Input(*tensors.grad_out, kF32);
  results.grad_value = Times(s, grad_out, activated);
  results.grad_gate =
      Apply(s, aclnn::kGeluBackwardV2, Times(s, grad_out, value), gate,
            exact ? "none" : "tanh");
  return results;
}

GatedResults SiluOf(Sequence& s, const GatedTensors& tensors,
                    const SiluOptions& options) {
  const Limited gate(s, tensors.inputs.gate, options.limit, false);
  const Limited up(s, tensors.inputs.value, options.limit, true);
  const Tensor value = options.up_offset != 0
                           ? Shifted(s, up.values(), options.up_offset)
                           : up.values();
  const Tensor z = Scaled(s, gate.values(), options.alpha);
  const Tensor sigmoid = Apply(s, aclnn::kSigmoid, z);
  const Tensor activated = Times(s, gate.values(), sigmoid);
  GatedResults results;
  if (tensors.out) results.out = Times(s, activated, value);
  if (!tensors.grad_out) return results;
  const Tensor grad_out = s.Input(*tensors.grad_out, kF32);
  const Tensor rest = Apply(s, aclnn::kSigmoid, Scaled(s, z, -1));
  const Tensor slope = Times(s, sigmoid, Shifted(s, Times(s, z, rest), 1));
  results.grad_value = up.PassBack(Times(s, grad_out, activated));
  results.grad_gate = gate.PassBack(Times(s, Times(s, grad_out, value), slope));
  return results;
}

GatedTensors SliceOf(GatedTensors tensors, int axis, int64_t first,
                     int64_t count) {
  const auto slice = [&](Tensor& tensor) {
    tensor = tensor.Slice(axis, first, count);
  };
  slice(tensors.inputs.gate);
  slice(tensors.inputs.value);
  if (tensors.out) slice(*tensors.out);
  if (tensors.grad_out) {
    slice(*tensors.grad_out);
    slice(tensors.gradients.gate);
    slice(tensors.gradients.value);
  }
  return tensors;
}

// The steps take up to 20 f32 temporaries, so a large call goes in parts. It is
// cut along `axis`, and then along later ones if one entry is still too large.
template <typename Steps>
void RunInParts(Sequence& s, const GatedTensors& tensors, const Steps& steps,
                int axis = 0) {
  constexpr int64_t kMostElements = 1 << 23;
  const int64_t elements = ElementCount(tensors.inputs.gate);
  if (elements == 0) return;
  if (elements > kMostElements) {
    const int64_t extent = tensors.inputs.gate.shape[axis];
    const int64_t most =
        std::max<int64_t>(kMostElements / (elements / extent), 1);
    for (int64_t first = 0; first < extent && s.ok(); first += most) {
      const int64_t count = std::min(most, extent - first);
      RunInParts(s, SliceOf(tensors, axis, first, count), steps, axis + 1);
    }
    return;
  }
  const Sequence::Scope scope(s);
  const GatedResults results = steps(tensors);
  if (tensors.out) s.Copy(*tensors.out, results.out);
  if (!tensors.grad_out) return;
  s.Copy(tensors.gradients.value, results.grad_value);
  s.Copy(tensors.gradients.gate, results.grad_gate);
}

}  // namespace

void GeluBySteps(Sequence& s, const GatedTensors& tensors, bool exact) {
  RunInParts(s, tensors,
             [&](const GatedTensors& part) { return GeluOf(s, part, exact); });
}

void SiluBySteps(Sequence& s, const GatedTensors& tensors,
                 const SiluOptions& options) {
  RunInParts(s, tensors, [&](const GatedTensors& part) {
    return SiluOf(s, part, options);
  });
}

}  // namespace treadle::ascend
