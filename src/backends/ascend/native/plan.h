// Cuts a problem into tiles, and describes its operands to a kernel.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_PLAN_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_PLAN_H_

#include <cstdint>
#include <initializer_list>

#include "backends/ascend/native/kernels/args.h"
#include "backends/common/provider.h"
#include "core/rows.h"

namespace treadle::ascend::native {

// The work of one launch.
class Plan {
 public:
  // `width` is that of the rows in the footprint, if it has any.
  Plan(Device device, const Footprint& footprint, int64_t width = 0);

  // For work along rows: one core takes all chunks of a tile, and their bounds
  // depend on the width alone.
  Tiling AddRows(int64_t runs, int64_t rows, int64_t width,
                 int max_height = kMaxTileRows);
  // For independent elements: any core takes any chunk. A tile still fits with
  // `spread` times its pitch.
  Tiling AddElements(int64_t runs, int64_t rows, int64_t width, int spread = 1);
  // For work down columns: one core takes all tiles of a chunk.
  Tiling AddColumns(int64_t rows, int64_t width);

  // For all that has been added; no core is left without work.
  Layout layout() const;

 private:
  int64_t cores_;
  int tile_elements_;
  int64_t items_ = 0;
};

// The last of a problem's row axes runs along a tile, and the rest are outer.
int64_t RunLength(const RowShape& rows);
int64_t RunCount(const RowShape& rows);
OuterAxes OuterAxesOf(const RowShape& rows);
Matrix MatrixOf(const RowShape& rows, const Operand& operand);

uint64_t AddressOf(const void* data);
Strip StripOf(const Vector& vector, int64_t stride = 0);

// Tuned, if the columns of every vector that is given are adjacent.
Answer AcceptAdjacent(std::initializer_list<Vector> vectors,
                      size_t workspace_size = 0);

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_PLAN_H_
