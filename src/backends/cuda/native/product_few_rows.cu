// Products of at most eight rows, which stream the weight once. A block takes 8
// or 16 of the weight's rows at a time, and its warps share the inner axis.
// Tensor cores do the arithmetic, so eight rows cost what one does.
#include <algorithm>

#include "backends/cuda/native/product.cuh"
#include "backends/cuda/native/tensor_core.cuh"
#include "ops/product.h"

namespace treadle::cuda {
namespace {

constexpr int kRows = kFewRows;
constexpr int kLoads = 4;

// The most warps in a block that the registers allow.
constexpr int MostWarps(int tiles) { return tiles == 2 ? 24 : 32; }

template <DataType kDtype, int kTiles>
__global__ void __launch_bounds__(MostWarps(kTiles) * kWarp)
    FewRowsKernel(const __grid_constant__ GemmProblem p, Overlap overlap) {
  constexpr int kMostWarps = MostWarps(kTiles);
  constexpr int kColumns = kTiles * kRows;
  __shared__ float2 of_warp[2][kMostWarps][kTiles][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  const int depth = static_cast<int>(p.k);
  const int columns = static_cast<int>(p.n);
  const int own_k = warp * kLoads * kWarpSlice + lane % 4 * kPack;
  const uint16_t* input = static_cast<const uint16_t*>(p.a.data) +
                          lane / 4 * p.a.row_stride + own_k;
  const int left = depth - own_k;
  const int input_left = lane / 4 < p.m ? left : 0;
  const int step = warps * kLoads * kWarpSlice;
  uint4 w[kLoads][2] = {};
  uint4 x[kLoads];
  const auto weight_row = [&](int first) {
    return static_cast<const uint16_t*>(p.b.data) +
           min(first + lane / 4, columns - 1) * p.b.step + own_k;
  };
  const auto load_weights = [&](int first_column, int k) {
    TREADLE_UNROLLED (tile, kTiles) {
      const uint16_t* weights = weight_row(first_column + tile * kRows) + k;
      TREADLE_UNROLLED (i, kLoads) {
        w[i][tile] = {};
        if (i * kWarpSlice < left - k)
          w[i][tile] = LoadOnce(weights + i * kWarpSlice);
      }
    }
  };
  const auto load_input = [&](int k) {
    TREADLE_UNROLLED (i, kLoads) {
      x[i] = {};
      if (i * kWarpSlice < input_left - k)
        x[i] = *reinterpret_cast<const uint4*>(input + k + i * kWarpSlice);
    }
  };
  const int row = threadIdx.x / kColumns;
  const int column = threadIdx.x % kColumns;
  int first_column = blockIdx.x * kColumns;
  WaitAndLaunchNext(overlap, input, weight_row(first_column),
                    weight_row(first_column + (kTiles - 1) * kRows));

  load_weights(first_column, 0);
  load_input(0);
#pragma unroll 1
  for (int turn = 0; first_column < columns; turn ^= 1) {
    const int own_column = first_column + column;
    const bool finishes = row < p.m && own_column < columns;
    const float addend = finishes ? Addend(p, 0, row, own_column) : 0.0F;
    float sums[4] = {};
#pragma unroll 1
    for (int k = step;; k += step) {
      TREADLE_UNROLLED (i, kLoads)
        MultiplyAdd32<kDtype>(w[i][0], w[i][1], x[i], sums);
      if (k >= depth) break;
      load_weights(first_column, k);
      load_input(k);
    }
    // The next tile's loads are in flight while this one's sums are added up.
    first_column += gridDim.x * kColumns;
    if (first_column < columns) {
      load_weights(first_column, 0);
      if (step < depth) load_input(0);
    }

    TREADLE_UNROLLED (tile, kTiles)
      of_warp[turn][warp][tile][lane] = {sums[2 * tile], sums[2 * tile + 1]};
    __syncthreads();
    if (!finishes) continue;
    // A warp's sums lie as [column][row], and the warps are a multiple of four.
    const auto of = [&](int other) {
      return reinterpret_cast<const float*>(
          of_warp[turn][other])[column * kRows + row];
    };
    float sum = 0;
#pragma unroll 2
    for (int other = 0; other < warps; other += 4)
      sum += (of(other) + of(other + 1)) + (of(other + 2) + of(other + 3));
    StoreFloat(p.out, row * p.out.row_stride + own_column * p.out.step,
               fmaf(p.alpha, sum, addend));
  }
}

template <int kTiles>
treadle_status LaunchTiles(const Context& context, const GemmProblem& p) {
  constexpr int kMostWarps = MostWarps(kTiles);
  const int64_t sm_count = InfoOf(p.device.index).sm_count;
  const int64_t tiles = CeilDiv(p.n, kTiles * kRows);
  // All tiles at once if they fit; else about 64 KB in flight on each
  // multiprocessor.
  const int64_t room =
      tiles > 2 * sm_count
          ? 16
          : std::min<int64_t>(sm_count * kMostWarps / tiles, kMostWarps);
  const int64_t steps = CeilDiv(p.k, kLoads * kWarpSlice);
  const int64_t warps = RoundUp(CeilDiv(steps, CeilDiv(steps, room)), 4);
  const int64_t resident = sm_count * std::max<int64_t>(kMostWarps / warps, 1);
  return Launch(p.a.dtype == kBF16 ? FewRowsKernel<kBF16, kTiles>
                                   : FewRowsKernel<kF16, kTiles>,
                {CeilDiv(tiles, CeilDiv(tiles, resident)), dim3(warps * kWarp)},
                context, p.device, p);
}

}  // namespace

treadle_status RunFewRows(const Context& context, const GemmProblem& p) {
  // Tiles of 16 weight rows load the input half as often, but there must be
  // enough tiles to occupy every multiprocessor.
  const bool tall = p.n >= (p.k > 1024 ? 2048 : 1024);
  return tall ? LaunchTiles<2>(context, p) : LaunchTiles<1>(context, p);
}

}  // namespace treadle::cuda
