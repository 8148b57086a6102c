// The loss as a product, and then a pass over its logits.
#include "backends/common/composite/loss_steps.h"

namespace treadle::loss {
namespace {

class StoredLogits {
 public:
  static constexpr bool kLossReadsBuffer = true;

  treadle_status Prepare(Sequence& sequence, const Head& head,
                         const CrossEntropyRows& /*step*/) {
    head_ = head;
    return CopyBias(sequence, head.bias, TypeOf(head.hidden), &bias_);
  }

  treadle_status Differentiate(Sequence& sequence, const CrossEntropyRows& step,
                               const Tensor* x) const {
    const Tensor logits = head_.buffer.Slice(0, 0, step.rows);
    TREADLE_RETURN_IF_ERROR(
        sequence.Run(GemmArgs{.a = x,
                              .b = head_.weight,
                              .bias = head_.bias != nullptr ? &bias_ : nullptr,
                              .out = &logits,
                              .trans_b = 1}));
    return sequence.Do(step);
  }

  static treadle_status Finish(Sequence& /*sequence*/,
                               const Tensor& /*grad_hidden*/) {
    return TREADLE_OK;
  }

 private:
  Head head_ = {};
  Tensor bias_;
};

const CompositeRegistration<LinearCrossEntropyArgs, ForwardSteps<StoredLogits>>
    kForward;
const CompositeRegistration<LinearCrossEntropyBackwardArgs,
                            BackwardSteps<StoredLogits>>
    kBackward;

}  // namespace
}  // namespace treadle::loss
