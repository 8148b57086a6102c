// Which calls of experts and of their gradients Hopper's kernels take.
#include "backends/cuda/hopper/experts.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

ExpertMatrices WithDenseRows(const ExpertMatrices& x) {
  return x.step == 1 ? x : x.Transposed();
}

// The kernels hold a stride's bytes in 32 bits.
bool Suits(const StridedRows& x, int64_t width) {
  return HasAlignedRows(x, width) && x.stride >= 0 && x.stride < INT32_MAX / 2;
}

bool Suits(const ExpertMatrices& given, int experts) {
  const ExpertMatrices x = WithDenseRows(given);
  return !x || (HasAlignedRows(x) && Suits(StridedRows(x), x.inputs) &&
                x.stride >= x.inputs && (experts == 1 || x.expert_stride > 0));
}

Answer JudgeBlock(const ExpertsBlock& p,
                  std::initializer_list<StridedRows> rows,
                  std::initializer_list<ExpertMatrices> matrices) {
  if (const char* reason = WhyNoKernel(p.device, p.dtype))
    return Refuse(reason);
  if (p.gate.activation == Activation::kGeluErf)
    return Refuse("it has no exact GELU");
  // The kernels count their items in 32 bits.
  const int64_t side = CeilDiv(std::max(p.width, 2 * p.gate.inner), kBlockRows);
  const int64_t items =
      (p.choices.experts * side + p.choices.slots() / kBlockRows) * side;
  if (p.choices.slots() == 0 || p.width == 0 || p.gate.inner == 0 ||
      items > INT32_MAX / 2)
    return Refuse("it needs tensors that are neither empty nor vast");
  const auto suit = [&](const auto& list, auto argument) {
    return std::ranges::all_of(
        list, [&](const auto& each) { return Suits(each, argument); });
  };
  if (p.gate.inner % kUnitElements != 0 || !suit(rows, p.width) ||
      !suit(matrices, p.choices.experts)) {
    return Refuse(
        "it needs dense rows, or a weight's dense columns, in aligned pieces "
        "of 16 bytes");
  }
  return Tuned();
}

const Registration<ExpertsProvider<ExpertSteps, HopperProvider>, ExpertsOps>
    kExperts;

}  // namespace

Answer ExpertSteps::Judge(const ExpertsProblem& p) const {
  const Answer answer =
      JudgeBlock(p, {p.x, p.out, p.projected, p.gate_up_bias, p.down_bias},
                 {p.gate_up, p.down});
  if (answer.fit != TREADLE_FIT_TUNED) return answer;
  if (StreamsExperts(context_, p))
    return Slow("it is tuned for more than four tokens to an expert");
  // There the passes that it saves count for little, and a grouped product that
  // shares its loads between blocks is a few percent faster.
  constexpr int64_t kWideInner = 4096, kManyTokens = 256;
  if (p.gate.inner > kWideInner && !IsBatchInvariant(context_) &&
      p.choices.slots() > kManyTokens * p.choices.experts)
    return Slow("it is not tuned for wide experts with many tokens each");
  return answer;
}

Answer ExpertSteps::Judge(const ExpertsBackwardProblem& p) {
  return JudgeBlock(p, {p.x, p.grad_out},
                    {p.gate_up, p.down, p.grad_gate_up, p.grad_down});
}

treadle_status ExpertSteps::MapWeight(const ExpertMatrices& weight,
                                      CUtensorMap* map) const {
  const ExpertMatrices x = WithDenseRows(weight);
  const auto experts = static_cast<cuuint64_t>(sorted_.choices.experts);
  // A lone expert has no stride of its own, and a map needs one.
  const int64_t expert_stride = experts > 1 ? x.expert_stride : x.stride;
  const MapAxis axes[] = {
      {static_cast<cuuint64_t>(x.inputs), 2, kPanelColumns},
      {static_cast<cuuint64_t>(x.outputs),
       static_cast<cuuint64_t>(2 * x.stride), kStepDepth},
      {experts, static_cast<cuuint64_t>(2 * expert_stride), 1}};
  const DeviceGuard guard(device_.index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return EncodeMap(x.data, axes, map);
}

}  // namespace treadle::cuda::hopper
