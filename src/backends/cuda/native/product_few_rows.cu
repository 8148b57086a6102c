// Products of at most eight rows, which stream their weights once.
#include <algorithm>

#include "backends/cuda/native/product_few_rows.cuh"

namespace treadle::cuda {
namespace few_rows {
namespace {

// The most warps in a block that the registers allow.
constexpr int MostWarps(int tiles, Kind kind) {
  return kind != Kind::kPlain ? 20 : tiles == 2 ? 24 : 32;
}

template <DataType kDtype, int kTiles, Kind kKind>
__global__ void __launch_bounds__(MostWarps(kTiles, kKind) * kWarp)
    FewRowsKernel(const __grid_constant__ Params p, Overlap overlap) {
  constexpr int kColumns = ColumnsOf(kTiles, kKind);
  __shared__ float2 of_warp[2][MostWarps(kTiles, kKind)][kTiles][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  const int own_k = warp * kWarpDepth + lane % 4 * kPack;
  const int left = p.depth - own_k;
  const int step = warps * kWarpDepth;
  InputPacks<kDtype, kKind != Kind::kPlain> x(p, lane / 4, own_k);
  uint4 w[kLoads][2] = {};
  const auto weight_row = [&](int first_column, int tile) {
    return WeightRow<kKind>(p, first_column, tile, lane / 4) + own_k;
  };
  const auto load_weights = [&](int first_column, int k) {
    TREADLE_UNROLLED (tile, kTiles) {
      const uint16_t* weights = weight_row(first_column, tile) + k;
      TREADLE_UNROLLED (i, kLoads) {
        w[i][tile] = {};
        if (i * kWarpSlice < left - k)
          w[i][tile] = LoadOnce(weights + i * kWarpSlice);
      }
    }
  };
  const int row = threadIdx.x / kColumns;
  const int column = threadIdx.x % kColumns;
  int first_column = blockIdx.x * kColumns;
  x.PrefetchNormWeight();
  WaitAndLaunchNext(overlap, x.address(), weight_row(first_column, 0),
                    weight_row(first_column, kTiles - 1));

  x.Load(0);
  load_weights(first_column, 0);
  x.FindRstd(step);
#pragma unroll 1
  for (int turn = 0; first_column < p.columns; turn ^= 1) {
    const Result<kKind> result(p, row, first_column, column);
    float sums[4] = {};
#pragma unroll 1
    for (int k = step;; k += step) {
      x.Normalize();
      TREADLE_UNROLLED (i, kLoads)
        MultiplyAdd32<kDtype>(w[i][0], w[i][1], x[i], sums);
      if (k >= p.depth) break;
      load_weights(first_column, k);
      x.Load(k);
    }
    // The next tile's loads are in flight while this one's sums are added up.
    first_column += gridDim.x * kColumns;
    if (first_column < p.columns) {
      load_weights(first_column, 0);
      if (step < p.depth) x.Load(0);
    }

    TREADLE_UNROLLED (tile, kTiles)
      of_warp[turn][warp][tile][lane] = {sums[2 * tile], sums[2 * tile + 1]};
    __syncthreads();
    // A warp's sums lie as [column][row].
    result.Store([&](int offset) {
      return SumOverWarps([&](int other) {
        return reinterpret_cast<const float*>(
            of_warp[turn][other])[(column + offset) * kRows + row];
      });
    });
  }
}

Results ResultsOf(const Matrices& x) { return {x, x.row_stride}; }

template <int kTiles, Kind kKind>
treadle_status LaunchTiles(const Context& context,
                           std::span<const GemmProblem> products,
                           const FewRowsFusion& fusion) {
  constexpr int kColumns = ColumnsOf(kTiles, kKind);
  const GemmProblem& first = products[0];
  Params p{.input = static_cast<const uint16_t*>(first.a.data),
           .input_stride = first.a.row_stride,
           .rows = static_cast<int>(first.m),
           .depth = static_cast<int>(first.k),
           .addend = ResultsOf(first.c),
           .hidden = ResultsOf(fusion.hidden),
           .alpha = first.alpha,
           .beta = first.beta,
           .norm_weight = static_cast<const uint16_t*>(fusion.norm_weight.data),
           .norm_eps = fusion.norm_eps,
           .inverse_depth = InverseWidth(first.k),
           .activation = fusion.activation};
  for (size_t i = 0; i < products.size(); ++i) {
    const GemmProblem& own = products[i];
    if (kKind == Kind::kGated) p.columns = 0;
    p.weights[i] = {static_cast<const uint16_t*>(own.b.data),
                    own.b.step,
                    p.columns,
                    static_cast<int>(own.n),
                    own.bias,
                    ResultsOf(own.out)};
    p.columns += static_cast<int>(RoundUp(own.n, kColumns));
  }
  if (context.weights_are_constant != 0 &&
      HasHopperKernels(first.device.index)) {
    if (const auto status = LaunchIfStaged<kTiles, kKind>(context, first.device,
                                                          first.a.dtype, p))
      return *status;
  }
  constexpr int kMostWarps = MostWarps(kTiles, kKind);
  const int64_t sm_count = InfoOf(first.device.index).sm_count;
  const int64_t tiles = p.columns / kColumns;
  // All tiles at once if they fit; else about 64 KB in flight on each
  // multiprocessor.
  const int64_t room =
      tiles > 2 * sm_count
          ? 16
          : std::min<int64_t>(sm_count * kMostWarps / tiles, kMostWarps);
  const int64_t warps = WarpsFor(p.depth, room);
  const int64_t resident = sm_count * std::max<int64_t>(kMostWarps / warps, 1);
  return Launch(first.a.dtype == kBF16 ? FewRowsKernel<kBF16, kTiles, kKind>
                                       : FewRowsKernel<kF16, kTiles, kKind>,
                {CeilDiv(tiles, CeilDiv(tiles, resident)), dim3(warps * kWarp)},
                context, first.device, p);
}

template <Kind kKind>
treadle_status LaunchColumns(const Context& context,
                             std::span<const GemmProblem> products,
                             const FewRowsFusion& fusion) {
  int64_t columns = 0;
  for (const GemmProblem& p : products) columns += p.n;
  // Tiles of 16 weight rows load the input half as often, but there must be
  // enough tiles to occupy every multiprocessor.
  return columns >= (products[0].k > 1024 ? 2048 : 1024)
             ? LaunchTiles<2, kKind>(context, products, fusion)
             : LaunchTiles<1, kKind>(context, products, fusion);
}

}  // namespace
}  // namespace few_rows

bool SuitsFewRows(std::span<const GemmProblem> products,
                  const FewRowsFusion& fusion) {
  const Vector& norm_weight = fusion.norm_weight;
  return !products.empty() &&
         std::ranges::all_of(products, [&](const GemmProblem& p) {
           return p.batch.count == 1 && p.m <= kFewRows &&
                  p.m * p.n * p.k > 0 && p.n < (1 << 28) &&
                  HasPackedFactors(p) &&
                  (!norm_weight || (norm_weight.dtype == p.a.dtype &&
                                    Profile(p.k).Add(norm_weight).packed()));
         });
}

treadle_status RunFewRows(const Context& context,
                          std::span<const GemmProblem> products,
                          const FewRowsFusion& fusion) {
  using few_rows::Kind, few_rows::LaunchColumns, few_rows::LaunchTiles;
  if (fusion.hidden)
    return LaunchTiles<2, Kind::kGated>(context, products, fusion);
  return products.size() > 1 || fusion.norm_weight
             ? LaunchColumns<Kind::kList>(context, products, fusion)
             : LaunchColumns<Kind::kPlain>(context, products, fusion);
}

}  // namespace treadle::cuda
