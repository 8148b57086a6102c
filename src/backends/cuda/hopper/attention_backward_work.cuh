// The items and steps of attention's backward, and what its warps share.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_WORK_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_WORK_CUH_

#include <type_traits>

#include "backends/cuda/hopper/attention_kernels.h"
#include "backends/cuda/hopper/attention_work.cuh"
#include "backends/cuda/hopper/ordered_sums.cuh"
#include "backends/cuda/hopper/scores.cuh"

namespace treadle::cuda::hopper {

template <Gradients kGradients>
struct PassOf {
  static constexpr bool kRowsAreQueries = kGradients == Gradients::kQuery;
  // These make the gradient of the rows' queries or keys, and of their values.
  static constexpr bool kSumsGradScores = kGradients != Gradients::kValue;
  static constexpr bool kSumsWeights =
      !kRowsAreQueries && kGradients != Gradients::kKey;
  // Whether each step also gives a term of its columns' gradient.
  static constexpr bool kAddsTerms = kGradients == Gradients::kAll;
};

// What the rows or the columns bring to the scores and to grad_weights: query
// and grad_out, or key and value.
struct SideMaps {
  HeadMap of_scores, of_values;
};

struct BackwardParams {
  SideMaps rows, columns;
  AttentionBackwardProblem problem;
  BackwardPass pass;
  Cap cap;
  float scale_log2;
};

struct BackwardWork {
  int steps;  // A tile of columns of one head is a step.
  int sequence, row_head, first_column_head, part;
  int first_row, row_end;
  int last_tile_column;  // Step 0's first column.
  int column_end;
  Reach reach;        // Row r meets column c if lower <= c - r < upper.
  int number, tiles;  // As in Item.
  // Step n has the columns of the previous tile's step n + lead. It is never
  // positive, and that tile has none of this one's first -lead steps.
  int lead;
  // From this step on no later rows meet the columns, so this item finishes
  // their gradient.
  int first_finishing_step;
};

// On their way from a step's grad_scores to the sums of grad_query.
struct TermMemory {
  static constexpr int kStages = 2;

  Ring<kStages> rings[kBackwardGroups];
  Barrier grad_scores_stored;
  Outbox<kBackwardGroups> outbox;
};

template <typename Shape>
struct BackwardMemory {
  struct Absent {};
  template <bool kIsNeeded, typename T>
  using If = std::conditional_t<kIsNeeded, T, Absent>;
  template <int kTokens>
  using ScoreTile = SharedTile<kTokens, Shape::kKeyWidth>;
  template <int kTokens>
  using ValueTile = SharedTile<kTokens, Shape::kValueWidth>;

  // The statistics belong to the stages of the queries.
  static constexpr int kQueryStages =
      Shape::kRowsAreQueries ? 1 : Shape::kScoreStages;
  static constexpr int kQueries =
      Shape::kRowsAreQueries ? kBackwardRows : Shape::kColumns;

  ScoreTile<kBackwardRows> row_scores[1];
  If<Shape::kSumsGradScores, ValueTile<kBackwardRows>[1]> row_values;
  ScoreTile<Shape::kColumns> column_scores[Shape::kScoreStages];
  ValueTile<Shape::kColumns> column_values[Shape::kValueStages];
  If<Shape::kAddsTerms, SharedTile<kBackwardRows, Shape::kColumns>[2]>
      grad_scores;
  If<Shape::kAddsTerms, SumsPanel[kBackwardGroups][TermMemory::kStages]> panels;
  alignas(8) float lse_log2[kQueryStages][kQueries];
  float deltas[kQueryStages][kQueries];
  Ring<1> row_score_ring, row_value_ring;
  Ring<Shape::kScoreStages> column_score_ring;
  Ring<Shape::kValueStages> column_value_ring;
  TermMemory terms;
  WorkQueue<BackwardWork> works;
};

template <typename Shape>
TREADLE_DEVICE bool DescribeBackward(const BackwardParams& params, Item item,
                                     BackwardWork& work) {
  const AttentionProblem& p = params.problem;
  const AttentionSequence sequence = p.SequenceAt(item.sequence);
  // Queries that see no key are left out, since they may hold NaN.
  Span seeing = sequence.QueriesOf(sequence.keys, p.scoring);
  if (seeing.size() == 0 || sequence.keys.size() == 0) seeing = {};
  const Span rows = Shape::kRowsAreQueries ? seeing : sequence.keys;
  const Span columns = Shape::kRowsAreQueries ? sequence.keys : seeing;
  // The last queries see the most keys, so they come first.
  const int tile =
      Shape::kRowsAreQueries ? item.tiles - 1 - item.tile : item.tile;
  work.row_end = rows.end;
  work.first_row = static_cast<int>(rows.begin) + tile * kBackwardRows;
  if (work.first_row >= work.row_end) return false;
  const Reach reach = ReachOf(sequence, p.scoring);
  work.reach =
      Shape::kRowsAreQueries ? reach : Reach{1 - reach.upper, 1 - reach.lower};
  const int column_begin = columns.begin;
  work.column_end = columns.end;

  // The tiles of columns that meet the rows before `row`, or those from it on.
  const auto within = [&](int column) {
    return min(max(column, column_begin), work.column_end) - column_begin;
  };
  const auto end_tile_before = [&](int row) {
    return (within(row - 1 + work.reach.upper) + Shape::kColumns - 1) /
           Shape::kColumns;
  };
  const auto first_tile_from = [&](int row) {
    return within(row + work.reach.lower) / Shape::kColumns;
  };
  const int next_row = work.first_row + kBackwardRows;
  const int end_tile = end_tile_before(next_row);
  const int heads = params.pass.heads_of_part;
  work.steps = (end_tile - first_tile_from(work.first_row)) * heads;
  work.first_finishing_step =
      next_row < work.row_end ? (end_tile - first_tile_from(next_row)) * heads
                              : 0;
  work.lead =
      ((tile == 0 ? 0 : end_tile_before(work.first_row)) - end_tile) * heads;
  work.last_tile_column = column_begin + (end_tile - 1) * Shape::kColumns;
  work.sequence = item.sequence;
  work.row_head = item.track / params.pass.parts;
  work.part = item.track % params.pass.parts;
  work.first_column_head = Shape::kRowsAreQueries
                               ? item.track / (static_cast<int>(p.heads) /
                                               static_cast<int>(p.kv_heads))
                               : item.track * heads;
  work.number = item.number;
  work.tiles = item.tiles;
  return true;
}

// Walks an item's steps: the heads of its last columns, then of those before.
template <typename Shape>
struct StepCursor {
  TREADLE_DEVICE explicit StepCursor(int last_tile_column)
      : first_column(last_tile_column) {}

  TREADLE_DEVICE void Advance(const BackwardPass& pass) {
    if (!Shape::kRowsAreQueries && ++head < pass.heads_of_part) return;
    head = 0;
    first_column -= Shape::kColumns;
  }

  int first_column;
  int head = 0;  // Within the part.
};

// The kBackwardCounters counters of an item.
TREADLE_DEVICE int* CountersOf(const BackwardPass& pass, int number) {
  return pass.schedule.counters + int64_t{number} * kBackwardCounters;
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_ATTENTION_BACKWARD_WORK_CUH_
