// Experts as a sequence of steps, which each provider runs in its own way.
//
// The slots are sorted by expert, but their rows never move: every matrix
// between two steps has a slot's row at the slot's number, and a product
// gathers and scatters rows through the sorted list.
#ifndef TREADLE_BACKENDS_COMMON_EXPERTS_STEPS_H_
#define TREADLE_BACKENDS_COMMON_EXPERTS_STEPS_H_

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include "backends/common/provider.h"
#include "ops/experts.h"

namespace treadle {

// Some neighbours in the sorted list, which have one expert.
struct alignas(16) SlotTile {
  int expert, first, rows;
};

// An expert's part of the sorted list.
struct alignas(16) ExpertSlots {
  int first, end, expert;
};

// The first step fills these lists. Slots with no expert are left out.
struct SortedSlots {
  Choices choices;
  int tile_rows = 0, most_tiles = 0;
  int* slots = nullptr;   // By expert, and then by number.
  int* tokens = nullptr;  // Of those slots.
  int* starts = nullptr;  // Of each expert's part of them, and then the end.
  int* tile_count = nullptr;
  SlotTile* tiles = nullptr;
  ExpertSlots* by_size = nullptr;  // Optional. From the most slots on.
};

// A matrix with a row for each slot, or else for each token.
struct SlotRows : StridedRows {
  TREADLE_HOST_DEVICE const int* RowNumbers(const SortedSlots& sorted) const {
    return are_tokens ? sorted.tokens : sorted.slots;
  }

  bool are_tokens = false;
};

// out[slot] = weight[its expert] * in[slot] + bias[its expert].
struct GroupedProduct {
  SlotRows in;
  ExpertMatrices weight;
  StridedRows bias, out;
  // With these, `out` holds gate and up and is optional.
  bool is_gated = false;
  ExpertGate gate = {};
  StridedRows hidden = {};

  // The columns that the work is divided by.
  TREADLE_HOST_DEVICE int64_t columns() const {
    return is_gated ? gate.inner : weight.outputs;
  }
};

// out[token] = the sum of its slots' rows in order, times their weights if
// those are present.
struct Combination {
  StridedRows rows, weights, out;
  int64_t width;
  // Optional. No product has written its rows of the slots with no expert, so
  // this step clears them.
  StridedRows projected = {};
  int64_t projected_width = 0;
};

// `hidden` comes with the gradient that a weight of 1 would give each hidden
// row, and leaves with the weighted hidden rows. grad_weights is optional.
struct GateGradients {
  ExpertGate gate;
  StridedRows projected, hidden, grad_projected, grad_weights;
  // The bias counts in grad_weights too.
  StridedRows grad_out, down_bias;
  int64_t width;
};

// out[expert] = the sum over its slots of transpose(left[slot]) * right[slot].
struct GroupedGradient {
  SlotRows left, right;
  ExpertMatrices out;

  GroupedGradient Transposed() const { return {right, left, out.Transposed()}; }
};

// out[expert] = the sum of its slots' rows, times their weights if those are
// present.
struct BiasGradient {
  SlotRows rows;
  StridedRows weights, out;
  int64_t width;
};

// Divides a workspace. With no memory it only adds up the sizes.
class ExpertsMemory {
 public:
  ExpertsMemory(const ExpertsBlock& p, void* memory)
      : p_(p), base_(reinterpret_cast<uintptr_t>(memory)) {}

  size_t size() const { return size_; }

  template <typename T>
  T* Take(int64_t count) {
    const uintptr_t address = base_ + size_;
    size_ += RoundUp(count * sizeof(T), 256);
    return reinterpret_cast<T*>(address);
  }

  // Rows in aligned units of 16 bytes.
  StridedRows TakeRows(int64_t width) {
    const int64_t stride = RoundUp(width, 8);
    return {{Take<char>(p_.choices.slots() * stride * SizeOf(p_.dtype)),
             p_.dtype, 1},
            stride};
  }

