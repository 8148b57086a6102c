// What the products of experts share. A block works alone on its tiles, since
// an expert's rows would seldom fill a pair's. Its first warpgroup gathers rows
// with cp.async, which the copy engine cannot do.
//
// A `Work` has the kernel's Params and Memory, Load() for that warpgroup, and
// an Epilogue whose Begin(index) returns the item's steps, or 0 after the last.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_GATHERED_PRODUCT_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_GATHERED_PRODUCT_CUH_

#include <algorithm>
#include <cstdint>

#include "backends/cuda/hopper/experts.h"
#include "backends/cuda/hopper/held_tile.cuh"

namespace treadle::cuda::hopper {

template <DenseAxes kAxes>
struct GatheredMemory {
  static constexpr int kStages = 4;
  static constexpr bool kIsGathered = true;

  ProductStage<kAxes> stages[kStages];
  Ring<kStages> ring;
};

// The same columns of every row of a matrix.
class RowUnits {
 public:
  TREADLE_DEVICE RowUnits(const StridedRows& x, int column)
      : first_(static_cast<char*>(x.data) + 2 * column),
        stride_(static_cast<int>(2 * x.stride)) {}

  TREADLE_DEVICE char* operator[](int row) const {
    return Advanced(first_, row, stride_);
  }

 private:
  char* first_;
  int stride_;  // In bytes.
};

// Where a unit of a row lies in a panel.
TREADLE_DEVICE uint32_t SwizzledOffset(unsigned row, unsigned unit) {
  return row * kRowBytes + (unit ^ row) % 8 * kUnitBytes;
}

struct TilePlace {
  int row, column;
};

// Rows of tiles are walked a band at a time, column by column, so that a wave
// is about square and finds its factors in L2. An index past the last tile
// gives a row past the last.
TREADLE_DEVICE TilePlace PlaceInBands(unsigned index, int down,
                                      unsigned across) {
  constexpr int kBand = 8;
  const int first = static_cast<int>(index / (kBand * across)) * kBand;
  index -= first * across;
  const unsigned rows = max(min(kBand, down - first), 1);
  const unsigned column = index / rows;
  return {column < across ? first + static_cast<int>(index % rows) : down,
          static_cast<int>(column)};
}

// Where a thread's units go. A negative row is not stored.
struct GatheredPlaces {
  TREADLE_DEVICE int RowOf(int unit) const { return rows[UnitRow(unit) / 8]; }

  int rows[2] = {-1, -1};
  int column = 0, expert = 0;
};

// The chores of an epilogue that only stores its tile.
template <typename UnitOf>
TREADLE_DEVICE void StoreTwoUnits(const StridedRows& out, int columns,
                                  const GatheredPlaces& places, int chore,
                                  UnitOf unit_of) {
  const uint4 units[] = {unit_of(2 * chore), unit_of(2 * chore + 1)};
  const int row = places.RowOf(2 * chore);
  char* const first = RowUnits(out, places.column)[row];
  TREADLE_UNROLLED (i, 2) {
    const int column = UnitColumn(2 * chore + i);
    if (row >= 0 && places.column + column < columns)
      *reinterpret_cast<uint4*>(first + 2 * column) = units[i];
  }
}

template <DataType kDtype, typename Work>
__global__ void __launch_bounds__((kProductGroups + 1) * kGroupThreads, 1)
    GatheredKernel(const __grid_constant__ typename Work::Params p,
                   Overlap overlap) {
  auto& m = BlockMemory<typename Work::Memory>();
  if (threadIdx.x == 0) {
    m.ring.Init(Work::kArrivals, kProductWarps);
    FenceSharedStores();
  }
  __syncthreads();
  WaitAndLaunchNext(overlap);
  const int warp = WarpOfBlock();
  if (warp < kGroupWarps) {
    Registers<kProductGroups>::GiveUp();
    Work::Load(p, m, warp);
    WaitForCopies();
  } else {
    Registers<kProductGroups>::Take();
    typename Work::Epilogue epilogue(p, warp - kGroupWarps);
    TileSums<kDtype, typename Work::Memory> tile(m, warp - kGroupWarps);
    for (int index = blockIdx.x;; index += gridDim.x) {
      const unsigned steps = epilogue.Begin(index);
      tile.Multiply(steps, epilogue, [] {});
      if (steps == 0) return;
      tile.ReleaseLastStage();
      epilogue.Hold(tile.sums());
    }
  }
}

template <DataType kDtype, typename Work>
treadle_status LaunchGathered(const Context& context, Device device,
                              int64_t most_items,
                              const typename Work::Params& p) {
  return Launch(
      GatheredKernel<kDtype, Work>,
      {std::min<int64_t>(most_items, InfoOf(device.index).sm_count),
       (kProductGroups + 1) * kGroupThreads, sizeof(typename Work::Memory)},
      context, device, p);
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_GATHERED_PRODUCT_CUH_
