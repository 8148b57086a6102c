// Products of few rows, which are bound by latency. A tile has 64 columns, and
// the blocks of a cluster share its inner axis.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_

#include "backends/cuda/hopper/product_plan.h"
#include "backends/cuda/native/launch.h"

namespace treadle::cuda::hopper {

inline constexpr int kMostShortRows = 128;

struct ShortPlan {
  static constexpr int kColumns = 64;  // Of a tile.
  // A thread has four sums in each strip of eight columns. The blocks of a
  // cluster take the strips in turn, and each adds up all parts of its own.
  static constexpr int kStrips = kColumns / 8;
  static constexpr int kMostStages = 16;

  explicit ShortPlan(const GemmProblem& p);

  TREADLE_HOST_DEVICE int StageBytes() const {
    return ((tile_rows + 7) / 8 * 8 + kColumns) * 2 * kStepDepth;
  }
  // Those of the warps that have rows. Each has its place in a slot of the
  // inbox, which has a slot for each part of each of the block's strips.
  TREADLE_HOST_DEVICE int SlotThreads() const {
    return (tile_rows + kWarpRows - 1) / kWarpRows * kWarp;
  }
  int InboxBytes() const {
    const int64_t slots = parts == 1 ? 0 : RoundUp(kStrips, parts);
    return static_cast<int>(slots * SlotThreads() * 4 * sizeof(float));
  }

  // Exact, and not 64, since the copy engine is slow to fill rows with zeros.
  int tile_rows = 0;
  int row_tiles = 0;
  int parts = 1;  // Of the inner axis.
  int stages = 0;
  bool prefetches = false;
  bool pays = false;  // Whether it beats both `native` and cuBLAS.
};

// The product's axes are kInnerInner.
treadle_status LaunchShort(const Context& context, const Product& product,
                           const ShortPlan& plan, const GemmProblem& p);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_