  SortedSlots TakeLists(int tile_rows) {
    const int slots = p_.choices.slots(), experts = p_.choices.experts;
    const int tiles = std::min(slots, experts + slots / tile_rows);
    return {p_.choices,
            tile_rows,
            tiles,
            Take<int>(slots),
            Take<int>(slots),
            Take<int>(experts + 1),
            Take<int>(1),
            Take<SlotTile>(tiles)};
  }

 private:
  const ExpertsBlock& p_;
  uintptr_t base_;
  size_t size_ = 0;
};

// These two call run(step) for each step after the sort.
template <typename Run>
treadle_status ForEachStep(const ExpertsProblem& p, ExpertsMemory& memory,
                           const Run& run) {
  const StridedRows hidden = memory.TakeRows(p.gate.inner);
  const StridedRows results = memory.TakeRows(p.width);
  TREADLE_RETURN_IF_ERROR(run(GroupedProduct{{p.x, true},
                                             p.gate_up,
                                             p.gate_up_bias,
                                             p.projected,
                                             true,
                                             p.gate,
                                             hidden}));
  TREADLE_RETURN_IF_ERROR(
      run(GroupedProduct{{hidden}, p.down, p.down_bias, results}));
  return run(Combination{results, p.choices.weights, p.out, p.width,
                         p.projected, 2 * p.gate.inner});
}

template <typename Run>
treadle_status ForEachStep(const ExpertsBackwardProblem& p,
                           ExpertsMemory& memory, const Run& run) {
  const SlotRows grad_out{p.grad_out, true};
  const SlotRows hidden{memory.TakeRows(p.gate.inner)};
  const SlotRows grad_projected{memory.TakeRows(2 * p.gate.inner)};
  TREADLE_RETURN_IF_ERROR(
      run(GroupedProduct{grad_out, p.down.Transposed(), {}, hidden}));
  TREADLE_RETURN_IF_ERROR(
      run(GateGradients{p.gate, p.projected, hidden, grad_projected,
                        p.grad_weights, p.grad_out, p.down_bias, p.width}));
  if (p.grad_down) {
    TREADLE_RETURN_IF_ERROR(
        run(GroupedGradient{grad_out, hidden, p.grad_down}));
  }
  if (p.grad_gate_up) {
    TREADLE_RETURN_IF_ERROR(
        run(GroupedGradient{grad_projected, {p.x, true}, p.grad_gate_up}));
  }
  if (p.grad_down_bias) {
    TREADLE_RETURN_IF_ERROR(run(
        BiasGradient{grad_out, p.choices.weights, p.grad_down_bias, p.width}));
  }
  if (p.grad_gate_up_bias) {
    TREADLE_RETURN_IF_ERROR(run(BiasGradient{
        grad_projected, {}, p.grad_gate_up_bias, 2 * p.gate.inner}));
  }
  if (!p.grad_x) return TREADLE_OK;
  const StridedRows terms = memory.TakeRows(p.width);
  TREADLE_RETURN_IF_ERROR(
      run(GroupedProduct{grad_projected, p.gate_up.Transposed(), {}, terms}));
  return run(Combination{terms, {}, p.grad_x, p.width});
}

// A provider of both operators. `Steps` is made of the context, the problem and
// the memory, of which it takes what it needs. It has Sort(), Run() for each
// kind of step, and Judge(), which answers with no workspace.
template <typename Steps, typename Identity>
struct ExpertsProvider : Identity {
  template <std::derived_from<ExpertsBlock> Problem>
  static Answer Accepts(const Context& context, const Problem& p) {
    ExpertsMemory memory(p, nullptr);
    Answer answer = Steps(context, p, memory).Judge(p);
    ForEachStep(p, memory, [](const auto&) { return TREADLE_OK; });
    if (answer.fit != TREADLE_FIT_NO) answer.workspace_size = memory.size();
    return answer;
  }

  template <std::derived_from<ExpertsBlock> Problem>
  static treadle_status Run(const Context& context, const Problem& p) {
    ExpertsMemory memory(p, context.workspace);
    const Steps steps(context, p, memory);
    TREADLE_RETURN_IF_ERROR(steps.Sort());
    return ForEachStep(p, memory,
                       [&](const auto& step) { return steps.Run(step); });
  }
};

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_EXPERTS_STEPS_H_
