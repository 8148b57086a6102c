// How wide a slab of the vocabulary is.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_SLAB_COLUMNS_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_SLAB_COLUMNS_H_

#include <algorithm>
#include <cstdint>

#include "backends/common/log_prob_steps.h"

namespace treadle {

// Each slab reads and writes the hidden states' whole f32 gradient, so a slab
// stays wide even where that exceeds the budget.
inline int64_t SlabColumns(int64_t rows, int64_t vocabulary, DataType dtype,
                           Device device) {
  const bool on_cpu = device.type == DeviceType::kCpu;
  const int64_t budget = on_cpu ? int64_t{32} << 20 : int64_t{264} << 20;
  const int64_t fitting = budget / SizeOf(dtype) / std::max<int64_t>(rows, 1);
  const int64_t most = std::clamp<int64_t>(
      fitting / 256 * 256, on_cpu ? 1024 : 2048, LogitSlab::kMostColumns);
  return std::min({vocabulary, most, RoundUp(CeilDiv(vocabulary, 4), 256)});
}

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_SLAB_COLUMNS_H_
