// A norm's gradient, in float8 tiles. With g = grad_out * scale and
// n = x * rstd, it is rstd * (g - n * mean(g * n)). That mean needs whole rows,
// and the transpose whole tiles.
#include <cstdint>

#include "backends/cuda/native/fp8_tiles.cuh"
#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda {
namespace {

struct Params : NormGradientTilesProblem {
  // The sums of g * n: for each row, or for each row of each tile.
  float* dots;
  // A row of sums of the weight's gradient, for each row of blocks.
  float* partials;
  unsigned blocks_down;
  float inverse_width;
};

TREADLE_DEVICE float RstdAt(const Params& p, int64_t row) {
  return row < p.rows ? FloatAt(p.rstd, row) : 0;
}

// Returns a pack's part of the row's dot, and adds to the weight's gradient.
TREADLE_DEVICE float AddTerms(const Floats& grad_out, const Floats& x,
                              float rstd, const Floats& scale, Floats& sums) {
  float dot = 0;
  TREADLE_UNROLLED (j, kPack) {
    const float term = grad_out[j] * (x[j] * rstd);
    sums[j] += term;
    dot = fmaf(term, scale[j], dot);
  }
  return dot;
}

TREADLE_DEVICE Floats GradientOf(const Floats& grad_out, const Floats& x,
                                 float rstd, const Floats& scale, float mean,
                                 Floats residual) {
  const float factor = -mean * rstd;
  TREADLE_UNROLLED (j, kPack)
    residual[j] =
        fmaf(rstd, fmaf(factor, x[j], grad_out[j] * scale[j]), residual[j]);
  return residual;
}

TREADLE_DEVICE void StorePartial(const Params& p, ColumnSums& columns,
                                 const TilePlace& place) {
  const int64_t stride = PartialStride(p.width);
  if (p.grad_weight)
    columns.Store(place, p.partials + place.down * stride, stride);
}

// For any layout, two kernels read the inputs. In the first a warp has a row.
template <typename A>
__global__ void __launch_bounds__(kTileThreads)
    RowDotsKernel(const __grid_constant__ Params p, Overlap overlap) {
  using Index = typename A::Index;
  const int64_t row = GlobalThread() / kWarp;
  const Index width = row < p.rows ? static_cast<Index>(p.width) : 0;
  WaitAndLaunchNext(overlap);
  const float rstd = RstdAt(p, row);
  float dot = 0;
  Floats unused = {};
#pragma unroll 2
  for (Index pack = threadIdx.x % kWarp; pack * kPack < width; pack += kWarp) {
    const auto grad_out = LoadNeighbours<A>(p.grad_out, row, pack, width);
    const auto x = LoadNeighbours<A>(p.x, row, pack, width);
    const Floats scale = A::Scale(LoadWeight<A>(p.weight, pack, p.width),
                                  p.weight, p.weight_offset);
    dot += AddTerms(A::Widen(grad_out, p.grad_out), A::Widen(x, p.x), rstd,
                    scale, unused);
  }
  dot = Sum::OverWarp(dot);
  if (threadIdx.x % kWarp == 0) p.dots[row] = dot;
}

template <typename A>
__global__ void __launch_bounds__(kTileThreads, 2)
    GradientTilesKernel(const __grid_constant__ Params p, Overlap overlap) {
  struct Loaded {
    typename A::Raw grad_out, x, residual;
    float rstd, dot;
  };
  __shared__ ColumnSums columns;
  const Tile<A, true> tile(p);
  WaitAndLaunchNext(overlap);
  const auto weight = LoadWeight<A>(p.weight, tile.pack(), p.width);
  Floats sums = {};
  const auto load = [&](int i) {
    const int64_t row = tile.RowAt(i);
    const auto read = [&](const Operand& matrix) {
      return LoadNeighbours<A>(matrix, row, tile.pack(),
                               matrix ? tile.WidthAt(i) : 0);
    };
    return Loaded{read(p.grad_out), read(p.x), read(p.grad_residual),
                  RstdAt(p, row), p.dots[row]};
  };
  tile.Write(p.y, load, [&](int, const Loaded& in) {
    const Floats grad_out = A::Widen(in.grad_out, p.grad_out),
                 x = A::Widen(in.x, p.x);
    const Floats scale = A::Scale(weight, p.weight, p.weight_offset);
    AddTerms(grad_out, x, in.rstd, scale, sums);
    return GradientOf(grad_out, x, in.rstd, scale, in.dot * p.inverse_width,
                      A::Widen(in.residual, p.grad_residual));
  });
  columns.Own(tile.place()) = sums;
  StorePartial(p, columns, tile.place());
}

// In 16 bits the inputs are read once. The blocks stay resident and walk down
// the matrix, and those side by side pass each other their tiles' dots.

// A NaN that no sum gives. A dot thus says itself whether it has come, and
// needs no fence.
constexpr uint32_t kNoDot = 0xffc0d07fU;

__global__ void ClearDotsKernel(const __grid_constant__ Params p,
                                Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const int64_t quad = GlobalThread();
  if (4 * quad < p.tiles_down * p.tiles_across * kScaleBlock)
    reinterpret_cast<uint4*>(p.dots)[quad] = {kNoDot, kNoDot, kNoDot, kNoDot};
}

TREADLE_DEVICE float* DotsOf(const Params& p, const TilePlace& place,
                             unsigned across) {
  return p.dots + (place.down * p.tiles_across + across) * kScaleBlock +
         place.pack_down * kPack;
}

TREADLE_DEVICE void PublishDots(const Params& p, const TilePlace& place,
                                const Floats& own) {
  const float of_tile = ReduceOneEach<Sum, kTilePacks>(own.value);
  if (place.pack_across < kPack) {
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(
                     DotsOf(p, place, place.across) + place.pack_across),
                 "f"(of_tile)
                 : "memory");
  }
  __syncwarp();
}

