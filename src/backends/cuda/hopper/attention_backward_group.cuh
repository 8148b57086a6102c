// The warpgroups of attention's backward that compute.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_GROUP_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_GROUP_CUH_

#include "backends/cuda/hopper/attention_backward_terms.cuh"
#include "backends/cuda/hopper/part_sums.cuh"

namespace treadle::cuda::hopper {

// A computing warpgroup has 64 rows. It starts its products close together:
// this step's gradients, and the next step's scores and grad_weights. It then
// takes the exponentials while the tensor cores serve the other group.
template <typename Shape, DataType kDtype>
class BackwardGroup {
 public:
  TREADLE_DEVICE BackwardGroup(const BackwardParams& p,
                               BackwardMemory<Shape>& m, int warp)
      : p_(p),
        m_(m),
        group_(warp / kGroupWarps),
        first_row_(warp * kWarpRows),
        turns_(group_) {}

  TREADLE_DEVICE void Run() {
    for (uint32_t item = 0;; ++item) {
      const BackwardWork& work = m_.works.Wait(item);
      const int steps = Uniform(work.steps);
      if (steps < 0) break;
      WithGradients([](auto&... sums) { ((sums = {}, sums.Pin()), ...); });
      if constexpr (Shape::kSumsGradScores)
        m_.row_value_ring.WaitUntilFull(item);
      m_.row_score_ring.WaitUntilFull(item);
      if (steps > 0) {
        Walk(work, steps, item);
      } else {
        m_.row_value_ring.Empty(item).Arrive();
        m_.row_score_ring.Empty(item).Arrive();
      }
      StoreGradients(work);
      m_.works.Done(item).Arrive();
    }
    turns_.Finish();
  }

 private:
  using Scores = Sums<Shape::kColumns>;
  using Terms = QueryTerms<Shape, kDtype>;

  // A value for each query, as this thread's entries of the scores have them.
  struct OfQueries {
    TREADLE_DEVICE void Load(const float* all, int first_row) {
      if constexpr (Shape::kRowsAreQueries) {
        const int row = first_row + FirstRowOfLane();
        pairs[0] = {all[row], all[row + 8]};
      } else {
        TREADLE_UNROLLED (i, Scores::kCount / 4) {
          pairs[i] = *reinterpret_cast<const float2*>(all + 8 * i +
                                                      FirstColumnOfLane());
        }
      }
    }
    TREADLE_DEVICE float operator[](int i) const {
      if constexpr (Shape::kRowsAreQueries)
        return Scores::RowOf(i) == 0 ? pairs[0].x : pairs[0].y;
      return i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y;
    }

    float2 pairs[Scores::kCount / 4];
  };

  template <typename Visit>
  TREADLE_DEVICE auto WithGradients(Visit visit) {
    if constexpr (!Shape::kSumsWeights) {
      return visit(grad_rows_);
    } else if constexpr (!Shape::kSumsGradScores) {
      return visit(grad_value_);
    } else {
      return visit(grad_rows_, grad_value_);
    }
  }

  TREADLE_DEVICE void Walk(const BackwardWork& work, int steps, uint32_t item) {
    const int row = work.first_row + first_row_ + FirstRowOfLane();
    met_begin_ = row + work.reach.lower;
    TREADLE_UNROLLED (i, 2) {
      // A padded token's weight may overflow, so sums must leave it out.
      const int end = row + 8 * i + work.reach.upper;
      met_ends_[i] = Shape::kRowsAreQueries ? min(end, work.column_end)
                     : row + 8 * i < work.row_end || !Shape::kAddsTerms ? end
                                                                        : 0;
    }
    StepCursor<Shape> at(Uniform(work.last_tile_column));
    Terms terms(p_, m_, work, group_, first_row_ / kWarpRows % kGroupWarps);

    if constexpr (Shape::kTakesTurns) turns_.Wait();
    StartScores(step_);
    Differentiate(at.first_column);
    for (int step = 1; step < steps; ++step) {
      at.Advance(p_.pass);
      Multiply</*kGoesOn=*/true>(terms);
      Differentiate(at.first_column);
    }
    m_.row_value_ring.Empty(item).Arrive();
    if constexpr (!Shape::kAddsTerms) m_.row_score_ring.Empty(item).Arrive();
    Multiply</*kGoesOn=*/false>(terms);
    if constexpr (Shape::kAddsTerms) {
      typename Terms::Term term;
      terms.Start(term, step_ - 1);
      WaitForProducts<0>(term);
      m_.row_score_ring.Empty(item).Arrive();
      terms.Deliver(term, step_ - 1);
    }
  }

