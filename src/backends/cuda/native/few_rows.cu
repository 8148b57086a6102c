// Products of at most eight rows, which stream the weight once. A block takes 8
// or 16 of the weight's rows at a time, and its warps share the inner axis.
// Tensor cores do the arithmetic, so eight rows cost what one does.
#include <algorithm>

#include "backends/cuda/native/product.cuh"
#include "backends/cuda/native/tensor_core.cuh"

namespace treadle::cuda {
namespace {

constexpr int kRows = 8;
constexpr int kSlice = 4 * kPack;  // Of the inner axis, in one load of a warp.
constexpr int kLoads = 4;
constexpr int kMostWarps = 32;

struct Params : GemmProblem {
  int prefetch;  // KNOB
};

template <DataType kDtype, int kTiles>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    FewRowsKernel(const __grid_constant__ Params p) {
  constexpr int kColumns = kTiles * kRows;
  __shared__ float2 of_warp[2][kMostWarps][kTiles][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  const int depth = static_cast<int>(p.k);
  const int columns = static_cast<int>(p.n);
  const int own_k = warp * kLoads * kSlice + lane % 4 * kPack;
  const uint16_t* input = static_cast<const uint16_t*>(p.a.data) +
                          lane / 4 * p.a.row_stride + own_k;
  const int input_depth = lane / 4 < p.m ? depth : 0;
  const auto weight_row = [&](int column) {
    return static_cast<const uint16_t*>(p.b.data) +
           min(column + lane / 4, columns - 1) * p.b.step + own_k;
  };
  uint4 w[kLoads][2];
  uint4 x[kLoads];
  const auto load = [&](int first_column, int first_k) {
    TREADLE_UNROLLED (i, kLoads) {
      const int k = first_k + i * kSlice;
      w[i][0] = w[i][1] = x[i] = {};
      TREADLE_UNROLLED (tile, kTiles) {
        if (own_k + k < depth)
          w[i][tile] = LoadOnce(weight_row(first_column + tile * kRows) + k);
      }
      if (own_k + k < input_depth)
        x[i] = *reinterpret_cast<const uint4*>(input + k);
    }
  };
  const int row = threadIdx.x / kColumns;
  const int column = threadIdx.x % kColumns;
  int first_column = blockIdx.x * kColumns;
  if (static_cast<int>(blockIdx.x) < p.prefetch) {
    TREADLE_UNROLLED (i, kLoads) {
      TREADLE_UNROLLED (tile, kTiles) {
        if (own_k + i * kSlice < depth)
          PrefetchToL2(weight_row(first_column + tile * kRows) + i * kSlice);
      }
    }
  }
  WaitForEarlierKernels();

  load(first_column, 0);
#pragma unroll 1
  for (int turn = 0; first_column < columns; turn ^= 1) {
    const int own_column = first_column + column;
    const bool finishes = row < p.m && own_column < columns;
    const float addend = finishes ? Addend(p, 0, row, own_column) : 0.0F;
    float sums[4] = {};
#pragma unroll 1
    for (int k = warps * kLoads * kSlice;; k += warps * kLoads * kSlice) {
      TREADLE_UNROLLED (i, kLoads)
        MultiplyAdd32<kDtype>(w[i][0], w[i][1], x[i], sums);
      if (k >= depth) break;
      load(first_column, k);
    }
    // The next rows travel while these are added up.
    first_column += gridDim.x * kColumns;
    if (first_column < columns) load(first_column, 0);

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
  const int64_t sm_count = InfoOf(p.device.index).sm_count;
  const int64_t tiles = CeilDiv(p.n, kTiles * kRows);
  const int64_t room =
      std::clamp<int64_t>(sm_count * Knob("K_GEMV_WARPS", 32) / tiles,
                          Knob("K_GEMV_LEAST", 16), kMostWarps);
  const int64_t steps = CeilDiv(p.k, kLoads * kSlice);
  const int64_t warps = RoundUp(CeilDiv(steps, CeilDiv(steps, room)), 4);
  const int64_t resident =
      sm_count * std::max<int64_t>(Knob("K_GEMV_RESIDENT", 32) / warps, 1);
  const int64_t blocks = Knob("K_GEMV_EVEN", 1) != 0
                             ? CeilDiv(tiles, CeilDiv(tiles, resident))
                             : std::min(tiles, resident);
  return Launch(p.a.dtype == kBF16 ? FewRowsKernel<kBF16, kTiles>
                                   : FewRowsKernel<kF16, kTiles>,
                {blocks, dim3(warps * kWarp)}, context, p.device,
                Params{p, Knob("K_GEMV_PF", 0)});
}

}  // namespace

const char* WhyNotFewRows(const GemmProblem& p) {
  if (p.batch.count != 1 || p.m > kRows || p.m * p.n * p.k == 0 ||
      p.n >= (1 << 30))
    return "it is tuned for one product of 1 to 8 rows";
  if (p.a.dtype != p.b.dtype || p.a.dtype == kF32)
    return "it is tuned for factors that are both f16 or both bf16";
  const Vector weight{p.b.data, p.b.dtype, p.b.row_stride};
  if (!Profile(p.k).Add(p.a, {p.a.row_stride}).Add(weight, {p.b.step}).packed())
    return "it is tuned for factors whose inner axis is dense, in aligned "
           "pieces of 16 bytes";
  return nullptr;
}

treadle_status RunFewRows(const Context& context, const GemmProblem& p) {
  return p.n >= Knob("K_GEMV_TALL", 4096) ? LaunchTiles<2>(context, p)
                                          : LaunchTiles<1>(context, p);
}

}  // namespace treadle::cuda
