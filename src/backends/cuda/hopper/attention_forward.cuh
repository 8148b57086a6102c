// attention's forward. A block stays resident and takes tiles of queries. Each
// computing warpgroup has 64 of them, and walks the keys that they see in
// order.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_FORWARD_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_FORWARD_CUH_

#include <cfloat>
#include <numbers>

#include "backends/cuda/hopper/attention_kernels.h"
#include "backends/cuda/hopper/attention_work.cuh"
#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/hopper/scores.cuh"
#include "backends/cuda/hopper/staged_float8.cuh"

namespace treadle::cuda::hopper {

struct ForwardParams {
  HeadMap query, key, value, out;
  AttentionProblem problem;
  Schedule schedule;
  Cap cap;
  float scale_log2;
};

struct ForwardWork {
  int steps;  // Tiles of keys.
  int first_query, first_key;
  Reach reach;
  HeadPlace query, key, value, out;
  float sink_log2;
  float* lse;       // Of the head's token 0, or null.
  int batch, head;  // Only where the kernel writes float8.
};

template <typename Shape>
struct ForwardMemory {
  SharedTile<Shape::kQueries, Shape::kKeyWidth> query[Shape::kQueryStages];
  SharedTile<Shape::kKeys, Shape::kKeyWidth> key[Shape::kKeyStages];
  SharedTile<Shape::kKeys, Shape::kValueWidth> value[Shape::kValueStages];
  SharedTile<kWarpRows, Shape::kStagedColumns>
      staging[Shape::kGroups * kGroupWarps][Shape::kHeadsOfItem];
  Ring<Shape::kQueryStages> query_ring;
  Ring<Shape::kKeyStages> key_ring;
  Ring<Shape::kValueStages> value_ring;
  WorkQueue<ForwardWork> works;
};

template <typename Shape>
TREADLE_DEVICE bool DescribeForward(const ForwardParams& params, Item item,
                                    ForwardWork& work) {
  const AttentionProblem& p = params.problem;
  const AttentionSequence sequence = p.SequenceAt(item.sequence);
  const int query_end = sequence.queries.end, key_end = sequence.keys.end;
  const int key_begin = sequence.keys.begin;
  // The last queries see the most keys, so they come first.
  work.first_query = static_cast<int>(sequence.queries.begin) +
                     (item.tiles - 1 - item.tile) * Shape::kQueries;
  const Span seen = sequence.KeysOf(
      {work.first_query, min(work.first_query + Shape::kQueries, query_end)},
      p.scoring);
  // Queries that see no key take one step past the end, where all is zero.
  work.first_key = key_end;
  work.steps = 1;
  if (seen.size() > 0) {
    const int skipped = static_cast<int>(seen.begin - key_begin) / Shape::kKeys;
    work.first_key = key_begin + skipped * Shape::kKeys;
    work.steps =
        static_cast<int>(seen.end - 1 - work.first_key) / Shape::kKeys + 1;
  }
  work.reach = ReachOf(sequence, p.scoring);
  const int head = item.track;
  const int kv_head =
      head / (static_cast<int>(p.heads) / static_cast<int>(p.kv_heads));
  work.query = params.query.Place(item.sequence, head, query_end);
  work.out = params.out.Place(item.sequence, head, query_end);
  work.key = params.key.Place(item.sequence, kv_head, key_end);
  work.value = params.value.Place(item.sequence, kv_head, key_end);
  work.sink_log2 = p.sinks ? LoadFloat(p.sinks, head * p.sinks.step) * kLog2E
                           : MinusInfinity();
  work.lse = p.lse ? static_cast<float*>(p.lse.data) +
                         p.lse.Offset(item.sequence, 0, head)
                   : nullptr;
  if constexpr (Shape::kWritesFloat8) {
    work.batch = p.packed() ? 0 : item.sequence;
    work.head = head;
  }
  return true;
}

// One thread of each warp of the moving warpgroup has a job.
template <typename Shape>
TREADLE_DEVICE void MoveForward(const ForwardParams& p, ForwardMemory<Shape>& m,
                                int warp) {
  // The next item must be known before the loads of this one run out.
  constexpr int kClaimAhead = 4;
  uint32_t use = 0;
  if (warp == 0) {
    m.works.template Fill<Shape::kHeadsOfItem>(
        p.problem, p.schedule,
        [&](Item item, ForwardWork& work) {
          return DescribeForward<Shape>(p, item, work);
        },
        [](Barrier& barrier, uint32_t phase) { barrier.Wait(phase); });
  } else if (warp == 1) {
    m.works.ForEach([&](const ForwardWork& work) {
      if (use > 0) PrefetchTile(p.query, work.query, work.first_query);
      LoadWhenEmpty(m.query, m.query_ring, use++, p.query, work.query,
                    work.first_query);
    });
  } else if (warp == 2) {
    m.works.ForEach([&](const ForwardWork& work) {
      for (int step = 0; step < work.steps; ++step) {
        if (step == max(work.steps - kClaimAhead, 0)) m.works.WantNext();
        LoadWhenEmpty(m.key, m.key_ring, use++, p.key, work.key,
                      work.first_key + step * Shape::kKeys);
      }
    });
  } else {
    m.works.ForEach([&](const ForwardWork& work) {
      for (int step = 0; step < work.steps; ++step) {
        LoadWhenEmpty(m.value, m.value_ring, use++, p.value, work.value,
                      work.first_key + step * Shape::kKeys);
      }
    });
  }
}

// The running softmax of a thread's two rows, in powers of 2.
struct RunningSoftmax {
  static constexpr int kSlack = 8;