// Lane i returns the whole dot of the thread's row i % 8.
TREADLE_DEVICE float CollectDots(const Params& p, const TilePlace& place) {
  Floats dots = {};
  for (unsigned across = place.pack_across; across < p.tiles_across;
       across += kTilePacks) {
    uint32_t words[kPack];
    for (bool waits = true; waits;) {
      TREADLE_UNROLLED (half, 2) {
        uint32_t* const w = words + 4 * half;
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "l"(DotsOf(p, place, across) + 4 * half)
                     : "memory");
      }
      waits = false;
      for (const uint32_t word : words) waits |= word == kNoDot;
    }
    TREADLE_UNROLLED (i, kPack) dots[i] += __uint_as_float(words[i]);
  }
  return ReduceOneEach<Sum, kTilePacks>(dots.value);
}

// A tile on its way, each thread's rows for itself. It is zero beyond the
// matrix.
struct StagedTile {
  template <typename A>
  TREADLE_DEVICE void Start(const Tile<A, true>& tile, const Operand& matrix) {
    TREADLE_UNROLLED (i, kPack) {
      StartCopy<sizeof(uint4)>(SharedAddress(&packs[i][threadIdx.x]),
                               tile.PackAt(matrix, i), matrix && tile.Has(i));
    }
  }
  template <typename A>
  TREADLE_DEVICE typename A::Raw Read(int i) const {
    const uint4 pack = packs[i][threadIdx.x];
    return {{pack.x, pack.y, pack.z, pack.w}};
  }

  uint4 packs[kPack][kTileThreads];
};

struct ResidentMemory {
  StagedTile grad_out, x;
  ColumnSums columns;
  union {
    StagedTile residual;
    TileWriter writer;
  };
};

// A block publishes a tile's dots before it writes the float8 of the tile
// above. They have then mostly come when its neighbours ask for them.
template <typename A>
class ResidentBlock {
 public:
  TREADLE_DEVICE explicit ResidentBlock(const Params& p)
      : p_(p), m_(SharedMemory<ResidentMemory>()), next_(p) {}

  TREADLE_DEVICE void Run(Overlap overlap) {
    // ClearDotsKernel has waited for the kernels that wrote the inputs.
    StartNext();
    weight_ = LoadWeight<A>(p_.weight, next_.pack(), p_.width);
    m_.columns.Own(next_.place()) = {};
    WaitAndLaunchNext(overlap);
    PublishNext();
    while (HasNext()) {
      const Tile<A, true> tile = next_;
      Square y = Advance(tile);
      tile.Finish(p_.y, y);
      PublishNext();
      __syncthreads();
      if (p_.y.has_float8()) m_.writer.template Write<A>(p_.y, tile.place(), y);
      __syncthreads();
    }
    StorePartial(p_, m_.columns, Tile<A>(p_).place());
  }

 private:
  TREADLE_DEVICE bool HasNext() const {
    return next_.place().down < p_.tiles_down;
  }
  TREADLE_DEVICE Floats Scale() const {
    return A::Scale(weight_, p_.weight, p_.weight_offset);
  }
  static TREADLE_DEVICE float OfRow(float own, int i) {
    return __shfl_sync(kAllLanes, own, i, kPack);
  }

  TREADLE_DEVICE void StartNext() {
    if (HasNext()) {
      next_rstd_ = RstdAt(p_, next_.RowAt(threadIdx.x % kPack));
      m_.grad_out.Start(next_, p_.grad_out);
      m_.x.Start(next_, p_.x);
    }
    EndCopyGroup();
  }

  TREADLE_DEVICE void PublishNext() {
    if (!HasNext()) return;
    PrefetchResidual();
    WaitForCopies();
    const Floats scale = Scale();
    Floats dots, sums = m_.columns.Own(next_.place());
    TREADLE_UNROLLED (i, kPack) {
      dots[i] = AddTerms(A::Widen(m_.grad_out.Read<A>(i), p_.grad_out),
                         A::Widen(m_.x.Read<A>(i), p_.x), OfRow(next_rstd_, i),
                         scale, sums);
    }
    m_.columns.Own(next_.place()) = sums;
    PublishDots(p_, next_.place(), dots);
  }

