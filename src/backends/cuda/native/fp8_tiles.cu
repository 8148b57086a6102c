// The operators that write float8 tiles: what each computes for TileKernel.
#include "backends/cuda/native/activation.cuh"
#include "backends/cuda/native/fp8_tiles.cuh"
#include "backends/cuda/native/normalize.cuh"

namespace treadle::cuda {
namespace {

TREADLE_DEVICE Floats Times(Floats a, const Floats& b) {
  TREADLE_UNROLLED (j, kPack) a[j] *= b[j];
  return a;
}

template <typename A>
struct CastSource {
  using Index = typename A::Index;

  TREADLE_DEVICE CastSource(const CastTilesProblem& problem, Index own_pack,
                            unsigned /*part*/)
      : p(problem), pack(own_pack) {}

  TREADLE_DEVICE typename A::Raw Load(int64_t row, Index width) const {
    return LoadNeighbours<A>(p.x, row, pack, width);
  }

  TREADLE_DEVICE Floats Compute(const typename A::Raw& x) const {
    return A::Widen(x, p.x);
  }

  const CastTilesProblem& p;
  Index pack;
};

template <typename A>
struct NormSource {
  using Index = typename A::Index;
  struct Loaded {
    typename A::Raw x;
    float rstd;
  };

  TREADLE_DEVICE NormSource(const NormTilesProblem& problem, Index own_pack,
                            unsigned /*part*/)
      : p(problem),
        pack(own_pack),
        weight(LoadNeighbours<A>(p.weight, 0, pack,
                                 static_cast<Index>(p.weight ? p.width : 0))) {}

  TREADLE_DEVICE Loaded Load(int64_t row, Index width) const {
    const auto* rstd = static_cast<const float*>(p.rstd.data);
    return {LoadNeighbours<A>(p.x, row, pack, width),
            width > 0 ? rstd[OffsetAt(p.rstd, row)] : 0};
  }

  TREADLE_DEVICE Floats Compute(const Loaded& loaded) const {
    return Normalized<A>(A::Widen(loaded.x, p.x), loaded.rstd,
                         A::Scale(weight, p.weight, p.weight_offset), false,
                         p.x);
  }

  const NormTilesProblem& p;
  Index pack;
  typename A::Raw weight;
};

template <typename A>
struct GatedSource {
  using Index = typename A::Index;
  struct Loaded {
    typename A::Raw gate, up;
  };

  TREADLE_DEVICE GatedSource(const GatedTilesProblem& problem, Index own_pack,
                             unsigned /*part*/)
      : p(problem), pack(own_pack) {}

  TREADLE_DEVICE Loaded Load(int64_t row, Index width) const {
    return {LoadNeighbours<A>(p.gate, row, pack, width),
            LoadNeighbours<A>(p.up, row, pack, width)};
  }

  TREADLE_DEVICE Floats Compute(const Loaded& loaded) const {
    return Times(
        Activate<A::kHalf>(A::Widen(loaded.gate, p.gate), p.activation),
        A::Widen(loaded.up, p.up));
  }

  const GatedTilesProblem& p;
  Index pack;
};

template <typename A>
struct GatedGradientSource {
  using Index = typename A::Index;
  struct Loaded {
    typename A::Raw grad_out, gate, up;
  };

  TREADLE_DEVICE GatedGradientSource(const GatedGradientTilesProblem& problem,
                                     Index own_pack, unsigned part)
      : p(problem), pack(own_pack), is_of_gate(part == 0) {}

  TREADLE_DEVICE Loaded Load(int64_t row, Index width) const {
    return {LoadNeighbours<A>(p.grad_out, row, pack, width),
            LoadNeighbours<A>(p.gate, row, pack, width),
            LoadNeighbours<A>(p.up, row, pack, is_of_gate ? width : 0)};
  }

  TREADLE_DEVICE Floats Compute(const Loaded& loaded) const {
    const Floats grad_out = A::Widen(loaded.grad_out, p.grad_out);
    Floats gate = A::Widen(loaded.gate, p.gate);
    if (!is_of_gate)
      return Times(grad_out, Activate<A::kHalf>(gate, p.activation));
    // As a constant, SiLU skips the steps that it shares with GELU.
    const Floats slope =
        p.activation == Activation::kSilu
            ? ActivateWithSlope<A::kHalf>(gate, Activation::kSilu)
            : ActivateWithSlope<A::kHalf>(gate, p.activation);
    return Times(Times(grad_out, A::Widen(loaded.up, p.up)), slope);
  }

  const GatedGradientTilesProblem& p;
  Index pack;
  bool is_of_gate;
};

// A tile sees too little of a row to find its rstd, so a warp does that first.
template <typename A>
__global__ void __launch_bounds__(kTileThreads)
    RstdKernel(const __grid_constant__ NormTilesProblem p, Overlap overlap) {
  using Index = typename A::Index;
  constexpr int kAtOnce = 4;
  const int64_t row = GlobalThread() / kWarp;
  const Index width = row < p.rows ? static_cast<Index>(p.width) : 0;
  const unsigned lane = threadIdx.x % kWarp;
  WaitAndLaunchNext(overlap);
  float squares = 0;
  for (Index pack = lane; pack * kPack < width; pack += kAtOnce * kWarp) {
    typename A::Raw raw[kAtOnce];
    TREADLE_UNROLLED (k, kAtOnce)
      raw[k] = LoadNeighbours<A>(p.x, row, pack + k * kWarp, width);
    TREADLE_UNROLLED (k, kAtOnce)
      squares += SumOfSquares(A::Widen(raw[k], p.x));
  }
  squares = Sum::OverWarp(squares);
  if (lane == 0 && row < p.rows) {
    static_cast<float*>(p.rstd.data)[OffsetAt(p.rstd, row)] =
        Rstd(squares, InverseWidth(p.width), p.eps);
  }
}

struct CastTiles : AlwaysTuned {
  static treadle_status Run(const Context& context, const CastTilesProblem& p) {
    return WithTileAccess(p, {&p.x}, [&]<typename A>(A) {
      return LaunchTiles<A, CastSource>(context, p);
    });
  }
};
const Registration<CastTiles, OpList<CastFp8TilesArgs>> kCastTiles;

struct NormTiles : AlwaysTuned {
  static treadle_status Run(const Context& context, const NormTilesProblem& p) {
    return WithTileAccess(p, {&p.x, &p.weight}, [&]<typename A>(A) {
      TREADLE_RETURN_IF_ERROR(Launch(
          RstdKernel<A>, {CeilDiv(p.rows, kTileThreads / kWarp), kTileThreads},
          context, p.device, p));
      return LaunchTiles<A, NormSource>(context, p);
    });
  }
};
const Registration<NormTiles, OpList<RmsNormFp8TilesArgs>> kNormTiles;

struct GatedTiles : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const GatedTilesProblem& p) {
    return WithTileAccess(p, {&p.gate, &p.up}, [&]<typename A>(A) {
      return LaunchTiles<A, GatedSource>(context, p);
    });
  }
};
const Registration<GatedTiles, OpList<GatedFp8TilesArgs>> kGatedTiles;

struct GatedGradientTiles : AlwaysTuned {
  static treadle_status Run(const Context& context,
                            const GatedGradientTilesProblem& p) {
    return WithTileAccess(p, {&p.grad_out, &p.gate, &p.up}, [&]<typename A>(A) {
      return LaunchTiles<A, GatedGradientSource>(context, p);
    });
  }
};
const Registration<GatedGradientTiles, OpList<GatedGradientsFp8TilesArgs>>
    kGatedGradientTiles;

}  // namespace
}  // namespace treadle::cuda