  // Turns scores into weights. Returns whether any row of the warp moved its
  // reference, whose earlier sums must then be multiplied by its factor.
  template <int kColumns>
  TREADLE_DEVICE bool Weigh(Sums<kColumns>& x, float scale_log2,
                            float (&factors)[2]) {
    // Two chains for each row, since one would wait on itself.
    float tops[4] = {x[0], x[1], x[2], x[3]};
    TREADLE_UNROLLED (i, x.kCount - 4)
      tops[i % 4] = fmaxf(tops[i % 4], x[i + 4]);
    bool moved = false;
    TREADLE_UNROLLED (row, 2) {
      float top = fmaxf(tops[2 * row], tops[2 * row + 1]);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2)) * scale_log2;
      const bool moves = top > reference[row] + kSlack;
      factors[row] = moves ? Exp2(reference[row] - top) : 1;
      reference[row] = moves ? top : reference[row];
      moved |= moves;
    }
    float sums[4];
    TREADLE_UNROLLED (i, x.kCount) {
      x[i] = Exp2(fmaf(x[i], scale_log2, -reference[x.RowOf(i)]));
      sums[i % 4] = i < 4 ? x[i] : sums[i % 4] + x[i];
    }
    TREADLE_UNROLLED (row, 2) {
      total[row] =
          fmaf(total[row], factors[row], sums[2 * row] + sums[2 * row + 1]);
    }
    return __any_sync(kAllLanes, moved);
  }

  // Returns the row's lse, and the factor that normalises its sums.
  TREADLE_DEVICE float Finish(int row, float sink_log2, float& factor) const {
    float sum = total[row] + __shfl_xor_sync(kAllLanes, total[row], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    const float top = fmaxf(reference[row], sink_log2);
    const float shrink = Exp2(reference[row] - top);
    sum = fmaf(sum, shrink, Exp2(sink_log2 - top));
    factor = sum == 0 ? 0 : __fdividef(shrink, sum);
    return (top + __log2f(sum)) * std::numbers::ln2_v<float>;
  }

  // A weight is 2^(score - reference). The reference follows the largest score
  // only when that passes it by kSlack, so the sums are seldom rescaled.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {0, 0};  // Of this thread's columns.
};

// A computing warpgroup. Each step starts the scores of one tile of keys and
// the weighted values of the tile before, and takes the softmax while the
// latter run. The steps run on from one item into the next.
template <typename Shape, DataType kDtype>
class ForwardGroup {
 public:
  TREADLE_DEVICE ForwardGroup(const ForwardParams& p, ForwardMemory<Shape>& m,
                              int warp)
      : p_(p), m_(m), warp_(warp), turns_(warp / kGroupWarps) {}

