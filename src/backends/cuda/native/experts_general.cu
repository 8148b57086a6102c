// The products of experts for any dtype and layout, without tensor cores.
#include "backends/cuda/native/experts.cuh"
#include "backends/cuda/native/float_tiles.cuh"

namespace treadle::cuda {
namespace {

constexpr int kSide = FloatTiles::kRows, kPairs = kSide / 2;
static_assert(kSide == ExpertSteps::kGeneralSlots);

__global__ void __launch_bounds__(FloatTiles::kThreads)
    GeneralProductKernel(const __grid_constant__ StepParams<GroupedProduct> p,
                         Overlap overlap) {
  __shared__ FloatTiles tiles;
  __shared__ FloatTiles::Rows inputs, weights;
  const int columns = ColumnsOfPairs(p, kPairs);
  const int64_t across = CeilDiv(p.columns(), columns);
  const int64_t column = blockIdx.x % across * columns;
  WaitAndLaunchNext(overlap);
  if (blockIdx.x / across >= *p.sorted.tile_count) return;
  const SlotTile tile = p.sorted.tiles[blockIdx.x / across];
  if (const int i = threadIdx.x; i < kSide) {
    inputs.first[i] =
        i < tile.rows ? p.in.At(p.in.RowNumbers(p.sorted)[tile.first + i]).data
                      : nullptr;
    const int64_t first = column + i % kPairs;
    weights.first[i] =
        p.weight.Of(tile.expert)
            .At(OutputOfPair(p, first, first + kPairs, i >= kPairs))
            .data;
  }
  FloatTiles::Square sums;
  tiles.Multiply(inputs, p.in, weights, p.weight, p.weight.inputs, sums);
  TREADLE_UNROLLED (i, FloatTiles::kOwn) {
    if (FloatTiles::RowOf(i) >= tile.rows) break;
    const int slot = p.sorted.slots[tile.first + FloatTiles::RowOf(i)];
    TREADLE_UNROLLED (j, FloatTiles::kOwn / 2) {
      const int64_t first = column + FloatTiles::ColumnOf(j);
      FinishPair(p, tile.expert, slot, first, first + kPairs,
                 {sums[i][j], sums[i][j + FloatTiles::kOwn / 2]});
    }
  }
}

__global__ void __launch_bounds__(FloatTiles::kThreads)
    GeneralGradientKernel(const __grid_constant__ StepParams<GroupedGradient> p,
                          Overlap overlap) {
  __shared__ FloatTiles tiles;
  __shared__ FloatTiles::Rows right;
  const int64_t across = CeilDiv(p.out.inputs, FloatTiles::kSumColumns);
  const int64_t down = CeilDiv(p.out.outputs, kSide);
  const int64_t column = blockIdx.x % across * FloatTiles::kSumColumns;
  const int64_t first_row = blockIdx.x / across % down * kSide;
  const int64_t expert = blockIdx.x / across / down;
  WaitAndLaunchNext(overlap);
  FloatTiles::Sums sums = {};
  const int end = p.sorted.starts[expert + 1];
  for (int first = p.sorted.starts[expert]; first < end; first += kSide) {
    if (const int at = first + threadIdx.x; threadIdx.x < kSide) {
      right.first[threadIdx.x] =
          at < end ? p.right.At(p.right.RowNumbers(p.sorted)[at]).data
                   : nullptr;
    }
    __syncthreads();
    FloatTiles::Square left = {};
    TREADLE_UNROLLED (j, FloatTiles::kOwn) {
      const int at = first + FloatTiles::ColumnOf(j);
      if (at >= end) break;
      const Vector row = p.left.At(p.left.RowNumbers(p.sorted)[at]);
      TREADLE_UNROLLED (i, FloatTiles::kOwn) {
        const int64_t output = first_row + FloatTiles::RowOf(i);
        if (output < p.out.outputs)
          left[i][j] = LoadFloat(row, output * row.step);
      }
    }
    tiles.AddWeighted(left, right, p.right, column, p.out.inputs, sums);
  }
  TREADLE_UNROLLED (i, FloatTiles::kOwn) {
    const int64_t output = first_row + FloatTiles::RowOf(i);
    if (output >= p.out.outputs) break;
    FloatTiles::Store(sums[i], 1, p.out.Of(expert).At(output), 0, column,
                      p.out.inputs);
  }
}

}  // namespace

treadle_status ExpertSteps::MultiplyFloats(const GroupedProduct& p) const {
  return Launch(
      GeneralProductKernel,
      {sorted_.most_tiles * CeilDiv(p.columns(), ColumnsOfPairs(p, kPairs)),
       FloatTiles::kThreads},
      context_, device_, StepParams<GroupedProduct>{p, sorted_});
}

treadle_status ExpertSteps::MultiplyFloats(const GroupedGradient& p) const {
  return Launch(GeneralGradientKernel,
                {sorted_.choices.experts * CeilDiv(p.out.outputs, kSide) *
                     CeilDiv(p.out.inputs, FloatTiles::kSumColumns),
                 FloatTiles::kThreads},
                context_, device_, StepParams<GroupedGradient>{p, sorted_});
}

}  // namespace treadle::cuda
