// Products of few rows, which are bound by latency. A tile has 64 columns, and
// the blocks of a cluster share its inner axis. A gated tile has 32 columns of
// the gate, and the same of the up.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_

#include "backends/cuda/hopper/product_plan.h"
#include "backends/cuda/native/launch.h"

namespace treadle::cuda::hopper {

inline constexpr int kMostShortRows = 128;
inline constexpr int kMostShortProducts = 3;

// Whether one launch takes these, of which WhyNotMultiplied() gives null.
bool AreShort(Terms products);

struct ShortPlan {
  static constexpr int kColumns = 64;  // Of a tile, at most.
  // A thread has four sums in each strip of eight columns. The blocks of a
  // cluster take the strips in turn, and each adds up all parts of its own.
  static constexpr int kStrips = kColumns / 8;
  static constexpr int kMostStages = 16;

  ShortPlan(const Context& context, Terms products, bool is_gated = false);

  Answer answer() const {
    return pays ? Tuned()
                : Slow(
                      "with few rows it is tuned for small weights with few "
                      "outputs");
  }

  TREADLE_HOST_DEVICE int StageBytes() const {
    return ((tile_rows + 7) / 8 * 8 + tile_columns) * 2 * kStepDepth;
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
  int tile_columns = kColumns;
  int row_tiles = 0, column_tiles = 0;
  int parts = 1;  // Of the inner axis.
  int stages = 0;
  bool is_narrow =
      false;  // Whether a tile is 32 by 32 at most, and has one part.
  bool prefetches = false;
  bool pays = false;  // Whether it beats both `native` and cuBLAS.
};

// With `gated` results, the products are a gate and its up.
treadle_status RunShort(const Context& context, Terms products,
                        const GatedResults& gated = {},
                        Activation activation = {});

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_