  TREADLE_DEVICE void Run() {
    if (!BeginItem()) return turns_.Finish();
    float factors[2];
    StartScores();
    turns_.Pass();
    WaitForProducts<0>(scores_);
    Weigh(factors);
    weights_.template Narrow<kDtype>(scores_);
    for (bool has_sums = false;;) {
      const bool begins = steps_left_ == 0;
      if (begins) ++item_;
      if (begins && !BeginItem()) {
        StartValues(has_sums);
        EndValues();
        StoreItem(softmax_);
        break;
      }
      StartScores();
      StartValues(has_sums);
      turns_.Pass();
      WaitForProducts<1>(scores_);
      const RunningSoftmax before = softmax_;
      if (begins) softmax_ = {};
      const bool moved = Weigh(factors);
      KeepWaitBelow(softmax_.total[0] + softmax_.total[1], m_.value_ring,
                    value_step_);
      EndValues();
      if (begins) {
        StoreItem(before);
      } else if (moved) {
        TREADLE_UNROLLED (i, sums_.kCount) sums_[i] *= factors[sums_.RowOf(i)];
      }
      weights_.template Narrow<kDtype>(scores_);
      has_sums = !begins;
    }
    turns_.Finish();
    WaitUntilStoresHaveRead();
  }

 private:
  TREADLE_DEVICE bool BeginItem() {
    const ForwardWork& work = m_.works.Wait(item_);
    steps_left_ = Uniform(work.steps);
    if (steps_left_ < 0) return false;
    const int query = work.first_query + warp_ * kWarpRows + FirstRowOfLane();
    seen_begin_ = query + work.reach.lower - work.first_key;
    seen_end_ = query + work.reach.upper - work.first_key;
    keys_end_ = work.key.end_token - work.first_key;
    m_.query_ring.WaitUntilFull(item_);
    if constexpr (Shape::kHoldsQuery) {
      query_.Load(m_.query[m_.query_ring.Stage(item_)], warp_ * kWarpRows);
    }
    holds_query_stage_ = true;
    return true;
  }

  // scores = query . key
  TREADLE_DEVICE void StartScores() {
    const auto keys = RowsOf(m_.key[m_.key_ring.Stage(step_)]);
    m_.key_ring.WaitUntilFull(step_);
    turns_.Wait();
    if constexpr (Shape::kHoldsQuery) {
      StartProduct<kDtype, Shape::kKeyWidth>(scores_, query_, keys);
    } else {
      const auto queries = RowsOf(m_.query[m_.query_ring.Stage(item_)],
                                  warp_ / kGroupWarps * kGroupRows);
      StartProduct<kDtype, Shape::kKeyWidth>(scores_, queries, keys);
    }
  }

  // scores = exp(mask(cap(scores)) - reference)
  TREADLE_DEVICE bool Weigh(float (&factors)[2]) {
    m_.key_ring.Empty(step_++).ArriveAsWarp();
    --steps_left_;
    if (Shape::kHoldsQuery ? holds_query_stage_ : steps_left_ == 0)
      m_.query_ring.Empty(item_).Arrive();
    holds_query_stage_ = false;
    if constexpr (Shape::kCapped) p_.cap.Apply(scores_);
    MaskBefore(scores_, seen_begin_, MinusInfinity());
    MaskFrom(scores_,
             {min(seen_end_, keys_end_), min(seen_end_ + 8, keys_end_)},
             MinusInfinity());
    seen_begin_ -= Shape::kKeys;
    seen_end_ -= Shape::kKeys;
    keys_end_ -= Shape::kKeys;
    const bool moved = softmax_.Weigh(scores_, p_.scale_log2, factors);
    scores_.Pin();
    return moved;
  }

  // sums += weights . value, for the step that was last weighed.
  TREADLE_DEVICE void StartValues(bool has_sums) {
    m_.value_ring.WaitUntilFull(value_step_);
    StartProduct<kDtype, Shape::kKeys>(
        sums_, weights_, ColumnsOf(m_.value[m_.value_ring.Stage(value_step_)]),
        has_sums);
  }

  TREADLE_DEVICE void EndValues() {
    WaitForProducts<0>(sums_, weights_);
    m_.value_ring.Empty(value_step_++).ArriveAsWarp();
  }

  // out = sums / total, for the item before the current one.
  TREADLE_DEVICE void StoreItem(const RunningSoftmax& softmax) {
    const ForwardWork& work = m_.works.At(item_ - 1);
    const int first_query = work.first_query + warp_ * kWarpRows;
    float lse[2], factors[2];
    TREADLE_UNROLLED (row, 2)
      lse[row] = softmax.Finish(row, work.sink_log2, factors[row]);
    const int head_of_item = (item_ - 1) % Shape::kHeadsOfItem;
    StoreRows<kDtype>(sums_, factors, m_.staging[warp_][head_of_item], p_.out,
                      work.out, first_query, [&](int column) {
                        if constexpr (Shape::kWritesFloat8) {
                          if (head_of_item == Shape::kHeadsOfItem - 1)
                            StoreFloat8(work, first_query, column);
                        }
                      });
    // Four lanes hold the same two rows, and the first two store one each.
    const int row = Lane() % 4;
    const int query = first_query + FirstRowOfLane() + 8 * row;
    if (work.lse != nullptr && row < 2 && query < work.out.end_token) {
      work.lse[query * p_.problem.lse.token_stride] =
          row == 0 ? lse[0] : lse[1];
    }
    m_.works.Done(item_ - 1).Arrive();
  }

