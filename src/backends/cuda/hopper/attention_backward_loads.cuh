// The warp of attention's backward that loads.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_LOADS_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_LOADS_CUH_

#include "backends/cuda/hopper/attention_backward_work.cuh"
#include "backends/cuda/hopper/copy.cuh"
#include "backends/cuda/native/attention_steps.h"

namespace treadle::cuda::hopper {

// It loads an item's rows once, and each step's columns.
template <typename Shape>
class BackwardLoader {
 public:
  TREADLE_DEVICE BackwardLoader(const BackwardParams& p,
                                BackwardMemory<Shape>& m)
      : p_(p), m_(m) {}

  TREADLE_DEVICE void Run() {
    constexpr int kClaimAhead = 3;
    uint32_t use = 0;
    for (uint32_t item = 0; m_.works.Wait(item).steps >= 0; ++item) {
      const BackwardWork& work = m_.works.At(item);
      // The rows' buffers are the last that the item before gives back.
      const bool rows_go_first = item == 0 || work.steps == 0;
      if (rows_go_first) {
        LoadRows(work, item);
      } else if (Lane() == 0) {
        PrefetchRows(work);
      }
      if (Lane() == 0 && work.steps == 0) m_.works.WantNext();
      StepCursor<Shape> at(work.last_tile_column);
      for (int step = 0; step < work.steps; ++step, at.Advance(p_.pass)) {
        if (Lane() == 0 && step == max(work.steps - kClaimAhead, 0))
          m_.works.WantNext();
        const Tokens columns{work.sequence, work.first_column_head + at.head,
                             at.first_column, work.column_end};
        Load<!Shape::kRowsAreQueries>(m_.column_scores, m_.column_score_ring,
                                      use, p_.columns.of_scores, columns);
        Load<false>(m_.column_values, m_.column_value_ring, use++,
                    p_.columns.of_values, columns);
        if (step == 0 && !rows_go_first) LoadRows(work, item);
      }
      m_.works.Done(item).Arrive();
    }
  }

 private:
  struct Tokens {
    TREADLE_DEVICE HeadPlace In(const HeadMap& map) const {
      return map.Place(sequence, head, end);
    }

    int sequence, head, first, end;
  };

  static TREADLE_DEVICE Tokens RowsOf(const BackwardWork& work) {
    return {work.sequence, work.row_head, work.first_row, work.row_end};
  }

  TREADLE_DEVICE void PrefetchRows(const BackwardWork& work) const {
    const Tokens rows = RowsOf(work);
    PrefetchTile(p_.rows.of_scores, rows.In(p_.rows.of_scores), rows.first);
    if constexpr (Shape::kSumsGradScores && !Shape::kAddsTerms)
      PrefetchTile(p_.rows.of_values, rows.In(p_.rows.of_values), rows.first);
  }

  TREADLE_DEVICE void LoadRows(const BackwardWork& work, uint32_t item) {
    // Another pass may read the same rows soon.
    constexpr Reuse kReuse = Shape::kAddsTerms ? Reuse::kNone : Reuse::kLikely;
    if constexpr (Shape::kSumsGradScores) {
      Load<false>(m_.row_values, m_.row_value_ring, item, p_.rows.of_values,
                  RowsOf(work), kReuse);
    }
    Load<Shape::kRowsAreQueries>(m_.row_scores, m_.row_score_ring, item,
                                 p_.rows.of_scores, RowsOf(work), kReuse);
  }

  // Queries come with their lse and their deltas.
  template <bool kOfQueries, typename Tile, int kStages>
  TREADLE_DEVICE void Load(Tile (&tiles)[kStages], Ring<kStages>& ring,
                           uint32_t use, const HeadMap& map, Tokens tokens,
                           Reuse reuse = Reuse::kLikely) {
    constexpr int kOfLane = Tile::kRows / kWarp;
    [[maybe_unused]] float lse[kOfLane] = {}, deltas[kOfLane] = {};
    if constexpr (kOfQueries) {
      const AttentionProblem& p = p_.problem;
      TREADLE_UNROLLED (i, kOfLane) {
        const int query = tokens.first + i * kWarp + Lane();
        if (query >= tokens.end) continue;
        lse[i] = static_cast<const float*>(
            p.lse.data)[p.lse.Offset(tokens.sequence, query, tokens.head)];
        deltas[i] =
            p_.pass
                .deltas[DeltaOffset(p, tokens.sequence, tokens.head) + query];
      }
    }
    const uint32_t stage = ring.Stage(use);
    ring.WaitUntilEmpty(use);
    if (Lane() == 0) {
      StartLoad(tiles[stage], map, tokens.In(map), tokens.first, ring.Full(use),
                reuse);
    }
    if constexpr (kOfQueries) {
      TREADLE_UNROLLED (i, kOfLane) {
        m_.lse_log2[stage][i * kWarp + Lane()] = lse[i] * kLog2E;
        m_.deltas[stage][i * kWarp + Lane()] = deltas[i];
      }
      ring.Full(use).Arrive();
    }
    __syncwarp();
  }

  const BackwardParams& p_;
  BackwardMemory<Shape>& m_;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_LOADS_CUH_
