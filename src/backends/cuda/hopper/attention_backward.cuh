// One pass of attention's backward. A block stays resident and takes tiles of
// rows of the scores. It keeps their gradients in registers, and walks the
// columns that they meet, from the last. Rows are keys and columns are queries,
// except in the pass that computes grad_query alone.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_CUH_

#include "backends/cuda/hopper/attention_backward_group.cuh"
#include "backends/cuda/hopper/attention_backward_loads.cuh"

namespace treadle::cuda::hopper {

template <typename Shape>
TREADLE_DEVICE void InitBarriers(BackwardMemory<Shape>& m) {
  constexpr int kComputingWarps = kBackwardGroups * kGroupWarps;
  constexpr int kComputingThreads = kComputingWarps * kWarp;
  // Every lane of the loading warp brings some of the queries' statistics.
  constexpr int kOfQueries = 1 + kWarp;
  m.row_score_ring.Init(Shape::kRowsAreQueries ? kOfQueries : 1,
                        kComputingThreads);
  m.row_value_ring.Init(1, kComputingThreads);
  m.column_score_ring.Init(Shape::kRowsAreQueries ? 1 : kOfQueries,
                           kComputingThreads);
  m.column_value_ring.Init(1, kComputingWarps);
  m.works.Init(kComputingThreads + kWarp +
               (Shape::kAddsTerms ? kBackwardGroups : 0));
  if constexpr (Shape::kAddsTerms) {
    for (auto& ring : m.terms.rings) ring.Init(1, kGroupThreads);
    m.terms.grad_scores_stored.Init(kComputingThreads);
    m.terms.outbox.Init();
  }
  FenceSharedStores();
}

template <typename Shape>
TREADLE_DEVICE void ClaimItems(const BackwardParams& p,
                               BackwardMemory<Shape>& m) {
  m.works.Fill(
      p.problem, p.pass.schedule,
      [&](Item item, BackwardWork& work) {
        return DescribeBackward<Shape>(p, item, work);
      },
      [&](Barrier& barrier, uint32_t phase) {
        if constexpr (Shape::kAddsTerms) {
          while (!barrier.HasEnded(phase))
            m.terms.outbox.PublishOrPause(p.pass.schedule.counters);
        } else {
          barrier.Wait(phase);
        }
      });
}

template <typename Shape, DataType kDtype>
__global__ void __launch_bounds__((kBackwardGroups + 1) * kGroupThreads, 1)
    BackwardKernel(const __grid_constant__ BackwardParams p, Overlap overlap) {
  auto& m = BlockMemory<BackwardMemory<Shape>>();
  if (threadIdx.x == 0) {
    InitBarriers(m);
    PrefetchMaps(p.rows.of_scores, p.rows.of_values, p.columns.of_scores,
                 p.columns.of_values);
  }
  __syncthreads();
  BeginKernelOfCall(overlap, !p.pass.is_first);
  const int warp = WarpOfBlock();
  if (warp < kGroupWarps) {
    Registers<kBackwardGroups>::GiveUp();
    if (warp == 1) {
      BackwardLoader<Shape>(p, m).Run();
    } else if (Lane() == 0 && warp == 0) {
      ClaimItems(p, m);
      EndKernelOfCall(!p.pass.is_first);
    } else if constexpr (Shape::kAddsTerms) {
      if (Lane() == 0) MoveTerms(p, m, warp - 2);
    }
  } else {
    Registers<kBackwardGroups>::Take();
    BackwardGroup<Shape, kDtype>(p, m, warp - kGroupWarps).Run();
  }
}

// Each copy moves `tokens` tokens of the queries' side, or of the keys'.
inline treadle_status MapSide(const AttentionBackwardProblem& p,
                              bool of_queries, int tokens, SideMaps* maps) {
  const auto map = [&](const Heads& heads, int64_t width, HeadMap* result) {
    return MapHeads(heads, (of_queries ? QueryShape : KeyShape)(p, width),
                    tokens, static_cast<int>(width), result);
  };
  TREADLE_RETURN_IF_ERROR(
      map(of_queries ? p.query : p.key, p.key_width, &maps->of_scores));
  return map(of_queries ? p.grad_out : p.value, p.value_width,
             &maps->of_values);
}

template <typename Shape, DataType kDtype>
treadle_status LaunchBackward(const Context& context,
                              const AttentionBackwardProblem& p,
                              const BackwardPass& pass) {
  BackwardParams params{.problem = p,
                        .pass = pass,
                        .cap = Cap(p.scoring),
                        .scale_log2 = p.scoring.scale * kLog2E};
  TREADLE_RETURN_IF_ERROR(
      MapSide(p, Shape::kRowsAreQueries, kBackwardRows, &params.rows));
  TREADLE_RETURN_IF_ERROR(
      MapSide(p, !Shape::kRowsAreQueries, Shape::kColumns, &params.columns));
  return Launch(
      BackwardKernel<Shape, kDtype>,
      {ResidentBlocks(p, pass.schedule), (kBackwardGroups + 1) * kGroupThreads,
       sizeof(BackwardMemory<Shape>)},
      context, p.device, params);
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_CUH_
