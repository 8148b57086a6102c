// What the provider and Hopper's attention kernels know of each other.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_KERNELS_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_KERNELS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/hopper/attention_schedule.h"
#include "backends/cuda/hopper/head_map.h"
#include "backends/cuda/hopper/ordered_sums.h"
#include "backends/cuda/runtime.h"
#include "ops/attention.h"

namespace treadle::cuda::hopper {

inline constexpr int kBackwardGroups = 2;  // Warpgroups that compute.
inline constexpr int kBackwardRows = 128;  // Of a tile.
// An item has a counter for each warpgroup's terms of grad_query, and one for
// each warp's parts.
inline constexpr int kBackwardCounters =
    kBackwardGroups + kBackwardRows / kWarpRows;

// What one kernel of the backward computes. kAll needs the fewest products, but
// its blocks wait for each other, and it has no registers for wide heads.
enum class Gradients { kQuery, kKey, kValue, kKeyAndValue, kAll };
inline constexpr int kWidestInOnePass = 128;

struct BackwardPass;

// The functions are null where there is no kernel for a problem's head sizes.
struct ForwardKernelChoice {
  treadle_status (*launch)(const Context&, const AttentionProblem&,
                           const Schedule&) = nullptr;
  int queries = 0;  // In a tile.
  int heads = 1;    // Of an item.
};
struct BackwardKernelChoice {
  treadle_status (*launch)(const Context&, const AttentionBackwardProblem&,
                           const BackwardPass&) = nullptr;
  int columns = 0;       // Of a step.
  int summed_width = 0;  // Of the gradients that it keeps in registers.
};

// Each instance has a source file of its own.
template <DataType kDtype>
ForwardKernelChoice ChooseForward(const AttentionProblem& p);
template <DataType kDtype>
BackwardKernelChoice ChooseBackward(const AttentionProblem& p,
                                    Gradients gradients);

struct BackwardPass {
  BackwardKernelChoice kernel;
  bool is_first = true;
  // Where rows are keys, a track is one part of a key head's query heads.
  int parts = 1, heads_of_part = 1;
  Schedule schedule;
  const float* deltas = nullptr;
  OrderedSums query_sums;      // For Gradients::kAll.
  float* part_sums = nullptr;  // For more than one part.
};

struct BackwardPlan {
  size_t WorkspaceSize(const AttentionProblem& p) const;
  treadle_status Run(const Context& context, const AttentionBackwardProblem& p);

  int pass_count = 0;
  BackwardPass passes[kMostSchedules];
};

Schedule PlanForward(const AttentionProblem& p,
                     const ForwardKernelChoice& kernel);
BackwardPlan PlanBackward(const AttentionProblem& p);

inline HeadShape QueryShape(const AttentionProblem& p, int64_t width) {
  return {p.batch(), p.query_tokens, p.heads, width};
}
inline HeadShape KeyShape(const AttentionProblem& p, int64_t width) {
  return {p.batch(), p.key_tokens, p.kv_heads, width};
}

inline int64_t ResidentBlocks(const AttentionProblem& p, const Schedule& s) {
  return std::min<int64_t>(InfoOf(p.device.index).sm_count,
                           int64_t{s.most_tiles} * s.tracks);
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_KERNELS_H_