  // Of the scale block that holds this column of the head.
  TREADLE_DEVICE void StoreFloat8(const ForwardWork& work, int first_query,
                                  int column) {
    static_assert(Shape::kStagedColumns * Shape::kHeadsOfItem == kScaleBlock);
    const AttentionProblem& p = p_.problem;
    StoreFloat8Rows<kDtype>(
        m_.staging[warp_][0].Address(), p.float8,
        work.batch * p.query_tokens + first_query,
        (work.head * unsigned{Shape::kValueWidth} + column) / kScaleBlock,
        work.out.end_token - first_query);
  }

  const ForwardParams& p_;
  ForwardMemory<Shape>& m_;
  const int warp_;  // Among those that compute.
  const Turns<Shape::kGroups> turns_;
  uint32_t item_ = 0, step_ = 0, value_step_ = 0;
  int steps_left_;
  bool holds_query_stage_;
  // The keys that this thread's first row may see, and the sequence's end,
  // counted from the first key of the current step.
  int seen_begin_, seen_end_, keys_end_;
  RunningSoftmax softmax_;
  Fragments<Shape::kKeyWidth> query_;
  Sums<Shape::kKeys> scores_;
  Fragments<Shape::kKeys> weights_;
  Sums<Shape::kValueWidth> sums_;
};

template <typename Shape, DataType kDtype>
__global__ void __launch_bounds__((Shape::kGroups + 1) * kGroupThreads, 1)
    ForwardKernel(const __grid_constant__ ForwardParams p, Overlap overlap) {
  auto& m = BlockMemory<ForwardMemory<Shape>>();
  constexpr int kComputingWarps = Shape::kGroups * kGroupWarps;
  if (threadIdx.x == 0) {
    m.query_ring.Init(1, kComputingWarps * kWarp);
    m.key_ring.Init(1, kComputingWarps);
    m.value_ring.Init(1, kComputingWarps);
    m.works.Init(kComputingWarps * kWarp + 3);
    FenceSharedStores();
    PrefetchMaps(p.query, p.key, p.value, p.out);
  }
  __syncthreads();
  WaitAndLaunchNext(overlap);
  const int warp = WarpOfBlock();
  if (warp < kGroupWarps) {
    Registers<Shape::kGroups>::GiveUp();
    if (Lane() == 0) MoveForward(p, m, warp);
  } else {
    Registers<Shape::kGroups>::Take();
    ForwardGroup<Shape, kDtype>(p, m, warp - kGroupWarps).Run();
  }
}

template <typename Shape, DataType kDtype>
treadle_status LaunchForward(const Context& context, const AttentionProblem& p,
                             const Schedule& schedule) {
  ForwardParams params{.problem = p,
                       .schedule = schedule,
                       .cap = Cap(p.scoring),
                       .scale_log2 = p.scoring.scale * kLog2E};
  TREADLE_RETURN_IF_ERROR(MapHeads(p.query, QueryShape(p, p.key_width),
                                   Shape::kQueries, Shape::kKeyWidth,
                                   &params.query));
  TREADLE_RETURN_IF_ERROR(MapHeads(p.key, KeyShape(p, p.key_width),
                                   Shape::kKeys, Shape::kKeyWidth,
                                   &params.key));
  TREADLE_RETURN_IF_ERROR(MapHeads(p.value, KeyShape(p, p.value_width),
                                   Shape::kKeys, Shape::kValueWidth,
                                   &params.value));
  TREADLE_RETURN_IF_ERROR(MapHeads(p.out, QueryShape(p, p.value_width),
                                   kWarpRows, kPanelColumns, &params.out));
  TREADLE_RETURN_IF_ERROR(
      LaunchSchedules(context, p, {&schedule, 1}, /*follows=*/false));
  return Launch(
      ForwardKernel<Shape, kDtype>,
      {ResidentBlocks(p, schedule), (Shape::kGroups + 1) * kGroupThreads,
       sizeof(ForwardMemory<Shape>)},
      context, p.device, params);
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_FORWARD_CUH_
