// The products of 16-bit experts on every GPU's tensor cores. A block has a
// tile of 64 rows by two runs of 64 columns, and a warp half the rows of one
// run.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/native/experts.cuh"
#include "backends/cuda/native/warp_matrix.cuh"

namespace treadle::cuda {
namespace {

constexpr int kTileSide = ExpertSteps::kGeneralSlots, kStages = 3;
constexpr int kWarpRows = kTileSide / 2;

using Square = SharedTile<kTileSide, kTileSide>;
template <DataType kDtype>
using WarpSums = WarpMatrix<kDtype, kWarpRows, kTileSide>;

struct Stage {
  Square left, runs[2];
};

union TileMemory {
  Stage stages[kStages];
  // The padding spreads a warp's stores over the banks.
  float sums[kTileSide][2 * kTileSide + 8];
};

TREADLE_DEVICE int OwnRun() { return threadIdx.x / kWarp % 2; }
TREADLE_DEVICE int OwnFirstRow() { return threadIdx.x / kWarp / 2 * kWarpRows; }

TREADLE_DEVICE int UpToSide(int64_t count) {
  return static_cast<int>(std::clamp<int64_t>(count, 0, +kTileSide));
}

// Calls load(step, stage) two steps before it multiplies that stage. An operand
// that is `kDown` has the inner axis down its rows.
template <bool kLeftIsDown, bool kRunIsDown, DataType kDtype, typename Load>
TREADLE_DEVICE void MultiplySteps(int steps, Load load,
                                  WarpSums<kDtype>& sums) {
  Stage* const stages = SharedMemory<TileMemory>().stages;
  const auto start = [&](int step) {
    if (step < steps) load(step, stages[step % kStages]);
    EndCopyGroup();
  };
  start(0);
  start(1);
  const int own_blocks = OwnFirstRow() / kBlockSide;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    WaitForOlderCopies();
    __syncthreads();
    start(step + 2);
    const Stage& stage = stages[step % kStages];
    const Square& run = stage.runs[OwnRun()];
    sums.template AddProduct<kTileSide>(
        [&](int i, int k) {
          if (!kLeftIsDown) return stage.left.Left(i, k, own_blocks);
          return Crossed(stage.left.Right(k, own_blocks + i));
        },
        [&](int k, int j) {
          return kRunIsDown ? run.Right(k, j) : run.RightTransposed(j, k);
        });
  }
}

// The rows that a thread copies, for the slots from `first` in the sorted list.
// A negative number stands for a row of zeros.
struct GatheredRows {
  TREADLE_DEVICE GatheredRows(const SlotRows& x, const SortedSlots& sorted,
                              int first, int end)
      : data(static_cast<const uint16_t*>(x.data)), stride(x.stride) {
    TREADLE_UNROLLED (i, kTileSide / kBlockSide) {
      const int at = first + i * kBlockSide + Square::OwnRow();
      numbers[i] = at < end ? x.RowNumbers(sorted)[at] : -1;
    }
  }

  TREADLE_DEVICE void Copy(int64_t column, int64_t width, Square& to) const {
    TREADLE_UNROLLED (i, kTileSide / kBlockSide) {
      to.CopyRow(i, data + numbers[i] * stride + column + Square::OwnColumn(),
                 numbers[i] >= 0, UpToSide(width - column));
    }
  }

