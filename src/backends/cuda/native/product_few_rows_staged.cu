// Products of few rows with small weights that are constant. A block copies its
// part of them to shared memory while earlier kernels still run, so that little
// is left to do once its input is there.
#include "backends/cuda/native/product_few_rows.cuh"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda::few_rows {
namespace {

constexpr int kMostTurns = 4;
// These leave room for the blocks of the next product.
constexpr int kMostWarps = 8, kMostRegisters = 80;
constexpr size_t kMostStagedBytes = 112 << 10;

struct StagedParams : Params {
  int turns;
};

template <DataType kDtype, int kTiles, Kind kKind>
__global__ void __maxnreg__(kMostRegisters)
    StagedKernel(const __grid_constant__ StagedParams p, Overlap overlap) {
  constexpr int kColumns = ColumnsOf(kTiles, kKind);
  // A thread reads only the packs that it has copied, so they need no barrier.
  uint4* const slots = &SharedMemory<uint4>();
  const int lane = threadIdx.x % kWarp;
  const int own_k = threadIdx.x / kWarp * kWarpDepth + lane % 4 * kPack;
  const int step = blockDim.x / kWarp * kWarpDepth;
  const int first_column = blockIdx.x * p.turns * kColumns;
  const int turns = min(p.turns, (p.columns - first_column) / kColumns);
  uint4* own = slots + threadIdx.x;
#pragma unroll 1
  for (int k = 0; k < p.depth; k += step) {
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      TREADLE_UNROLLED (tile, kTiles) {
        const uint16_t* const row =
            WeightRow<kKind>(p, first_column + turn * kColumns, tile, lane / 4);
        TREADLE_UNROLLED (i, kLoads) {
          const int at = own_k + k + i * kWarpSlice;
          StartStreamingCopy(SharedAddress(own), row + at, at < p.depth);
          own += blockDim.x;
        }
      }
    }
  }
  InputPacks<kDtype, kKind != Kind::kPlain> x(p, lane / 4, own_k);
  x.PrefetchNormWeight();
  WaitAndLaunchNext(overlap, x.address());

  x.Load(0);
  // An index counts the columns of the turns, and then the rows.
  const auto result_at = [&](int index) {
    const int turn = index / kColumns % kMostTurns;
    const int row = turn < turns ? index / (kColumns * kMostTurns) : kRows;
    return Result<kKind>(p, row, first_column + turn * kColumns,
                         index % kColumns);
  };
  const Result<kKind> first = result_at(threadIdx.x);
  x.FindRstd(step);
  WaitForCopies();
  float sums[kMostTurns][4] = {};
  own = slots + threadIdx.x;
#pragma unroll 1
  for (int k = step;; k += step) {
    x.Normalize();
    TREADLE_UNROLLED (turn, kMostTurns) {
      if (turn >= turns) break;
      TREADLE_UNROLLED (i, kLoads) {
        const uint4 lower =
            kTiles == 2 ? own[(kLoads + i) * blockDim.x] : uint4{};
        MultiplyAdd32<kDtype>(own[i * blockDim.x], lower, x[i], sums[turn]);
      }
      own += kTiles * kLoads * blockDim.x;
    }
    if (k >= p.depth) break;
    x.Load(k);
  }

  // The sums take the place of the thread's first packs.
  auto* const of_thread = reinterpret_cast<float4*>(slots);
  TREADLE_UNROLLED (turn, kMostTurns) {
    const float* const s = sums[turn];
    if (turn < turns)
      of_thread[turn * blockDim.x + threadIdx.x] = {s[0], s[1], s[2], s[3]};
  }
  __syncthreads();
  const auto store = [&](const Result<kKind>& result, int index) {
    const int row = index / (kColumns * kMostTurns);
    const float4* const of_turn =
        of_thread + index / kColumns % kMostTurns * blockDim.x;
    result.Store([&](int offset) {
      const int column = index % kColumns + offset;
      return SumOverWarps([&](int warp) {
        const float4& held =
            of_turn[warp * kWarp + column % kRows * 4 + row / 2];
        return reinterpret_cast<const float*>(
            &held)[column / kRows * 2 + row % 2];
      });
    });
  };
  store(first, threadIdx.x);
#pragma unroll 1
  for (int index = threadIdx.x + blockDim.x;
       index < p.rows * kColumns * kMostTurns; index += blockDim.x)
    store(result_at(index), index);
}

// The fewest warps that need no more steps than kMostWarps would.
int64_t WarpsFor(int64_t depth) {
  const int64_t slices = CeilDiv(depth, kWarpDepth);
  return RoundUp(CeilDiv(slices, CeilDiv(slices, kMostWarps)), 4);
}

template <int kTiles, Kind kKind>
std::optional<treadle_status> LaunchIfFits(
    const Context& context, std::span<const GemmProblem> products,
    const FewRowsFusion& fusion) {
  const Device device = products[0].device;
  const DataType dtype = products[0].a.dtype;
  const Params p = ParamsOf(products, fusion, ColumnsOf(kTiles, kKind));
  const int64_t tiles = p.columns / ColumnsOf(kTiles, kKind);
  const int64_t turns = CeilDiv(tiles, InfoOf(device.index).sm_count);
  const int64_t warps = WarpsFor(p.depth);
  const size_t bytes = turns * kTiles * kRows *
                       RoundUp(p.depth, warps * kWarpDepth) * sizeof(uint16_t);
  if (turns > kMostTurns || bytes > kMostStagedBytes) return std::nullopt;
  return Launch(dtype == kBF16 ? StagedKernel<kBF16, kTiles, kKind>
                               : StagedKernel<kF16, kTiles, kKind>,
                {CeilDiv(tiles, turns), dim3(warps * kWarp), bytes}, context,
                device, StagedParams{p, static_cast<int>(turns)});
}

}  // namespace

template <Kind kKind>
std::optional<treadle_status> LaunchIfStaged(
    const Context& context, std::span<const GemmProblem> products,
    const FewRowsFusion& fusion) {
  // Two tiles load the input half as often, but there must be enough of them to
  // occupy every multiprocessor.
  if constexpr (kKind != Kind::kGated) {
    if (ColumnCount(products, kKind) < (products[0].k > 1024 ? 2048 : 1024))
      return LaunchIfFits<1, kKind>(context, products, fusion);
  }
  return LaunchIfFits<2, kKind>(context, products, fusion);
}

#define TREADLE_INSTANTIATE(kind)                                    \
  template std::optional<treadle_status> LaunchIfStaged<Kind::kind>( \
      const Context&, std::span<const GemmProblem>, const FewRowsFusion&)
TREADLE_INSTANTIATE(kPlain);
TREADLE_INSTANTIATE(kList);
TREADLE_INSTANTIATE(kGated);
#undef TREADLE_INSTANTIATE

}  // namespace treadle::cuda::few_rows
