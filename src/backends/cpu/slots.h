// What the CPU's providers of experts share.
#ifndef TREADLE_BACKENDS_CPU_SLOTS_H_
#define TREADLE_BACKENDS_CPU_SLOTS_H_

#include <algorithm>
#include <numeric>

#include "backends/common/experts_steps.h"
#include "backends/cpu/scalar.h"

namespace treadle::cpu {

// Negative if the slot has none.
inline int ExpertOf(const Choices& choices, int slot) {
  const int64_t id = GetIndex(choices.OfSlot(choices.ids, slot));
  return choices.IsExpert(id) ? static_cast<int>(id) : -1;
}

// 1 if there are no weights.
inline float WeightOf(const Choices& choices, const StridedRows& weights,
                      int slot) {
  return weights ? Get(choices.OfSlot(weights, slot), 0) : 1;
}

inline void ClearProjected(const Combination& p, int slot) {
  for (int64_t i = 0; p.projected && i < p.projected_width; ++i)
    Set(p.projected.At(slot), i, 0);
}

inline treadle_status SortSlots(const SortedSlots& sorted) {
  const Choices& choices = sorted.choices;
  int* const starts = sorted.starts;
  std::fill_n(starts, choices.experts + 1, 0);
  for (int slot = 0; slot < choices.slots(); ++slot) {
    if (const int expert = ExpertOf(choices, slot); expert >= 0)
      ++starts[expert];
  }
  // These are ends at first, and filling each part backwards makes them starts.
  std::partial_sum(starts, starts + choices.experts + 1, starts);
  for (int slot = choices.slots() - 1; slot >= 0; --slot) {
    const int expert = ExpertOf(choices, slot);
    if (expert < 0) continue;
    const int place = --starts[expert];
    sorted.slots[place] = slot;
    sorted.tokens[place] = slot / choices.top_k;
  }
  int tiles = 0;
  for (int expert = 0; expert < choices.experts; ++expert) {
    const int end = starts[expert + 1];
    for (int first = starts[expert]; first < end; first += sorted.tile_rows) {
      sorted.tiles[tiles++] = {expert, first,
                               std::min(sorted.tile_rows, end - first)};
    }
  }
  *sorted.tile_count = tiles;
  return TREADLE_OK;
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_SLOTS_H_