  // scores = query . key
  TREADLE_DEVICE void StartScores(uint32_t step) {
    m_.column_score_ring.WaitUntilFull(step);
    StartProduct<kDtype, Shape::kKeyWidth>(
        scores_, RowsOf(m_.row_scores[0], group_ * kGroupRows),
        RowsOf(m_.column_scores[m_.column_score_ring.Stage(step)]));
  }

  TREADLE_DEVICE void LoadOfQueries(OfQueries& values, const auto& stages) {
    values.Load(
        stages[Shape::kRowsAreQueries ? 0 : m_.column_score_ring.Stage(step_)],
        first_row_);
  }

  // Makes the weights and grad_scores of the scores that have been started.
  TREADLE_DEVICE void Differentiate(int first_column) {
    constexpr bool kHasGrads = Shape::kSumsGradScores;
    // Loads are slow while products run, so they go early if registers allow.
    constexpr bool kLoadsEarly =
        Shape::kRowsAreQueries || (Shape::kColumns == 64 && !Shape::kCapped);
    OfQueries lse, deltas;
    if constexpr (kLoadsEarly) LoadOfQueries(lse, m_.lse_log2);
    // grad_weights = grad_out . value
    [[maybe_unused]] Scores grads;
    if constexpr (kHasGrads) {
      m_.column_value_ring.WaitUntilFull(step_);
      StartProduct<kDtype, Shape::kValueWidth>(
          grads, RowsOf(m_.row_values[0], group_ * kGroupRows),
          RowsOf(m_.column_values[m_.column_value_ring.Stage(step_)]));
    }
    if constexpr (Shape::kTakesTurns) turns_.Pass();
    WaitForProducts<kHasGrads ? 1 : 0>(scores_);

    if constexpr (Shape::kCapped) p_.cap.Apply(scores_);
    if constexpr (Shape::kCapped && kHasGrads) {
      EndGradWeights(grads);
      LoadOfQueries(deltas, m_.deltas);
      TREADLE_UNROLLED (i, grads.kCount)
        grads[i] = (grads[i] - deltas[i]) * p_.cap.Derivative(scores_[i]);
      grads.Pin();
    }

    // weights = mask(exp(scores - lse))
    if constexpr (!kLoadsEarly) LoadOfQueries(lse, m_.lse_log2);
    TREADLE_UNROLLED (i, scores_.kCount)
      scores_[i] = Exp2(fmaf(scores_[i], p_.scale_log2, -lse[i]));
    constexpr bool kSubtracts = kHasGrads && !Shape::kCapped;
    if constexpr (kSubtracts && kLoadsEarly) LoadOfQueries(deltas, m_.deltas);
    MaskBefore(scores_, met_begin_ - first_column, 0);
    MaskFrom(scores_,
             {met_ends_[0] - first_column, met_ends_[1] - first_column}, 0);
    scores_.Pin();

    // grad_scores = weights * (grad_weights - delta)
    if constexpr (kSubtracts && !kLoadsEarly) LoadOfQueries(deltas, m_.deltas);
    if constexpr (kSubtracts) EndGradWeights(grads);
    if constexpr (kHasGrads) {
      TREADLE_UNROLLED (i, grads.kCount)
        grads[i] = scores_[i] * (kSubtracts ? grads[i] - deltas[i] : grads[i]);
      grad_scores_.template Narrow<kDtype>(grads);
      grad_scores_.Pin();
    } else {
      m_.column_score_ring.Empty(step_).Arrive();
    }
    if constexpr (Shape::kSumsWeights) {
      weights_.template Narrow<kDtype>(scores_);
      weights_.Pin();
    }
  }

  TREADLE_DEVICE void EndGradWeights(Scores& grads) {
    WaitForProducts<0>(grads);
    if constexpr (!Shape::kSumsWeights)
      m_.column_value_ring.Empty(step_).ArriveAsWarp();
  }

