// The gradients of the rotation, and of the heads' norms, in float8 tiles. A
// head lies among the 16 lanes of a tile's row.
#include <type_traits>

#include "backends/cuda/native/fp8_tiles.cuh"
#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/partials.cuh"

namespace treadle::cuda {
namespace {

// The queries, the keys and the values, which are only cast.
constexpr int kValues = 2;
struct Params : TileList<HeadTilesProblem, kValues + 1> {
  // Each tile's sums of the weight's gradient, in its own columns of a row for
  // each 128 tokens.
  float* partials[kValues];
  int64_t partial_stride;
  float inverse_size;  // Of a head.
};

// A head of 256 has its halves in two tiles. A block writes one, and also reads
// the other, which its neighbour brings into L2.
template <typename A, bool kNorms, bool kRounds, int kHalves>
__global__ void __launch_bounds__(kTileThreads, 2)
    HeadTilesKernel(const __grid_constant__ Params all, Overlap overlap) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  struct Rotated {
    Raw grad[kHalves], cos, sin;
  };
  struct Normed : Rotated {
    Raw x[kHalves];
  };
  using Loaded = std::conditional_t<kNorms, Normed, Rotated>;
  const int part = all.PartOfBlock();
  const HeadTilesProblem& p = all.parts[part];
  const Tile<A, kRounds> tile(p, all.IndexIn(part)),
      other(p, all.IndexIn(part) ^ 1);
  WaitAndLaunchNext(overlap);
  if (part == kValues) return tile.Cast(p.y, p.grad);

  const auto head_size = static_cast<Index>(p.head_size);
  // Of a head in this tile.
  const unsigned lanes =
      kHalves == 2 ? kTilePacks : p.head_size / kPack % unsigned{kWarp};
  const Index pack = tile.pack() & (kHalves * lanes - 1),
              pair = pack & (kHalves * lanes / 2 - 1);
  const float sign = pack == pair ? 1 : -1;
  int64_t position = tile.RowAt(0) % p.table_rows;
  // No registers are left for these. Tile::Write has a barrier before their
  // use.
  __shared__ alignas(16) Floats scales[kNorms ? kWidestRotatedHead / kPack : 1];
  __shared__ std::conditional_t<kNorms, ColumnSums, char> columns;
  if constexpr (kNorms) {
    if (threadIdx.x < kHalves * lanes) {
      scales[threadIdx.x] =
          A::Scale(LoadWeight<A>(p.weight, threadIdx.x, head_size), p.weight,
                   p.weight_offset);
    }
    columns.Own(tile.place()) = {};
  }
  const auto load = [&](int i) {
    Loaded in;
    TREADLE_UNROLLED (k, kHalves) {
      in.grad[k] = (k == 0 ? tile : other).Load(p.grad, i);
      if constexpr (kNorms) in.x[k] = (k == 0 ? tile : other).Load(p.x, i);
    }
    in.cos = LoadNeighbours<A>(p.cos, position, pair, head_size);
    in.sin = LoadNeighbours<A>(p.sin, position, pair, head_size);
    if (++position == p.table_rows) position = 0;
    return in;
  };
  tile.Write(p.y, load, [&](int i, const Loaded& in) {
    Floats grad[kHalves];
    TREADLE_UNROLLED (k, kHalves) grad[k] = A::Widen(in.grad[k], p.grad);
    const Floats cos = A::Widen(in.cos, p.cos), sin = A::Widen(in.sin, p.sin);
    TREADLE_UNROLLED (j, kPack) {
      const float own = grad[0][j], turn = sign * sin[j];
      const float paired = kHalves == 2
                               ? grad[kHalves - 1][j]
                               : __shfl_xor_sync(kAllLanes, own, lanes / 2);
      grad[0][j] = fmaf(paired, turn, own * cos[j]);
      if constexpr (kHalves == 2)
        grad[1][j] = fmaf(own, -turn, paired * cos[j]);
    }
    if constexpr (kNorms) {
      Floats x, scaled;  // At the end, of this tile's half.
      float squares = 0, dot = 0;
      TREADLE_UNROLLED (k, kHalves) {
        const int half = kHalves - 1 - k;
        x = A::Widen(in.x[half], p.x);
        scaled = scales[pack ^ half * kTilePacks];
        squares += SumOfSquares(x);
        TREADLE_UNROLLED (j, kPack) {
          scaled[j] *= grad[half][j];
          dot = fmaf(scaled[j], x[j], dot);
        }
      }
      const float rstd =
          Rstd(ReduceLanes<Sum>(squares, lanes), all.inverse_size, p.eps);
      const float mean = ReduceLanes<Sum>(dot, lanes) * rstd * all.inverse_size;
      const bool exists = tile.Has(i);
      Floats sums = columns.Own(tile.place());
      TREADLE_UNROLLED (j, kPack) {
        const float normed = x[j] * rstd;
        if (exists) sums[j] = fmaf(grad[0][j], normed, sums[j]);
        grad[0][j] = rstd * fmaf(-mean, normed, scaled[j]);
      }
      columns.Own(tile.place()) = sums;
    }
    return grad[0];
  });
  if constexpr (kNorms) {
    columns.Store(tile.place(),
                  all.partials[part] + tile.place().down * all.partial_stride,
                  p.tiles_across * kScaleBlock);
  }
}

template <typename A, bool kRounds = !A::kHalf, int kHalves = 1>
Kernel<Params> KernelFor(const HeadTilesProblem& p) {
  if (!kRounds && p.y.rounded) return KernelFor<A, true, kHalves>(p);
  if (kHalves == 1 && p.head_size > kScaleBlock)
    return KernelFor<A, kRounds, 2>(p);
  return p.weight ? HeadTilesKernel<A, true, kRounds, kHalves>
                  : HeadTilesKernel<A, false, kRounds, kHalves>;
}

struct RotaryGradientTiles : NativeProvider {
  static int64_t PartialWidth(const RotaryGradientTilesProblem& p) {
    return (p.sides[0].tiles_across + p.sides[1].tiles_across) * kScaleBlock;
  }

