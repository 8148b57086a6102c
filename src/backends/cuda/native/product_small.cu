// Products of 9 to 64 rows with a small weight, which are bound by latency. A
// block takes a small tile of the result, and its warps share the inner axis,
// so nearly all of the weight is asked for at once.
#include "backends/cuda/native/product.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda {
namespace {

constexpr int kColumns = 16;  // Of a tile.
constexpr int kWarps = 16;
constexpr int kLoads = 2;  // Of a row at a time, which make a line of L2.
constexpr int kLine = kLoads * kWarpSlice;

struct Params : GemmProblem {
  int row_tiles;
  bool prefetches;
};

template <DataType kDtype, int kRows>
__global__ void __launch_bounds__(kWarps* kWarp)
    SmallKernel(const __grid_constant__ Params p, Overlap overlap) {
  __shared__ float4 of_warp[kWarps][kRows / 8][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int rows = static_cast<int>(p.m), columns = static_cast<int>(p.n);
  const int depth = static_cast<int>(p.k);
  const int first_row = blockIdx.x % p.row_tiles * kRows;
  const int first_column = blockIdx.x / p.row_tiles * kColumns;
  const auto weight_row = [&](int column) {
    return static_cast<const uint16_t*>(p.b.data) +
           min(first_column + column, columns - 1) * p.b.step;
  };
  if (p.prefetches && first_row == 0) {
    for (int k = lane * kLine; k < depth; k += kWarp * kLine)
      PrefetchToL2(weight_row(warp) + k);
  }
  const uint16_t* weights[] = {weight_row(lane / 4), weight_row(8 + lane / 4)};
  const uint16_t* inputs[kRows / 8];
  TREADLE_UNROLLED (i, kRows / 8) {
    inputs[i] = static_cast<const uint16_t*>(p.a.data) +
                min(first_row + 8 * i + lane / 4, rows - 1) * p.a.row_stride;
  }
  WaitAndLaunchNext(overlap, weights[0], inputs[0]);

  float sums[kRows / 8][4] = {};
#pragma unroll 1
  for (int first = warp * kLine; first < depth; first += kWarps * kLine) {
    uint4 w[kLoads][2] = {}, x[kLoads][kRows / 8] = {};
    TREADLE_UNROLLED (load, kLoads) {
      const int k = first + load * kWarpSlice + lane % 4 * kPack;
      if (k >= depth) continue;
      TREADLE_UNROLLED (i, 2) w[load][i] = LoadOnce(weights[i] + k);
      TREADLE_UNROLLED (i, kRows / 8) x[load][i] = LoadOnce(inputs[i] + k);
    }
    TREADLE_UNROLLED (load, kLoads) {
      TREADLE_UNROLLED (i, kRows / 8)
        MultiplyAdd32<kDtype>(w[load][0], w[load][1], x[load][i], sums[i]);
    }
  }
  TREADLE_UNROLLED (i, kRows / 8)
    of_warp[warp][i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  __syncthreads();

  // Each thread adds up one entry of the sums that lane `source` had.
  const int entry = threadIdx.x % 4, source = threadIdx.x / 4 % kWarp;
  const int own_row =
      threadIdx.x / (4 * kWarp) * 8 + source % 4 * 2 + entry % 2;
  const int column = first_column + entry / 2 * 8 + source / 4;
  if (own_row >= min(kRows, rows - first_row) || column >= columns) return;
  float total = 0;
  TREADLE_UNROLLED (other, kWarps)
    total += reinterpret_cast<const float*>(of_warp[other])[threadIdx.x];
  FinishElement(p, 0, 0, first_row + own_row, column, total);
}

int64_t TileCount(const GemmProblem& p, int rows) {
  return CeilDiv(p.m, rows) * CeilDiv(p.n, kColumns);
}

int64_t WeightMegabytes(const GemmProblem& p) {
  return CeilDiv(2 * p.n * p.k, 1 << 20);
}

// The rows of a tile, or 0 where cuBLAS is faster: small tiles read the input
// many times over.
int RowsOfTile(const GemmProblem& p) {
  if (p.m > 64 || p.k > 4096 || p.n > 4096) return 0;
  const int64_t sm_count = InfoOf(p.device.index).sm_count;
  const int64_t megabytes = WeightMegabytes(p);
  if (TileCount(p, 16) <= sm_count && megabytes <= 8) return 16;
  if (megabytes > 6) return 0;
  if (p.m <= 16) return 2 * TileCount(p, 16) <= 3 * sm_count ? 16 : 0;
  return TileCount(p, 32) <= sm_count ? 32 : 0;
}

template <int kRows>
treadle_status LaunchTiles(const Context& context, const GemmProblem& p) {
  // Beyond this, the prefetches only get in the way of the kernel before.
  const bool prefetches = WeightMegabytes(p) <= 6;
  return Launch(
      p.a.dtype == kBF16 ? SmallKernel<kBF16, kRows> : SmallKernel<kF16, kRows>,
      {TileCount(p, kRows), dim3(kWarps * kWarp)}, context, p.device,
      Params{p, static_cast<int>(CeilDiv(p.m, kRows)), prefetches});
}

}  // namespace

bool IsSmallProduct(const GemmProblem& p) { return RowsOfTile(p) > 0; }

treadle_status RunSmallProduct(const Context& context, const GemmProblem& p) {
  return RowsOfTile(p) == 16 ? LaunchTiles<16>(context, p)
                             : LaunchTiles<32>(context, p);
}

}  // namespace treadle::cuda
