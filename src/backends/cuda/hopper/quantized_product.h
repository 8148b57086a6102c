// Products with a quantised weight on Hopper. A tile has 128 columns, and the
// blocks of a cluster share its inner axis.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_PRODUCT_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_PRODUCT_H_

#include <cuda.h>

#include <algorithm>
#include <bit>

#include "backends/cuda/hopper/product_plan.h"
#include "backends/cuda/native/quantized_product.h"

namespace treadle::cuda::hopper {

struct QuantizedPlan {
  static constexpr int kColumns = 128;  // Of a tile.
  static constexpr int kMostStages = 16;
  static constexpr int kBarrierBytes = 1024;
  static constexpr int kCodeBytes = kColumns * kLineBytes;  // Of a stage.
  // Between the rows of a finished tile, whose columns then lie in other banks.
  static constexpr int kSumPitch = kColumns + 4;

  QuantizedPlan(const QuantizedProduct& p, int most_rows, int part_count);

  // The tensor cores take 32, 64, 128 or 256.
  int ComputedRows() const {
    return static_cast<int>(std::bit_ceil<unsigned>(std::max(tile_rows, 32)));
  }
  TREADLE_HOST_DEVICE int InputStageBytes() const {
    return (tile_rows + 7) / 8 * 8 * 2 * kStepDepth;
  }
  // The codes of a line, and then a scale and a zero point for each group.
  TREADLE_HOST_DEVICE int WeightStageBytes() const {
    return kCodeBytes + groups_in_line * kColumns * 8;
  }
  // A finished tile takes the stages' place.
  int SharedBytes() const {
    return kBarrierBytes + std::max(input_stages * InputStageBytes() +
                                        weight_stages * WeightStageBytes(),
                                    tile_rows * kSumPitch * 4);
  }

  int row_tiles = 0;
  // Exact, since the copy engine is slow to fill rows with zeros.
  int tile_rows = 0;
  int parts = 0;  // Of the inner axis.
  int groups_in_line = 0;
  int input_stages = 0, weight_stages = 0;
  double microseconds = 0;  // An estimate.
};

treadle_status LaunchQuantized(const Context& context,
                               const QuantizedProduct& p,
                               const QuantizedPlan& plan);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_QUANTIZED_PRODUCT_H_