  const uint16_t* data;
  int64_t stride;
  int numbers[kTileSide / kBlockSide];
};

template <DataType kDtype, bool kIsTransposed>
__global__ void __launch_bounds__(kCopiers)
    TiledProductKernel(const __grid_constant__ StepParams<GroupedProduct> p,
                       Overlap overlap) {
  const int columns = ColumnsOfPairs(p, kTileSide);
  const int64_t across = CeilDiv(p.columns(), columns);
  const int64_t column = blockIdx.x % across * columns;
  const bool are_neighbours = p.is_gated && p.gate.is_interleaved;
  const int64_t first_output = are_neighbours ? 2 * column : column;
  const int64_t runs_apart =
      p.is_gated && !are_neighbours ? p.gate.inner : kTileSide;
  WaitAndLaunchNext(overlap);
  if (blockIdx.x / across >= *p.sorted.tile_count) return;
  const SlotTile tile = p.sorted.tiles[blockIdx.x / across];
  const GatheredRows inputs(p.in, p.sorted, tile.first, tile.first + tile.rows);
  const StridedRows weight = p.weight.Of(tile.expert);

  WarpSums<kDtype> sums;
  MultiplySteps<false, kIsTransposed>(
      static_cast<int>(CeilDiv(p.weight.inputs, kTileSide)),
      [&](int step, Stage& stage) {
        const int64_t k = step * kTileSide;
        inputs.Copy(k, p.weight.inputs, stage.left);
        const int depth = UpToSide(p.weight.inputs - k);
        TREADLE_UNROLLED (run, 2) {
          const int64_t output = first_output + run * runs_apart;
          const int outputs = UpToSide(p.weight.outputs - output);
          const auto* const first = static_cast<const uint16_t*>(weight.data) +
                                    output * weight.stride + k * weight.step;
          if (kIsTransposed) {
            stage.runs[run].Copy(first, weight.step, depth, outputs);
          } else {
            stage.runs[run].Copy(first, weight.stride, outputs, depth);
          }
        }
      },
      sums);

  // A pair's members may lie in two warps.
  auto& shared = SharedMemory<TileMemory>().sums;
  __syncthreads();
  sums.ForEach([&](float sum, int r, int c) {
    shared[OwnFirstRow() + sums.RowOf(r)]
          [OwnRun() * kTileSide + sums.ColumnOf(c)] = sum;
  });
  __syncthreads();
  const int pair = threadIdx.x % kTileSide;
#pragma unroll 2
  for (int row = threadIdx.x / kTileSide; row < tile.rows;
       row += kCopiers / kTileSide) {
    FinishPair(p, tile.expert, p.sorted.slots[tile.first + row], column + pair,
               column + pair + kTileSide,
               {shared[row][are_neighbours ? 2 * pair : pair],
                shared[row][are_neighbours ? 2 * pair + 1 : kTileSide + pair]});
  }
}

template <DataType kDtype>
__global__ void __launch_bounds__(kCopiers)
    TiledGradientKernel(const __grid_constant__ StepParams<GroupedGradient> p,
                        Overlap overlap) {
  const int64_t across = CeilDiv(p.out.inputs, 2 * kTileSide);
  const int64_t down = CeilDiv(p.out.outputs, kTileSide);
  const int64_t column = blockIdx.x % across * 2 * kTileSide;
  const int64_t row = blockIdx.x / across % down * kTileSide;
  const int64_t expert = blockIdx.x / across / down;
  WaitAndLaunchNext(overlap);
  const int first = p.sorted.starts[expert], end = p.sorted.starts[expert + 1];
  WarpSums<kDtype> sums;
  MultiplySteps<true, true>(
      static_cast<int>(CeilDiv(end - first, kTileSide)),
      [&](int step, Stage& stage) {
        const GatheredRows left(p.left, p.sorted, first + step * kTileSide,
                                end);
        const GatheredRows right(p.right, p.sorted, first + step * kTileSide,
                                 end);
        left.Copy(row, p.out.outputs, stage.left);
        TREADLE_UNROLLED (run, 2)
          right.Copy(column + run * kTileSide, p.out.inputs, stage.runs[run]);
      },
      sums);
  const int64_t own_row = row + OwnFirstRow();
  const int64_t own_column = column + OwnRun() * kTileSide;
  sums.Store(
      {static_cast<uint16_t*>(p.out.Of(expert).At(own_row, own_column).data),
       p.out.stride, UpToSide(p.out.outputs - own_row),
       UpToSide(p.out.inputs - own_column)},
      [](int) { return 1.0F; });
}

}  // namespace

treadle_status ExpertSteps::Run(const GroupedProduct& p) const {
  if (streams()) return Stream(p);
  const bool is_transposed = !HasAlignedRows(p.weight);
  if (dtype_ == kF32 || !HasAlignedRows(p.in, p.weight.inputs) ||
      (is_transposed &&
       (!HasAlignedRows(p.weight.Transposed()) || p.columns() % kPack != 0)))
    return MultiplyFloats(p);
  const auto of_dtype = [&]<DataType kDtype>() {
    return is_transposed ? TiledProductKernel<kDtype, true>
                         : TiledProductKernel<kDtype, false>;
  };
  return Launch(
      dtype_ == kBF16 ? of_dtype.operator()<kBF16>()
                      : of_dtype.operator()<kF16>(),
      {sorted_.most_tiles * CeilDiv(p.columns(), ColumnsOfPairs(p, kTileSide)),
       kCopiers, sizeof(TileMemory)},
      context_, device_, StepParams<GroupedProduct>{p, sorted_});
}

treadle_status ExpertSteps::Run(const GroupedGradient& given) const {
  const GroupedGradient p = given.out.step == 1 ? given : given.Transposed();
  if (dtype_ == kF32 || !HasAlignedRows(p.out) ||
      !HasAlignedRows(p.left, p.out.outputs) ||
      !HasAlignedRows(p.right, p.out.inputs))
    return MultiplyFloats(given);
  return Launch(
      dtype_ == kBF16 ? TiledGradientKernel<kBF16> : TiledGradientKernel<kF16>,
      {sorted_.choices.experts * CeilDiv(p.out.outputs, kTileSide) *
           CeilDiv(p.out.inputs, 2 * kTileSide),
       kCopiers, sizeof(TileMemory)},
      context_, device_, StepParams<GroupedGradient>{p, sorted_});
}

}  // namespace treadle::cuda
