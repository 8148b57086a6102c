// The products of experts for few tokens, which read only the chosen experts.
// A block streams 16 rows of a weight past up to eight slots, and its warps
// share the inner axis.
#include "backends/cuda/native/experts.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda {
namespace {

constexpr int kWarps = 4, kPairs = 8;
constexpr int kLoads = 4;          // Of a row at a time.
constexpr int kSlice = 4 * kPack;  // Of a row in one load.

template <DataType kDtype>
__global__ void __launch_bounds__(kWarps* kWarp, 7)
    StreamExpertsKernel(const __grid_constant__ StepParams<GroupedProduct> p,
                        Overlap overlap) {
  __shared__ float4 of_warp[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned columns = ColumnsOfPairs(p, kPairs);
  const unsigned across =
      (static_cast<unsigned>(p.columns()) + columns - 1) / columns;
  const int number = blockIdx.x / across;
  const int column = blockIdx.x % across * columns + lane / 4;
  const int depth = static_cast<int>(p.weight.inputs);
  // Each warp has whole lines of L2.
  const int share =
      static_cast<int>(CeilDiv(depth, kWarps * 2 * kSlice)) * 2 * kSlice;
  const int end = min(depth, (warp + 1) * share);
  WaitAndLaunchNext(overlap);
  const SlotTile tile = p.sorted.tiles[number];
  if (number >= *p.sorted.tile_count) return;

  const uint16_t* weights[2];
  TREADLE_UNROLLED (i, 2) {
    weights[i] =
        static_cast<const uint16_t*>(p.weight.data) +
        tile.expert * p.weight.expert_stride +
        OutputOfPair(p, column, column + kPairs, i == 1) * p.weight.stride;
  }
  const bool has_input = lane / 4 < tile.rows;
  const int own = tile.first + min(lane / 4, tile.rows - 1);
  const uint16_t* const input = static_cast<const uint16_t*>(p.in.data) +
                                p.in.RowNumbers(p.sorted)[own] * p.in.stride;
  const int own_slot = p.sorted.slots[own];
  float sums[4] = {};
#pragma unroll 1
  for (int first = warp * share; first < end; first += kLoads * kSlice) {
    const int k = first + lane % 4 * kPack;
    uint4 w[kLoads][2] = {}, x[kLoads] = {};
    TREADLE_UNROLLED (load, kLoads) {
      if (k + load * kSlice >= end) continue;
      TREADLE_UNROLLED (i, 2)
        w[load][i] = LoadOnce(weights[i] + k + load * kSlice);
    }
    TREADLE_UNROLLED (load, kLoads) {
      if (has_input && k + load * kSlice < end)
        x[load] = *reinterpret_cast<const uint4*>(input + k + load * kSlice);
    }
    TREADLE_UNROLLED (load, kLoads)
      MultiplyAdd32<kDtype>(w[load][0], w[load][1], x[load], sums);
  }
  of_warp[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();

  // A lane has sums of two slots, and each of two warps finishes one.
  const int row = lane % 4 * 2 + warp % 2;
  const int slot = __shfl_sync(kAllLanes, own_slot, 4 * row);
  if (warp >= 2 || row >= tile.rows) return;
  float2 totals = {};
  TREADLE_UNROLLED (other, kWarps) {
    const float4 four = of_warp[other][lane];
    totals.x += warp == 0 ? four.x : four.y;
    totals.y += warp == 0 ? four.z : four.w;
  }
  FinishPair(p, tile.expert, slot, column, column + kPairs, totals);
}

}  // namespace

treadle_status ExpertSteps::Stream(const GroupedProduct& p) const {
  return Launch(
      dtype_ == kBF16 ? StreamExpertsKernel<kBF16> : StreamExpertsKernel<kF16>,
      {sorted_.most_tiles * CeilDiv(p.columns(), ColumnsOfPairs(p, kPairs)),
       kWarps * kWarp},
      context_, device_, StepParams<GroupedProduct>{p, sorted_});
}

}  // namespace treadle::cuda
