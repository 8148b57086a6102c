// The provider of linear_cross_entropy and its gradient on Hopper.
#include <array>
#include <cstdint>

#include "backends/common/composite/loss_steps.h"
#include "backends/cuda/hopper/product_loss.h"
#include "backends/cuda/hopper/product_operands.h"
#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

// A pass over a tile's logits would take about six steps.
constexpr Gain kGainOfLoss{.on_each_tile = 7.5, .lost_at_end = 20};

class Exponentials {
 public:
  static constexpr bool kLossReadsBuffer = false;

  treadle_status Prepare(Sequence& sequence, const loss::Head& head,
                         const CrossEntropyRows& step) {
    head_ = head;
    const GemmProblem p = LogitsOf(head.hidden.Slice(0, 0, step.rows));
    if (const char* reason = WhyNotMultiplied({&p, 1}))
      return sequence.Refuse(reason);
    if (DenseAxesOf(p) != DenseAxes::kInnerInner || p.k % kUnitElements != 0 ||
        head.hidden.strides[0] % kUnitElements != 0)
      return sequence.Refuse("it needs dense rows, in pieces of 16 bytes");
    const ProductPlan plan({&p, 1}, kTileColumns);
    if (const Answer answer = AnswerOf(sequence.context(), plan, kGainOfLoss);
        answer.reason != nullptr)
      sequence.CallSlow(answer.reason);

    const auto take = [&](int64_t rows, int64_t floats) {
      return sequence.Take(loss::kF32, std::array{rows, floats}, step.device);
    };
    results_ = {.out = step.write_gradient ? DenseRowsOf(p.out) : DenseRows{},
                .targets = static_cast<RowTarget*>(take(step.rows, 2).data),
                .target_logits = Floats(take(step.rows, 1)),
                .totals = static_cast<TileTotal*>(
                    take(step.rows, int64_t{2} * plan.tiles_across).data),
                .tiles_across = plan.tiles_across};
    gradients_ = static_cast<RowGradient*>(take(head.hidden.shape[0], 4).data);
    weight_ = {static_cast<uint16_t*>(p.b.data), static_cast<int>(p.b.step)};
    scaled_x_ = sequence.Take(TypeOf(head.hidden), std::array{step.rows, p.k},
                              step.device);
    return TREADLE_OK;
  }

  treadle_status Differentiate(Sequence& sequence, const CrossEntropyRows& step,
                               Tensor* x) const {
    const GemmProblem p = LogitsOf(*x);
    const auto width = static_cast<int>(p.k);
    *x = scaled_x_.Slice(0, 0, step.rows);
    return sequence.Do(ExponentStep{
        .kernels = {.rows = step,
                    .results = results_,
                    .x = DenseRowsOf(p.a),
                    .weight = weight_,
                    .width = width,
                    .gradients = gradients_ + step.first_row,
                    .scaled_x = {static_cast<uint16_t*>(x->data), width}},
        .logits = p,
        .count = step.rows});
  }

  treadle_status Finish(Sequence& sequence, const Tensor& grad_hidden) const {
    return sequence.Do(HiddenGradientStep{
        DeviceOf(grad_hidden), Floats(grad_hidden), gradients_, weight_,
        static_cast<int>(grad_hidden.shape[1]), grad_hidden.shape[0]});
  }

 private:
  GemmProblem LogitsOf(const Tensor& x) const {
    const Tensor out = head_.buffer.Slice(0, 0, x.shape[0]);
    return Lower(LinearArgs{.x = &x, .weight = head_.weight, .out = &out});
  }

  loss::Head head_ = {};
  ExponentResults results_ = {};
  RowGradient* gradients_ = nullptr;
  DenseRows weight_;
  Tensor scaled_x_;
};

template <typename Args, treadle_status (*kSteps)(Sequence&, const Args&)>
struct Loss : Composite<Args, kSteps, HopperProvider> {
  static Answer Accepts(const Context& context, const Args& a) {
    if (!IsHopper(DeviceOf(*a.hidden).index))
      return Refuse("the GPU is not a Hopper");
    if (TypeOf(*a.hidden) != DataType::kBFloat16)
      return Refuse("its exponentials need the range of bf16");
    if (a.bias != nullptr || a.softcap != 0 || a.label_smoothing != 0 ||
        a.z_loss != 0)
      return Refuse("it takes no bias, cap, smoothing or z-loss");
    return Composite<Args, kSteps, HopperProvider>::Accepts(context, a);
  }
};
const Registration<
    Loss<LinearCrossEntropyArgs, loss::ForwardSteps<Exponentials>>,
    OpList<LinearCrossEntropyArgs>>
    kLoss;
const Registration<
    Loss<LinearCrossEntropyBackwardArgs, loss::BackwardSteps<Exponentials>>,
    OpList<LinearCrossEntropyBackwardArgs>>
    kLossBackward;

}  // namespace
}  // namespace treadle::cuda::hopper