  // The workspace has the partial sums, and a row for their totals.
  static Answer Accepts(const Context& /*context*/,
                        const RotaryGradientTilesProblem& p) {
    const int64_t rows = p.sides[0].weight ? p.values.tiles_down + 1 : 0;
    return Tuned(sizeof(float) * rows * PartialWidth(p));
  }

  static treadle_status Run(const Context& context,
                            const RotaryGradientTilesProblem& p) {
    auto* const partials = static_cast<float*>(context.workspace);
    const int64_t width = PartialWidth(p), rows = p.values.tiles_down;
    const auto& [query, key] = p.sides;
    Params params{
        {},
        {partials,
         query.weight ? partials + query.tiles_across * kScaleBlock : nullptr},
        width,
        InverseWidth(query.head_size)};
    TileProfile profile;
    for (const HeadTilesProblem& side :
         {query, key, HeadTilesProblem{p.values, p.values.x}}) {
      params.Add(side);
      profile.Add(side,
                  {&side.grad, &side.x, &side.weight, &side.cos, &side.sin});
    }
    TREADLE_RETURN_IF_ERROR(profile.Choose([&]<typename A>(A) {
      return Launch(KernelFor<A>(params.parts[0]),
                    {params.blocks(), kTileThreads}, context, p.values.device,
                    params);
    }));
    if (!query.weight) return TREADLE_OK;

    // First over the tokens, and then over the heads.
    float* const totals = partials + rows * width;
    TREADLE_RETURN_IF_ERROR(AddPartials(context, query.device, width,
                                        {partials, rows, {totals, kF32, 1}}));
    return AddPartials(
        context, query.device, query.head_size,
        {totals, query.width / query.head_size, query.grad_weight},
        {totals + query.tiles_across * kScaleBlock, key.width / key.head_size,
         key.grad_weight});
  }
};
const Registration<RotaryGradientTiles, OpList<RotaryGradientsFp8TilesArgs>>
    kRotaryGradientTiles;

}  // namespace
}  // namespace treadle::cuda
