// The gradients of the rotation, and of the heads' norms, in float8 tiles. A
// head lies within a tile's row, and so among 16 lanes.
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

template <typename A, bool kNorms, bool kRounds>
__global__ void __launch_bounds__(kTileThreads, 2)
    HeadTilesKernel(const __grid_constant__ Params all, Overlap overlap) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  struct Rotated {
    Raw grad, cos, sin;
  };
  struct Normed : Rotated {
    Raw x;
  };
  using Loaded = std::conditional_t<kNorms, Normed, Rotated>;
  const int part = all.PartOfBlock();
  const HeadTilesProblem& p = all.parts[part];
  const Tile<A, kRounds> tile(p, all.IndexIn(part));
  WaitAndLaunchNext(overlap);
  if (part == kValues) return tile.Cast(p.y, p.grad);

  const auto head_size = static_cast<Index>(p.head_size);
  const unsigned lanes = p.head_size / kPack % unsigned{kWarp};  // Of a head.
  const Index pack = threadIdx.x & (lanes - 1), pair = pack & (lanes / 2 - 1);
  const float sign = pack == pair ? 1 : -1;
  int64_t position = tile.RowAt(0) % p.table_rows;
  const Raw weight =
      LoadNeighbours<A>(p.weight, 0, pack, kNorms ? head_size : 0);
  Floats sums = {};
  const auto load = [&](int i) {
    Loaded in;
    in.grad = tile.Load(p.grad, i);
    if constexpr (kNorms) in.x = tile.Load(p.x, i);
    in.cos = LoadNeighbours<A>(p.cos, position, pair, head_size);
    in.sin = LoadNeighbours<A>(p.sin, position, pair, head_size);
    if (++position == p.table_rows) position = 0;
    return in;
  };
  tile.Write(p.y, load, [&](int i, const Loaded& in) {
    Floats grad = A::Widen(in.grad, p.grad);
    const Floats cos = A::Widen(in.cos, p.cos), sin = A::Widen(in.sin, p.sin);
    TREADLE_UNROLLED (j, kPack) {
      const float other = __shfl_xor_sync(kAllLanes, grad[j], lanes / 2);
      grad[j] = fmaf(sign * other, sin[j], grad[j] * cos[j]);
    }
    if constexpr (kNorms) {
      Floats x = A::Widen(in.x, p.x);
      const Floats scale = A::Widen(weight, p.weight);
      const float rstd = Rstd(ReduceLanes<Sum>(SumOfSquares(x), lanes),
                              all.inverse_size, p.eps);
      const bool exists = tile.Has(i);
      float dot = 0;
      TREADLE_UNROLLED (j, kPack) {
        x[j] *= rstd;
        if (exists) sums[j] = fmaf(grad[j], x[j], sums[j]);
        grad[j] *= scale[j];
        dot = fmaf(grad[j], x[j], dot);
      }
      const float mean = ReduceLanes<Sum>(dot, lanes) * all.inverse_size;
      TREADLE_UNROLLED (j, kPack) grad[j] = rstd * fmaf(-mean, x[j], grad[j]);
    }
    return grad;
  });
  if constexpr (kNorms) {
    __shared__ ColumnSums columns;
    columns.Own(tile.place()) = sums;
    columns.Store(tile.place(),
                  all.partials[part] + tile.place().down * all.partial_stride,
                  p.tiles_across * kScaleBlock);
  }
}

template <typename A, bool kRounds = !A::kHalf>
Kernel<Params> KernelFor(const HeadTilesProblem& p) {
  if (!kRounds && p.y.rounded) return KernelFor<A, true>(p);
  return p.weight ? HeadTilesKernel<A, true, kRounds>
                  : HeadTilesKernel<A, false, kRounds>;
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
