// The products of 16-bit experts for few tokens.
#include "backends/cuda/native/experts_streamed.cuh"

namespace treadle::cuda {
namespace {

constexpr int kLoads = 4;          // Of a row at a time.
constexpr int kSlice = 4 * kPack;  // Of a row in one load.

template <DataType kDtype>
__global__ void __launch_bounds__(kStreamWarps* kWarp, 7)
    StreamExpertsKernel(const __grid_constant__ StepParams<GroupedProduct> p,
                        Overlap overlap) {
  const StreamedPair own(p);
  const int lane = own.lane, warp = own.warp;
  const int depth = static_cast<int>(p.weight.inputs);
  // Each warp has whole lines of L2.
  const int share =
      static_cast<int>(CeilDiv(depth, kStreamWarps * 2 * kSlice)) * 2 * kSlice;
  const int end = min(depth, (warp + 1) * share);
  WaitAndLaunchNext(overlap);
  const SlotTile tile = p.sorted.tiles[own.number];
  if (own.number >= *p.sorted.tile_count) return;

  const uint16_t* weights[2];
  TREADLE_UNROLLED (i, 2) {
    weights[i] = static_cast<const uint16_t*>(p.weight.data) +
                 tile.expert * p.weight.expert_stride +
                 own.Output(p, i) * p.weight.stride;
  }
  const bool has_input = lane / 4 < tile.rows;
  const uint16_t* const input = own.Input(p, tile);
  const int own_slot = p.sorted.slots[own.Place(tile)];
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
  own.Finish(p, tile, own_slot, sums);
}

}  // namespace

treadle_status ExpertSteps::Stream(const GroupedProduct& p) const {
  return Launch(
      dtype_ == kBF16 ? StreamExpertsKernel<kBF16> : StreamExpertsKernel<kF16>,
      StreamGrid(p, sorted_), context_, device_,
      StepParams<GroupedProduct>{p, sorted_});
}

}  // namespace treadle::cuda
