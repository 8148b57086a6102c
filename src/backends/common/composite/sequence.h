// Runs an operator as a sequence of other operators and device steps. The same
// code first plans, to learn the workspace, and then runs.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_SEQUENCE_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_SEQUENCE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/common/device_steps.h"
#include "backends/common/provider.h"

namespace treadle {

class Sequence {
 public:
  Sequence(const Context& context, bool planning)
      : context_(context), planning_(planning) {
    context_.provider = nullptr;  // The policy chooses each step's provider.
    context_.weights_are_constant = 0;  // One step may write another's.
    base_ = reinterpret_cast<uintptr_t>(context.workspace);
    // A plan within a plan begins after what that one has taken.
    if (planning) base_ = std::max(base_, kPlanningBase);
    capacity_ = context.workspace_size;
  }

  size_t workspace_size() const { return peak_; }
  // After a plan has failed, lasting text on which operator it failed at.
  const char* refusal() const { return refusal_; }

  bool planning() const { return planning_; }
  const Context& context() const { return context_; }

  // Fails a plan, with lasting text.
  treadle_status Refuse(const char* reason) {
    refusal_ = reason;
    return TREADLE_UNSUPPORTED;
  }
  // A plan goes on, but its provider will answer that it is slow.
  void CallSlow(const char* reason) { slowness_ = reason; }
  const char* slowness() const { return slowness_; }

  // Gives back all that has been taken. The workspace's size stays.
  void ReleaseAll() { used_ = 0; }

  // A dense tensor in the workspace.
  Tensor Take(DataType dtype, std::span<const int64_t> shape, Device device) {
    Tensor tensor(reinterpret_cast<void*>(base_ + used_), dtype, shape, device);
    const int64_t bytes = ElementCount(tensor) * SizeOf(dtype);
    used_ += RoundUp(bytes, 256);
    peak_ = std::max(peak_, used_);
    // On the CPU an operator's check reads its indices, even for a plan. So
    // there they are real zeros, which every range allows.
    if (planning_ && device.type == DeviceType::kCpu &&
        (dtype == DataType::kInt32 || dtype == DataType::kInt64))
      tensor.data = planned_indices_.emplace_back(CeilDiv(bytes, 8)).data();
    return tensor;
  }
  Tensor TakeLike(const treadle_tensor& like, DataType dtype) {
    return Take(dtype, std::span(like.shape, like.rank), DeviceOf(like));
  }

  // Runs the operator that takes `Args`, in the rest of the workspace. Indices
  // that one step computes for another must be in a tensor from Take().
  template <typename Args>
  treadle_status Run(const Args& args) {
    static const treadle_operator* const op =
        treadle_operator_find(OperatorOf<Args>::kName);
    context_.workspace = reinterpret_cast<void*>(base_ + used_);
    if (!planning_) {
      context_.workspace_size = capacity_ - used_;
      return treadle_call(op, &context_, &args);
    }
    size_t size = 0;
    const treadle_status status =
        treadle_workspace_size(op, &context_, &args, &size);
    if (status != TREADLE_OK) refusal_ = RefusalOf<Args>(status);
    peak_ = std::max(peak_, used_ + size);
    return status;
  }

  // The same for a step of a gradient, which need not be batch invariant.
  template <typename Args>
  treadle_status RunGradient(const Args& args) {
    const treadle_policy* const policy = std::exchange(
        context_.policy, treadle_policy_for_gradients(context_.policy));
    const treadle_status status = Run(args);
    context_.policy = policy;
    return status;
  }

  treadle_status Do(const ScaledSum& step) const {
    return planning_ || ElementCount(step.out) == 0
               ? TREADLE_OK
               : RunScaledSum(context_, step);
  }
  treadle_status Do(const CrossEntropyRows& step) const {
    return planning_ || step.rows == 0 ? TREADLE_OK
                                       : RunCrossEntropyRows(context_, step);
  }
  treadle_status Do(const LossTotals& step) const {
    return planning_ ? TREADLE_OK : RunLossTotals(context_, step);
  }
  // A step that an overload of RunStep runs, over `step.count` items.
  template <typename Step>
  treadle_status Do(const Step& step) const {
    return planning_ || step.count == 0 ? TREADLE_OK : RunStep(context_, step);
  }

 private:
  // An address that no real tensor can overlap. Nothing is read there.
  static constexpr uintptr_t kPlanningBase = uintptr_t{1} << 62;

  template <typename Args>
  static const char* RefusalOf(treadle_status status) {
    constexpr const char* kName = OperatorOf<Args>::kName;
    static const auto* const unserved =
        new std::string(std::string("under this policy, no provider of ") +
                        kName + " serves one of its steps");
    static const auto* const invalid = new std::string(
        std::string(kName) + " rejects the arguments of one of its steps");
    return (status == TREADLE_UNSUPPORTED ? unserved : invalid)->c_str();
  }

  Context context_;
  bool planning_;
  uintptr_t base_;
  size_t capacity_;
  size_t used_ = 0;
  size_t peak_ = 0;
  const char* refusal_ = nullptr;
  const char* slowness_ = nullptr;
  std::vector<std::vector<int64_t>> planned_indices_;
};

// The provider of an operator that `kSteps` spells out.
template <typename Args, treadle_status (*kSteps)(Sequence&, const Args&),
          typename Identity = NativeProvider>
struct Composite : Identity {
  static Answer Accepts(const Context& context, const Args& args) {
    Sequence plan(context, true);
    if (kSteps(plan, args) != TREADLE_OK) return Refuse(plan.refusal());
    return plan.slowness() != nullptr
               ? Slow(plan.slowness(), plan.workspace_size())
               : Tuned(plan.workspace_size());
  }
  static treadle_status Run(const Context& context, const Args& args) {
    Sequence sequence(context, false);
    return kSteps(sequence, args);
  }
};

template <typename Args, treadle_status (*kSteps)(Sequence&, const Args&),
          typename Identity = NativeProvider>
using CompositeRegistration =
    Registration<Composite<Args, kSteps, Identity>, OpList<Args>>;

// With axes of one entry in front, up to `rank`.
inline Tensor WithRank(const treadle_tensor& tensor, int rank) {
  Tensor view(tensor);
  view.rank = rank;
  for (int axis = 0; axis < rank; ++axis) {
    const int own = axis - (rank - tensor.rank);
    view.shape[axis] = own >= 0 ? tensor.shape[own] : 1;
    view.strides[axis] = own >= 0 ? tensor.strides[own] : 0;
  }
  return view;
}

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_SEQUENCE_H_
