// Products of few rows with a large quantised weight, which are bound by
// reading it.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_STREAM_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_STREAM_H_

#include <optional>

#include "backends/cuda/native/quantized_product.h"

namespace treadle::cuda::hopper {

// A block has a tile of all rows, and the blocks of a cluster share its inner
// axis. A block's teams of warps take the weight's lines in turn.
struct StreamPlan {
  static constexpr int kMostRows = 32;
  static constexpr int kComputingWarps = 16;
  static constexpr int kMostStages = 12;
  static constexpr int kBarrierBytes = 1024;
  // The inputs that are scaled together. No group may be smaller.
  static constexpr int kSpanSlices = 4;

  StreamPlan(const QuantizedProduct& p, int columns, int parts);

  // What is computed, which may be more than the tile has.
  TREADLE_HOST_DEVICE int TeamColumns() const { return 256 >> team_shift; }
  TREADLE_HOST_DEVICE int Teams() const { return 1 << team_shift; }
  TREADLE_HOST_DEVICE int Parts() const { return 1 << part_shift; }
  // Between rows of groups or of sums, which then begin in different banks.
  TREADLE_HOST_DEVICE int Pitch() const { return TeamColumns() + 4; }

  int rows = 0;  // 8, 16 or 32.
  int tile_columns = 0;
  int team_shift = 0, part_shift = 0;  // The counts are powers of two.

  int stages = 0, stage_bytes = 0;
  int shared_bytes = 0;

  double microseconds = 0;  // An estimate.
  bool pays = false;        // Whether it beats `native`.
};

// Nothing if the kernel cannot take this product.
std::optional<StreamPlan> FastestStream(const QuantizedProduct& p);

treadle_status LaunchStream(const Context& context, const QuantizedProduct& p,
                            const StreamPlan& plan);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_STREAM_H_