  // Ends a step, and starts the next one's scores if kGoesOn.
  template <bool kGoesOn>
  TREADLE_DEVICE void Multiply(Terms& terms) {
    if constexpr (!Shape::kSumsGradScores)
      m_.column_value_ring.WaitUntilFull(step_);
    if constexpr (Shape::kTakesTurns) turns_.Wait();
    // grad_value += weights . grad_out
    if constexpr (Shape::kSumsWeights) {
      StartProduct<kDtype, Shape::kColumns>(
          grad_value_, weights_,
          ColumnsOf(m_.column_values[m_.column_value_ring.Stage(step_)]), true);
    }
    // grad_key += grad_scores . query, or the other way round
    if constexpr (Shape::kSumsGradScores) {
      StartProduct<kDtype, Shape::kColumns>(
          grad_rows_, grad_scores_,
          ColumnsOf(m_.column_scores[m_.column_score_ring.Stage(step_)]), true);
    }
    if constexpr (Shape::kAddsTerms) {
      typename Terms::Term term;
      terms.Start(term, step_ - 1);
      grad_scores_.Store(m_.grad_scores[step_ % 2], first_row_);
      EndGradients</*kLater=*/1>();
      if constexpr (kGoesOn) StartScores(step_ + 1);
      WaitForProducts<kGoesOn ? 1 : 0>(term);
      terms.Deliver(term, step_ - 1);  // It fences the grad_scores too.
      m_.terms.grad_scores_stored.Arrive();
    } else {
      if constexpr (kGoesOn) StartScores(step_ + 1);
      EndGradients</*kLater=*/kGoesOn ? 1 : 0>();
    }
    if constexpr (Shape::kTakesTurns && !kGoesOn) turns_.Pass();
    ++step_;
  }

  // kLater products have been started since.
  template <int kLater>
  TREADLE_DEVICE void EndGradients() {
    if constexpr (Shape::kSumsWeights) {
      WaitForProducts<kLater + (Shape::kSumsGradScores ? 1 : 0)>(grad_value_,
                                                                 weights_);
      m_.column_value_ring.Empty(step_).ArriveAsWarp();
    }
    if constexpr (Shape::kSumsGradScores) {
      WaitForProducts<kLater>(grad_rows_, grad_scores_);
      m_.column_score_ring.Empty(step_).Arrive();
    }
  }

  TREADLE_DEVICE void StoreGradients(const BackwardWork& work) {
    if (!Shape::kRowsAreQueries && p_.pass.parts > 1 && !TotalParts(work))
      return;
    const AttentionBackwardProblem& p = p_.problem;
    const auto store = [&](const auto& sums, float factor, const Heads& heads) {
      StoreRowsDirectly<kDtype>(sums, factor, heads, work.sequence,
                                work.row_head, work.first_row + first_row_,
                                work.row_end);
    };
    if constexpr (Shape::kSumsWeights) store(grad_value_, 1, p.grad_value);
    if constexpr (Shape::kSumsGradScores) {
      store(grad_rows_, p.scoring.scale,
            Shape::kRowsAreQueries ? p.grad_query : p.grad_key);
    }
  }

  // Returns whether this warp has the totals.
  TREADLE_DEVICE bool TotalParts(const BackwardWork& work) {
    const BackwardPass& pass = p_.pass;
    const int part = Uniform(work.part);
    const int first_item = work.number - part * work.tiles;
    const int64_t width = pass.kernel.summed_width;
    const PartSums parts{
        .first = pass.part_sums +
                 (int64_t{first_item} * kBackwardRows + first_row_) * width,
        .part_stride = int64_t{work.tiles} * kBackwardRows * width,
        .counter = CountersOf(pass, first_item) + kBackwardGroups +
                   first_row_ / kWarpRows,
        .part = part,
        .parts = pass.parts};
    return WithGradients([&](auto&... sums) { return parts.Total(sums...); });
  }

  const BackwardParams& p_;
  BackwardMemory<Shape>& m_;
  const int group_;
  const int first_row_;  // This warp's, within the tile.
  const Turns<kBackwardGroups> turns_;
  uint32_t step_ = 0;  // Counted over all items.
  // The first column that this thread's first row meets, and each row's end.
  int met_begin_, met_ends_[2];
  Scores scores_;
  Fragments<Shape::kColumns> weights_, grad_scores_;
  Sums<Shape::kKeyWidth> grad_rows_;  // Of the queries or the keys.
  Sums<Shape::kValueWidth> grad_value_;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_GROUP_CUH_
