// The operators that write float8 tiles.
#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/fp8_tiles.cuh"
#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda {
namespace {

TREADLE_DEVICE Floats Times(Floats a, const Floats& b) {
  TREADLE_UNROLLED (j, kPack) a[j] *= b[j];
  return a;
}

constexpr int kCastsOfLaunch = 4;
using Casts = TileList<CastTilesProblem, kCastsOfLaunch>;

template <typename A>
__global__ void __launch_bounds__(kTileThreads, 2)
    CastTilesKernel(const __grid_constant__ Casts casts, Overlap overlap) {
  const int part = casts.PartOfBlock();
  const Tile<A> tile(casts.parts[part], casts.IndexIn(part));
  WaitAndLaunchNext(overlap);
  tile.Cast(casts.parts[part].y, casts.parts[part].x);
}

template <typename A>
TREADLE_DEVICE Floats NormOf(const NormTilesProblem& p,
                             const typename A::Raw& x,
                             const typename A::Raw& weight, float rstd) {
  return Normalized<A>(A::Widen(x, p.x), rstd,
                       A::Scale(weight, p.weight, p.weight_offset), false, p.x);
}

// A tile sees too little of a row to find its rstd. So a warp does that, and
// writes the row of `out`, for which it reads x again from the cache.
template <typename A>
__global__ void __launch_bounds__(kTileThreads)
    NormRowsKernel(const __grid_constant__ NormTilesProblem p,
                   Overlap overlap) {
  using Index = typename A::Index;
  using Raw = typename A::Raw;
  constexpr int kAtOnce = 4;
  const int64_t row = GlobalThread() / kWarp;
  const Index width = row < p.rows ? static_cast<Index>(p.width) : 0;
  const unsigned lane = threadIdx.x % kWarp;
  WaitAndLaunchNext(overlap);
  float squares = 0;
  for (Index pack = lane; pack * kPack < width && !p.has_rstd;
       pack += kAtOnce * kWarp) {
    Raw x[kAtOnce];
    TREADLE_UNROLLED (k, kAtOnce)
      x[k] = LoadNeighbours<A>(p.x, row, pack + k * kWarp, width);
    TREADLE_UNROLLED (k, kAtOnce) squares += SumOfSquares(A::Widen(x[k], p.x));
  }
  float rstd = Rstd(Sum::OverWarp(squares), InverseWidth(p.width), p.eps);
  if (row < p.rows && p.has_rstd) rstd = FloatAt(p.rstd, row);
  if (row < p.rows && !p.has_rstd && lane == 0) FloatAt(p.rstd, row) = rstd;

  const ScaledMatrix& out = p.y.out;
  const auto packs =
      static_cast<Index>(out.values ? p.tiles_across * kTilePacks : 0);
  for (Index first = 0; first < packs; first += kAtOnce * kWarp) {
    Raw x[kAtOnce], weight[kAtOnce];
    TREADLE_UNROLLED (k, kAtOnce) {
      const Index pack = first + k * kWarp + lane;
      x[k] = LoadNeighbours<A>(p.x, row, pack, width);
      weight[k] = LoadWeight<A>(p.weight, pack, width);
    }
    Floats y[kAtOnce];
    float amax[kAtOnce];
    TREADLE_UNROLLED (k, kAtOnce) {
      const Index pack = first + k * kWarp + lane;
      y[k] = NormOf<A>(p, x[k], weight[k], rstd);
      if (p.y.rounded)
        y[k] = StoreRounded<A>(p.y.rounded, row, pack, width, y[k]);
      TREADLE_UNROLLED (j, kPack) {
        if (pack * kPack + (A::kPacked ? 0 : j) >= width) y[k][j] = 0;
      }
      amax[k] = Amax(y[k]);
    }
    // The divisions are costly, so each lane does those of one of the packs.
    const float scale = ScaleOfBlock(ReduceOneEach<Max, kTilePacks>(amax));
    const float gain = 1 / scale;
    const Index own = first + lane % kAtOnce * kWarp + lane;
    if (lane % kTilePacks < kAtOnce && own < packs) {
      FloatAt(out.scales, row, own / kTilePacks) = scale;
    }
    const int64_t step = A::kPacked ? 1 : out.values.step;
    uint8_t* const to =
        ByteAt(out.values, row, 0) + (first + lane) * kPack * step;
    TREADLE_UNROLLED (k, kAtOnce) {
      const float of_pack = __shfl_sync(kAllLanes, gain, k, kAtOnce);
      if (first + k * kWarp + lane < packs) {
        StoreNeighbours<A>(out.values, to + k * kWarp * kPack * step, y[k],
                           of_pack);
      }
    }
  }
}

template <typename A>
__global__ void __launch_bounds__(kTileThreads, 2)
    NormTilesKernel(const __grid_constant__ NormTilesProblem p,
                    Overlap overlap) {
  struct Loaded {
    typename A::Raw x;
    float rstd;
  };
  const Tile<A, true> tile(p);
  WaitAndLaunchNext(overlap);
  const auto weight = LoadWeight<A>(p.weight, tile.pack(), p.width);
  tile.Write(
      p.y,
      [&](int i) {
        return Loaded{tile.Load(p.x, i),
                      tile.WidthAt(i) > 0 ? FloatAt(p.rstd, tile.RowAt(i)) : 0};
      },
      [&](int, const Loaded& in) {
        return NormOf<A>(p, in.x, weight, in.rstd);
      });
}

// SiLU has kernels of its own. With the other activations between its steps,
// the code would not fit in the instruction cache.
template <bool kIsSilu>
TREADLE_DEVICE Activation ActivationIn(const GatedTilesProblem& p) {
  return kIsSilu ? Activation::kSilu : p.activation;
}

template <typename A, bool kIsSilu>
__global__ void __launch_bounds__(kTileThreads, 2)
    GatedTilesKernel(const __grid_constant__ GatedTilesProblem p,
                     Overlap overlap) {
  struct Loaded {
    typename A::Raw gate, up;
  };
  const Tile<A, true> tile(p);
  WaitAndLaunchNext(overlap);
  tile.Write(
      p.y,
      [&](int i) { return Loaded{tile.Load(p.gate, i), tile.Load(p.up, i)}; },
      [&](int, const Loaded& in) {
        return Times(Activate<A::kHalf>(A::Widen(in.gate, p.gate),
                                        ActivationIn<kIsSilu>(p)),
                     A::Widen(in.up, p.up));
      });
}

// A tile in f32, each thread's rows for itself.
struct KeptTile {
  TREADLE_DEVICE void Keep(int i, const Floats& x) {
    quads[i][0][threadIdx.x] = {x[0], x[1], x[2], x[3]};
    quads[i][1][threadIdx.x] = {x[4], x[5], x[6], x[7]};
  }
  TREADLE_DEVICE Floats operator[](int i) const {
    const float4 low = quads[i][0][threadIdx.x],
                 high = quads[i][1][threadIdx.x];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  float4 quads[kPack][2][kTileThreads];
};

// The activation stays in shared memory, and the caches serve the second reads
// of grad_out and up. L1 is then too small for all the first reads, so in 16
// bits gate and up are copied to where their activation will be.
template <typename A, bool kIsSilu, bool kRounds = true>
__global__ void __launch_bounds__(kTileThreads, 2) GatedGradientTilesKernel(
    const __grid_constant__ GatedGradientTilesProblem p, Overlap overlap) {
  auto& active = SharedMemory<KeptTile>();
  const Tile<A, kRounds> tile(p);
  WaitAndLaunchNext(overlap);
  if constexpr (A::kHalf) {
    TREADLE_UNROLLED (i, kPack) {
      StartCopy<sizeof(uint4)>(SharedAddress(&active.quads[i][0][threadIdx.x]),
                               tile.PackAt(p.gate, i), true);
      StartCopy<sizeof(uint4)>(SharedAddress(&active.quads[i][1][threadIdx.x]),
                               tile.PackAt(p.up, i), true);
    }
  }
  const auto read = [&](const Operand& matrix, int i, int slot) {
    if constexpr (A::kHalf) {
      if (i == 0 && slot == 0) WaitForCopies();
      const float4 bits = active.quads[i][slot][threadIdx.x];
      return A::Widen({{__float_as_uint(bits.x), __float_as_uint(bits.y),
                        __float_as_uint(bits.z), __float_as_uint(bits.w)}},
                      matrix);
    } else {
      return A::Widen(tile.Load(matrix, i), matrix);
    }
  };
  tile.Write(
      p.y, [&](int i) { return tile.Load(p.grad_out, i); },
      [&](int i, const auto& grad_out) {
        Floats gate = read(p.gate, i, 0);
        const Floats up = read(p.up, i, 1);
        const Floats slope =
            ActivateWithSlope<A::kHalf>(gate, ActivationIn<kIsSilu>(p));
        active.Keep(i, gate);
        return Times(Times(A::Widen(grad_out, p.grad_out), up), slope);
      });
#pragma unroll 1
  for (int part = 0; part < (p.hidden.has_float8() || p.hidden.rounded ? 2 : 1);
       ++part) {
    const Operand& factor = part == 0 ? p.grad_out : p.up;
    tile.Write(
        part == 0 ? p.grad_up : p.hidden,
        [&](int i) { return tile.Load(factor, i); },
        [&](int i, const auto& x) {
          return Times(active[i], A::Widen(x, factor));
        });
  }
}

struct CastTiles : AlwaysTuned {
  static treadle_status Run(const Context& context, const CastFp8TilesArgs& a) {
    Casts casts;
    TileProfile profile;
    const auto launch = [&] {
      return profile.Choose([&]<typename A>(A) {
        return Launch(CastTilesKernel<A>, {casts.blocks(), kTileThreads},
                      context, DeviceOf(*a.x), casts);
      });
    };
    TREADLE_RETURN_IF_ERROR(
        ForEachCast(a, [&](const CastTilesProblem& p) -> treadle_status {
          if (casts.count == kCastsOfLaunch) {
            TREADLE_RETURN_IF_ERROR(launch());
            casts = {};
          }
          casts.Add(p);
          profile.Add(p, {&p.x});
          return TREADLE_OK;
        }));
    return launch();
  }
};
const Registration<CastTiles, OpList<CastFp8TilesArgs>> kCastTiles;

struct NormTiles : AlwaysTuned {
  static treadle_status Run(const Context& context, NormTilesProblem p) {
    return TileProfile().Add(p, {&p.x, &p.weight}).Choose([&]<typename A>(A) {
      if (p.y.out.values || !p.has_rstd) {
        TREADLE_RETURN_IF_ERROR(Launch(
            NormRowsKernel<A>,
            {p.tiles_down * kScaleBlock / (kTileThreads / kWarp), kTileThreads},
            context, p.device, p));
      }
      p.y.out = {};
      return p.y.transposed.values ? LaunchTiles(NormTilesKernel<A>, context, p)
                                   : TREADLE_OK;
    });
  }
};
const Registration<NormTiles, OpList<RmsNormFp8TilesArgs>> kNormTiles;

struct GatedTiles : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const GatedTilesProblem& p) {
    return TileProfile().Add(p, {&p.gate, &p.up}).Choose([&]<typename A>(A) {
      return LaunchTiles(p.activation == Activation::kSilu
                             ? GatedTilesKernel<A, A::kHalf>
                             : GatedTilesKernel<A, false>,
                         context, p);
    });
  }
};
const Registration<GatedTiles, OpList<GatedFp8TilesArgs>> kGatedTiles;

struct GatedGradientTiles : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const GatedGradientTilesProblem& p) {
    const auto launch = [&]<typename A>(A) {
      const bool rounds = p.y.rounded || p.grad_up.rounded || p.hidden.rounded;
      return LaunchTiles(
          p.activation != Activation::kSilu ? GatedGradientTilesKernel<A, false>
          : rounds ? GatedGradientTilesKernel<A, A::kHalf>
                   : GatedGradientTilesKernel<A, A::kHalf, !A::kHalf>,
          context, p, sizeof(KeptTile));
    };
    return TileProfile()
        .Add(p, {&p.grad_out, &p.gate, &p.up})
        .Add(p.grad_up)
        .Add(p.hidden)
        .Choose(launch);
  }
};
const Registration<GatedGradientTiles, OpList<GatedGradientsFp8TilesArgs>>
    kGatedGradientTiles;

}  // namespace
}  // namespace treadle::cuda
