// Products of few rows, which are bound by latency. The blocks of a cluster
// share a tile's inner axis. Half of a gated tile's columns are the gate's, and
// half the same of the up.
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
  static constexpr int kMostTileRows = 64;
  // A thread has four sums in each strip. The blocks of a cluster take the
  // strips in turn, and each adds up all parts of its own.
  static constexpr int kStripColumns = 8;
  static constexpr int kMostParts = 4, kMostStages = 32;
  static constexpr int kBarrierBytes = 1024;

  // The tensor cores take 16, 32, 48, 64 or 96.
  static int ComputedColumns(int columns) {
    return static_cast<int>(RoundUp(columns, columns > 64 ? 32 : 16));
  }
  // A narrow tile's products are too short to hide a step's barriers.
  static constexpr TREADLE_HOST_DEVICE int PanelsOfStep(int computed_columns) {
    return computed_columns <= 32 ? 2 : 1;
  }

  ShortPlan(const Context& context, Terms products, bool is_gated = false);

  Answer answer() const {
    return pays ? Tuned() : Slow("with few rows it is tuned for small weights");
  }

  // The tile's rows of x, and then the weight's, over 64 inner indices.
  TREADLE_HOST_DEVICE int PanelBytes() const {
    return ((tile_rows + 7) / 8 * 8 + tile_columns) * 2 * kStepDepth;
  }
  // Those of the warps that have rows. Each has its place in a slot of the
  // inbox, which has a slot for each part of each of the block's strips.
  TREADLE_HOST_DEVICE int SlotThreads() const {
    return (tile_rows + kWarpRows - 1) / kWarpRows * kWarp;
  }

  // Exact, since the copy engine is slow to fill rows with zeros.
  int tile_rows = 0, tile_columns = 0;
  int row_tiles = 0, column_tiles = 0;
  int parts = 1;  // Of the inner axis.
  int steps = 0, stages = 0;
  int shared_bytes = 0;
  int prefetched_steps = 0;  // Of each part.
  bool pays = false;         // Whether it beats both `native` and cuBLAS.
};

// With `gated` results, the products are a gate and its up.
treadle_status RunShort(const Context& context, Terms products,
                        const GatedResults& gated = {},
                        Activation activation = {});

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_SHORT_H_
