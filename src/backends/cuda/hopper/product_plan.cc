#include "backends/cuda/hopper/product_plan.h"

#include "backends/cuda/runtime.h"

namespace treadle::cuda::hopper {

ProductPlan::ProductPlan(Terms terms, int columns_of_tile)
    : rows(static_cast<int>(terms[0].m)),
      columns(static_cast<int>(terms[0].n)),
      tiles_down(static_cast<int>(CeilDiv(rows, kTileRows))),
      tiles_across(static_cast<int>(CeilDiv(columns, columns_of_tile))),
      pairs(InfoOf(terms[0].device.index).sm_count / kPairBlocks),
      tile_columns(columns_of_tile),
      whole_tiles(tiles_down * tiles_across) {
  for (size_t i = 0; i < terms.size(); ++i) {
    steps += static_cast<int>(CeilDiv(terms[i].k, kStepDepth));
    term_ends[i] = steps;
  }
  last_wave_steps = steps;
  members[0] = {0, 0, rows, columns};
}

void ProductPlan::Append(const GemmProblem& p, bool is_beside) {
  ListMember& member = members[member_count++];
  member = {0, 0, static_cast<int>(p.m), static_cast<int>(p.n)};
  if (is_beside) {
    member.first_column = tiles_across;
    columns += member.columns;
    tiles_across += static_cast<int>(CeilDiv(p.n, tile_columns));
  } else {
    member.first_row = tiles_down * kTileRows;
    rows += member.rows;
    tiles_down += static_cast<int>(CeilDiv(p.m, kTileRows));
  }
  whole_tiles = tiles_down * tiles_across;
}

void ProductPlan::SplitLastWave() {
  // To store a wave's parts and to read them again takes about this many steps.
  constexpr int kStepsForParts = 16;
  constexpr int kMostParts = 8;
  const int last_tiles = whole_tiles % pairs;
  if (last_tiles == 0) return;
  for (int count = 2; count <= kMostParts; ++count) {
    const int64_t split_steps = CeilDiv(int64_t{last_tiles} * count, pairs) *
                                (CeilDiv(steps, count) + kStepsForParts);
    if (split_steps >= last_wave_steps) continue;
    last_wave_steps = static_cast<int>(split_steps);
    parts = count;
  }
  if (parts == 1) return;
  split_tiles = last_tiles;
  whole_tiles -= last_tiles;
}

bool ProductPlan::Pays(Gain gain) const {
  // A shorter product is bound by storing its result.
  constexpr int kLeastSteps = 8;
  const int64_t earlier_waves = (whole_tiles + split_tiles - 1) / pairs;
  const auto ours =
      static_cast<double>(earlier_waves * steps + last_wave_steps);
  // cuBLAS has tiles of many sizes, so it wastes little of any wave.
  const double waves =
      static_cast<double>(rows) / kTileRows * columns / tile_columns / pairs;
  return steps >= kLeastSteps &&
         ours + gain.lost_at_end <=
             waves * ((1 + gain.on_each_step) * steps + gain.on_each_tile);
}

}  // namespace treadle::cuda::hopper
