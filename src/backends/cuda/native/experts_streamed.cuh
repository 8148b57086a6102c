// What the products of experts for few tokens share. They read only the chosen
// experts. A block streams 16 rows of a weight past up to eight slots, and its
// warps share the inner axis.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_STREAMED_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_STREAMED_CUH_

#include "backends/cuda/native/experts.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda {

inline constexpr int kStreamWarps = 4, kStreamedPairs = 8;

inline Grid StreamGrid(const GroupedProduct& p, const SortedSlots& sorted) {
  return {sorted.most_tiles *
              CeilDiv(p.columns(), ColumnsOfPairs(p, kStreamedPairs)),
          kStreamWarps * kWarp};
}

// A thread's tile of slots, and its pair of outputs.
struct StreamedPair {
  TREADLE_DEVICE explicit StreamedPair(const GroupedProduct& p)
      : lane(threadIdx.x % kWarp), warp(threadIdx.x / kWarp) {
    const unsigned columns = ColumnsOfPairs(p, kStreamedPairs);
    const unsigned across =
        (static_cast<unsigned>(p.columns()) + columns - 1) / columns;
    number = blockIdx.x / across;
    column = blockIdx.x % across * columns + lane / 4;
  }

  // The weight's row for member 0 or 1 of the pair.
  TREADLE_DEVICE int64_t Output(const GroupedProduct& p, int member) const {
    return OutputOfPair(p, column, column + kStreamedPairs, member == 1);
  }

  // In the sorted list, the slot whose input it loads. A lane beyond the tile's
  // slots repeats the last.
  TREADLE_DEVICE int Place(const SlotTile& tile) const {
    return tile.first + min(lane / 4, tile.rows - 1);
  }
  TREADLE_DEVICE const uint16_t* Input(const StepParams<GroupedProduct>& p,
                                       const SlotTile& tile) const {
    return static_cast<const uint16_t*>(p.in.data) +
           p.in.RowNumbers(p.sorted)[Place(tile)] * p.in.stride;
  }

  // Adds up the warps' sums, and stores them. `own_slot` is that at Place().
  TREADLE_DEVICE void Finish(const GroupedProduct& p, const SlotTile& tile,
                             int own_slot, const float (&sums)[4]) const {
    __shared__ float4 of_warp[kStreamWarps][kWarp];
    of_warp[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();

    // A lane has sums of two slots, and each of two warps finishes one.
    const int row = lane % 4 * 2 + warp % 2;
    const int slot = __shfl_sync(kAllLanes, own_slot, 4 * row);
    if (warp >= 2 || row >= tile.rows) return;
    float2 totals = {};
    TREADLE_UNROLLED (other, kStreamWarps) {
      const float4 four = of_warp[other][lane];
      totals.x += warp == 0 ? four.x : four.y;
      totals.y += warp == 0 ? four.z : four.w;
    }
    FinishPair(p, tile.expert, slot, column, column + kStreamedPairs, totals);
  }

  int lane, warp;
  int number, column;  // Of the tile, and of the pair's first member.
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_EXPERTS_STREAMED_CUH_
