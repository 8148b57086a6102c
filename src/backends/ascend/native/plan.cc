#include "backends/ascend/native/plan.h"

#include <algorithm>
#include <bit>

#include "backends/ascend/chip.h"
#include "backends/ascend/runtime.h"

namespace treadle::ascend::native {
namespace {

int PitchFor(int64_t width) {
  return static_cast<int>(std::bit_ceil(
      static_cast<unsigned>(std::clamp<int64_t>(width, kMinPitch, kMaxPitch))));
}

int TileElements(const Footprint& footprint, int64_t width) {
  const int rest = kVectorBufferBytes / 4 - footprint.rows * PitchFor(width) -
                   footprint.columns * kMaxTileRows;
  const int tiles = footprint.input_slots + kOutputSlots + footprint.tiles;
  return std::min(rest / tiles / kMinPitch * kMinPitch, kMaxTileElements);
}

// The size of the equal pieces, none above `limit`, in which a core does its
// share of `total`.
int PieceSize(int64_t total, int64_t cores, int limit) {
  const int64_t share = std::max<int64_t>(CeilDiv(total, cores), 1);
  return static_cast<int>(CeilDiv(share, CeilDiv(share, limit)));
}

Tiling Cut(int64_t runs, int64_t rows, int64_t width, int height, int pitch) {
  const int64_t tiles_per_run = CeilDiv(rows, height);
  return {.rows = rows,
          .width = width,
          .tiles_per_run = tiles_per_run,
          .tiles = runs * tiles_per_run,
          .chunks = CeilDiv(width, pitch),
          .height = height,
          .pitch = pitch};
}

}  // namespace

Plan::Plan(Device device, const Footprint& footprint, int64_t width)
    // A device that does not exist has no cores, and fails at the launch.
    : cores_(std::max(VectorCoreCount(device.index), 1)),
      tile_elements_(TileElements(footprint, width)) {}

Tiling Plan::AddRows(int64_t runs, int64_t rows, int64_t width,
                     int max_height) {
  const int pitch = PitchFor(width);
  const int height = PieceSize(runs * rows, cores_,
                               std::min(max_height, tile_elements_ / pitch));
  const Tiling tiling = Cut(runs, rows, width, height, pitch);
  items_ += tiling.tiles;
  return tiling;
}

Tiling Plan::AddElements(int64_t runs, int64_t rows, int64_t width,
                         int spread) {
  const int limit = tile_elements_ / spread / kMinPitch * kMinPitch;
  if (rows > 1 && width <= kMaxPitch / spread) {
    return AddRows(runs, rows, width, limit / PitchFor(width));
  }
  // The least piece that is worth a transfer of its own.
  constexpr int64_t kMinChunk = 512;
  const int piece = PieceSize(runs * rows * width, cores_, limit);
  const int64_t chunks = std::max<int64_t>(CeilDiv(width, piece), 1);
  const int64_t pitch =
      std::max(RoundUp(CeilDiv(width, chunks), kMinPitch), kMinChunk);
  const Tiling tiling = Cut(runs, rows, width, 1, static_cast<int>(pitch));
  items_ += tiling.tiles * tiling.chunks;
  return tiling;
}

Tiling Plan::AddColumns(int64_t rows, int64_t width) {
  const int pitch = PitchFor(CeilDiv(width, cores_));
  const Tiling tiling = Cut(1, rows, width, tile_elements_ / pitch, pitch);
  items_ += tiling.chunks;
  return tiling;
}

Layout Plan::layout() const {
  return {.cores = static_cast<int32_t>(std::min(cores_, items_)),
          .buffer_bytes = kVectorBufferBytes,
          .tile_elements = tile_elements_};
}

int64_t RunLength(const RowShape& rows) { return rows.extents[rows.rank - 1]; }

int64_t RunCount(const RowShape& rows) {
  return rows.count == 0 ? 0 : rows.count / RunLength(rows);
}

OuterAxes OuterAxesOf(const RowShape& rows) {
  OuterAxes axes{};
  axes.rank = rows.rank - 1;
  std::copy_n(rows.extents, axes.rank, axes.extents);
  return axes;
}

Matrix MatrixOf(const RowShape& rows, const Operand& operand) {
  Matrix matrix{};
  matrix.first = StripOf(operand, operand.strides[rows.rank - 1]);
  std::copy_n(operand.strides, rows.rank - 1, matrix.outer_strides);
  return matrix;
}

uint64_t AddressOf(const void* data) {
  return reinterpret_cast<uintptr_t>(data);
}

Strip StripOf(const Vector& vector, int64_t stride) {
  return {AddressOf(vector.data), stride, static_cast<int32_t>(vector.dtype)};
}

Answer AcceptAdjacent(std::initializer_list<Vector> vectors,
                      size_t workspace_size) {
  for (const Vector& vector : vectors) {
    if (vector && vector.step != 1) {
      return Refuse("the tensors need a common innermost axis of stride 1");
    }
  }
  return Tuned(workspace_size);
}

}  // namespace treadle::ascend::native