  // Its stage is not yet free. Each thread asks for half a row.
  TREADLE_DEVICE void PrefetchResidual() const {
    const Operand& residual = p_.grad_residual;
    const int64_t row =
        int64_t{next_.place().down} * kScaleBlock + threadIdx.x / 2;
    const int column = next_.place().across * kScaleBlock +
                       threadIdx.x % 2 * (kScaleBlock / 2);
    if (residual && row < p_.rows && column < p_.width) {
      PrefetchToL2(static_cast<uint16_t*>(residual.data) +
                   row * residual.strides[0] + column);
    }
  }

  // Returns the staged tile's gradient, and starts the loads of the next.
  TREADLE_DEVICE Square Advance(const Tile<A, true>& tile) {
    const float rstd = next_rstd_;
    next_.MoveDown(p_.blocks_down);
    m_.residual.Start(tile, p_.grad_residual);
    EndCopyGroup();
    const float mean = CollectDots(p_, tile.place()) * p_.inverse_width;
    typename A::Raw grad_out[kPack], x[kPack];
    TREADLE_UNROLLED (i, kPack) {
      grad_out[i] = m_.grad_out.Read<A>(i);
      x[i] = m_.x.Read<A>(i);
    }
    StartNext();
    WaitForOlderCopies();
    const Floats scale = Scale();
    Square y;
    TREADLE_UNROLLED (i, kPack) {
      y.rows[i] =
          GradientOf(A::Widen(grad_out[i], p_.grad_out), A::Widen(x[i], p_.x),
                     OfRow(rstd, i), scale, OfRow(mean, i),
                     A::Widen(m_.residual.Read<A>(i), p_.grad_residual));
    }
    return y;
  }

  const Params& p_;
  ResidentMemory& m_;
  Tile<A, true> next_;   // The one that is staged.
  float next_rstd_ = 0;  // Lane i has that of row i % 8.
  typename A::Raw weight_;
};

template <typename A>
__global__ void __launch_bounds__(kTileThreads, 2)
    ResidentKernel(const __grid_constant__ Params p, Overlap overlap) {
  ResidentBlock<A>(p).Run(overlap);
}

// The rows of blocks for ResidentKernel, or 0 if it cannot run. Blocks start in
// order, so a row that fits on the device never waits in vain.
int64_t ResidentBlocksDown(const NormGradientTilesProblem& p) {
  const DeviceInfo& info = InfoOf(p.device.index);
  const int64_t of_sm = info.BlocksThatFit(sizeof(ResidentMemory));
  if (of_sm == 0 || p.rows == 0 || p.tiles_across > info.sm_count) return 0;
  const int64_t most = of_sm * info.sm_count / p.tiles_across;
  return CeilDiv(p.tiles_down, CeilDiv(p.tiles_down, most));
}

struct NormGradientTiles : NativeProvider {
  // Of the dots, and at most of the partial sums.
  static int64_t FloatCount(const TiledProblem& p) {
    return p.tiles_down * p.tiles_across * kScaleBlock;
  }

  static Answer Accepts(const Context& /*context*/,
                        const NormGradientTilesProblem& p) {
    return Tuned(2 * sizeof(float) * FloatCount(p));
  }

  template <typename A>
  static treadle_status LaunchAll(const Context& context, Params& p) {
    if constexpr (A::kHalf) {
      if (const int64_t down = ResidentBlocksDown(p); down > 0) {
        p.blocks_down = static_cast<unsigned>(down);
        TREADLE_RETURN_IF_ERROR(
            Launch(ClearDotsKernel,
                   {CeilDiv(FloatCount(p), 4 * kMostThreads), kMostThreads},
                   context, p.device, p));
        return Launch(
            ResidentKernel<A>,
            {down * p.tiles_across, kTileThreads, sizeof(ResidentMemory)},
            context, p.device, p);
      }
    }
    TREADLE_RETURN_IF_ERROR(Launch(
        RowDotsKernel<A>,
        {p.tiles_down * kScaleBlock / (kTileThreads / kWarp), kTileThreads},
        context, p.device, p));
    return LaunchTiles(GradientTilesKernel<A>, context, p);
  }

  static treadle_status Run(const Context& context,
                            const NormGradientTilesProblem& problem) {
    auto* const dots = static_cast<float*>(context.workspace);
    Params p{problem, dots, dots + FloatCount(problem),
             static_cast<unsigned>(problem.tiles_down),
             InverseWidth(problem.width)};
    TREADLE_RETURN_IF_ERROR(
        TileProfile()
            .Add(p, {&p.grad_out, &p.grad_residual, &p.x, &p.weight})
            .Choose([&]<typename A>(A) { return LaunchAll<A>(context, p); }));
    return AddPartials(context, p.device, p.width,
                       {p.partials, p.blocks_down, p.grad_weight});
  }
};
const Registration<NormGradientTiles, OpList<RmsNormGradientFp8TilesArgs>>
    kNormGradientTiles;

}  // namespace
}  // namespace treadle::cuda
