// A product with a quantised weight, in the form that the tuned kernels take.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_QUANTIZED_PRODUCT_H_
#define TREADLE_BACKENDS_CUDA_NATIVE_QUANTIZED_PRODUCT_H_

#include <cstdint>

#include "backends/cuda/native/launch.h"
#include "ops/quantized_weight.h"

namespace treadle::cuda {

// The inputs that the kernels take at a time. No group is smaller.
inline constexpr int kSliceDepth = 32;
// The kernels load a weight's rows in lines of L2.
inline constexpr int kLineBytes = 128;

TREADLE_HOST_DEVICE constexpr int SlicesInLine(WeightFormat format) {
  return format == WeightFormat::kInt4 ? 8 : 4;
}

struct GroupScales {
  struct Matrix {
    const int8_t* data;
    int stride, step;  // In bytes.
  };

  DataType dtype;  // Of the scales.
  Matrix scale;
  Matrix zero_point;  // Optional.
  // From a column of the result to its row here, and from a slice to its group.
  int column_shift, slice_shift;
  int groups;
};

// out [rows, columns] = x [rows, depth] * W^T + bias.
struct QuantizedProduct {
  // For a problem of which WhyNoQuantizedKernel() gives null.
  explicit QuantizedProduct(const LinearQuantizedProblem& p);

  Device device;
  WeightFormat format;
  DataType dtype;  // Of x.
  int rows, columns, depth;
  int row_bytes, lines;  // Of the weight.
  uint16_t* x;
  uint8_t* codes;
  int x_stride, codes_stride;
  GroupScales scales;
  Vector bias, out;
  int64_t out_stride;
};

// Beyond this, `native` dequantises the weight first.
inline constexpr int kMostFewRows = 128;

// Null if the tuned kernels can take these operands, and otherwise the reason.
const char* WhyNoQuantizedKernel(const LinearQuantizedProblem& p);

// How `native` divides a product. A block takes some tiles of 16 columns on up
// to 16 rows, and its warps take the weight's lines in turn.
struct FewRowsPlan {
  static constexpr int kTileSide = 16;
  static constexpr int kMostWarps = 16;
  static constexpr int kStageBytes = kTileSide * kLineBytes;
  static constexpr int kRingBytes = 2 * kStageBytes;  // Of a warp.

  explicit FewRowsPlan(const QuantizedProduct& p);

  int SharedBytes() const { return warps * (kRingBytes + tiles * kept_bytes); }

  int tile_rows = 0;  // 8 or 16.
  int row_tiles = 0;
  int warps = 0;
  int tiles = 0;  // Of a block.
  // The parts of a line that are scaled apart: each slice, or each four.
  int spans = 0;
  // What a warp keeps of each tile: its sums, and its groups of one line. If it
  // has only one line, the sums replace the groups.
  int kept_bytes = 0, groups_offset = 0;
  int prefetched_columns = 0;  // Of a block.
};

treadle_status LaunchFewRows(const Context& context, const QuantizedProduct& p,
                             const FewRowsPlan& plan);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_QUANTIZED_PRODUCT_H_
