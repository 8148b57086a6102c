// The fused products, as products and activations one after the other.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_FUSED_PRODUCT_STEPS_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_FUSED_PRODUCT_STEPS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "backends/common/composite/sequence.h"
#include "ops/fused_product.h"
#include "treadle/ops/gated.h"
#include "treadle/ops/norm.h"

namespace treadle {

// out = x * transpose(weight), plus the same of the low-rank factors if they
// are given.
inline treadle_status LinearWithLora(Sequence& sequence,
                                     const treadle_tensor* x,
                                     const treadle_tensor* weight,
                                     const treadle_tensor* lora_x,
                                     const treadle_tensor* lora_weight,
                                     const treadle_tensor* out) {
  if (lora_x == nullptr)
    return sequence.Run(LinearArgs{.x = x, .weight = weight, .out = out});
  const treadle_tensor* const inputs[] = {x, lora_x};
  const treadle_tensor* const weights[] = {weight, lora_weight};
  return sequence.Run(LinearSumArgs{
      .count = 2, .inputs = inputs, .weights = weights, .out = out});
}

// Runs the norm of `args` on x, and takes it out of them.
template <typename Args>
treadle_status TakeNormed(Sequence& sequence, const treadle_tensor& x,
                          Args& args, Tensor* normed) {
  *normed = sequence.TakeLike(x, TypeOf(x));
  return sequence.Run(
      RmsNormArgs{.x = &x,
                  .weight = std::exchange(args.norm_weight, nullptr),
                  .out = normed,
                  .eps = args.norm_eps,
                  .round_before_weight = 1});
}

inline treadle_status GatedLinearSteps(Sequence& sequence,
                                       const GatedLinearArgs& a) {
  if (a.norm_weight != nullptr) {
    Tensor normed;
    GatedLinearArgs rest = a;
    rest.x = &normed;
    TREADLE_RETURN_IF_ERROR(TakeNormed(sequence, *a.x, rest, &normed));
    return sequence.Run(rest);
  }
  const Tensor gate = a.gate != nullptr
                          ? Tensor(*a.gate)
                          : sequence.TakeLike(*a.out, TypeOf(*a.out));
  const treadle_tensor* up = a.up != nullptr ? a.up : a.out;
  TREADLE_RETURN_IF_ERROR(LinearWithLora(sequence, a.x, a.gate_weight, a.lora_x,
                                         a.lora_gate_weight, &gate));
  TREADLE_RETURN_IF_ERROR(LinearWithLora(sequence, a.x, a.up_weight, a.lora_x,
                                         a.lora_up_weight, up));
  if (a.gelu == 0)
    return sequence.Run(SwigluArgs{.x = up, .gate = &gate, .out = a.out});
  return sequence.Run(
      GegluArgs{.x = up, .gate = &gate, .out = a.out, .exact = a.exact});
}

inline treadle_status GateUpGradientsSteps(Sequence& sequence,
                                           const GateUpGradientsArgs& a) {
  const Tensor weight = Tensor(*a.weight).Transpose(0, 1);
  const Tensor lora_weight = a.lora_weight != nullptr
                                 ? Tensor(*a.lora_weight).Transpose(0, 1)
                                 : Tensor();
  // grad_up first holds the gradient of hidden.
  TREADLE_RETURN_IF_ERROR(LinearWithLora(sequence, a.grad_out, &weight,
                                         a.lora_grad, &lora_weight, a.grad_up));
  const auto with_tensors = [&](auto args) {
    args.grad_out = args.grad_x = a.grad_up;
    args.x = a.up;
    args.gate = a.gate;
    args.grad_gate = a.grad_gate;
    args.out = a.hidden;
    return args;
  };
  return a.gelu == 0
             ? sequence.Run(with_tensors(SwigluBackwardArgs{}))
             : sequence.Run(with_tensors(GegluBackwardArgs{.exact = a.exact}));
}

inline treadle_status LinearSumSteps(Sequence& sequence,
                                     const LinearSumArgs& a) {
  const Tensor out = AtLeastMatrix(*a.out);
  for (int64_t term = 0; term < a.count; ++term) {
    const Tensor input = AtLeastMatrix(*a.inputs[term]);
    TREADLE_RETURN_IF_ERROR(
        sequence.Run(GemmArgs{.a = &input,
                              .b = a.weights[term],
                              .c = term > 0 ? &out : nullptr,
                              .bias = term > 0 ? nullptr : a.bias,
                              .out = &out,
                              .beta = term > 0 ? 1.0 : 0.0,
                              .trans_b = 1}));
  }
  return TREADLE_OK;
}

inline treadle_status LinearListSteps(Sequence& sequence,
                                      const LinearListArgs& a) {
  Tensor normed;
  LinearListArgs rest = a;
  if (a.norm_weight != nullptr && a.count > 0 && HasOneInput(a)) {
    const std::vector<const treadle_tensor*> inputs(a.count, &normed);
    rest.inputs = inputs.data();
    TREADLE_RETURN_IF_ERROR(TakeNormed(sequence, *a.inputs[0], rest, &normed));
    return sequence.Run(rest);
  }
  for (int64_t i = 0; i < a.count; ++i) {
    rest = a;
    if (a.norm_weight != nullptr) {
      TREADLE_RETURN_IF_ERROR(
          TakeNormed(sequence, *a.inputs[i], rest, &normed));
    }
    TREADLE_RETURN_IF_ERROR(sequence.Run(
        LinearArgs{.x = a.norm_weight != nullptr ? &normed : a.inputs[i],
                   .weight = a.weights[i],
                   .bias = a.biases != nullptr ? a.biases[i] : nullptr,
                   .out = a.outs[i]}));
    sequence.ReleaseAll();
  }
  return TREADLE_OK;
}

// `Identity` has the name, the vendor and the kind of a provider.
template <typename Identity>
struct FusedProductRegistration {
  CompositeRegistration<GatedLinearArgs, GatedLinearSteps, Identity>
      gated_linear;
  CompositeRegistration<GateUpGradientsArgs, GateUpGradientsSteps, Identity>
      gate_up_gradients;
  CompositeRegistration<LinearSumArgs, LinearSumSteps, Identity> linear_sum;
  CompositeRegistration<LinearListArgs, LinearListSteps, Identity> linear_list;
};

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_FUSED_PRODUCT_STEPS_H_
