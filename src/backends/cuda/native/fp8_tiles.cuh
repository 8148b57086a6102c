// Writes a matrix in float8, and its transpose, from one read.
//
// A block takes a tile of 128 by 128, and a thread holds 8 by 8 of it in f32.
// A warp is 8 threads across and 4 down, so its stores fill whole sectors of
// both matrices and no value passes through shared memory.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_FP8_TILES_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_FP8_TILES_CUH_

#include <cstdint>

#include "backends/cuda/native/float8.cuh"
#include "backends/cuda/native/profile.cuh"
#include "backends/cuda/native/reduce.cuh"
#include "ops/fp8_tiles.h"

namespace treadle::cuda {

inline constexpr int kTilePacks = kScaleBlock / kPack;  // Along each axis.
inline constexpr int kTileThreads = kTilePacks * kTilePacks;

// Eight neighbours in any layout, which A::Widen takes. Columns from `width` on
// read as 0.
template <typename A, typename I>
TREADLE_DEVICE typename A::Raw LoadNeighbours(const Operand& matrix,
                                              int64_t row, I pack, I width) {
  const Vector from = A::At(matrix, OffsetAt(matrix, row));
  if constexpr (A::kPacked) {
    return A::Load(from, pack, width);
  } else {
    typename A::Raw raw = {};
    TREADLE_UNROLLED (j, kPack) {
      const I column = pack * kPack + j;
      if (column >= width) continue;
      const int64_t at = column * from.step;
      raw.word[j] = from.dtype == kF32 ? static_cast<uint32_t*>(from.data)[at]
                                       : static_cast<uint16_t*>(from.data)[at];
    }
    return raw;
  }
}

template <typename A>
TREADLE_DEVICE void StoreNeighbours(const Operand& matrix, int64_t row,
                                    int64_t column, Floats values, float gain) {
  TREADLE_UNROLLED (j, kPack) values[j] *= gain;
  uint8_t* const to =
      static_cast<uint8_t*>(matrix.data) + OffsetAt(matrix, row);
  if constexpr (A::kPacked) {
    WriteFloat8<A>({to + column}, 0, kPack, values);
  } else {
    uint2 words;
    WriteFloat8<MixedAccess>({&words}, 0, kPack, values);
    TREADLE_UNROLLED (j, kPack)
      to[(column + j) * matrix.step] = (j < 4 ? words.x : words.y) >> j % 4 * 8;
  }
}

// A tile's place in a matrix, and a thread's in the tile.
struct TilePlace {
  TREADLE_DEVICE TilePlace Transposed() const {
    return {across, down, pack_across, pack_down};
  }
  TREADLE_DEVICE int64_t first_row() const {
    return int64_t{down} * kScaleBlock + pack_down * kPack;
  }
  TREADLE_DEVICE int64_t first_column() const {
    return Transposed().first_row();
  }

  unsigned down, across;
  unsigned pack_down, pack_across;
};

// A thread's share of a tile, by rows.
struct Square {
  TREADLE_DEVICE Square Transposed() const {
    Square result;
    TREADLE_UNROLLED (i, kPack) {
      TREADLE_UNROLLED (j, kPack) result.rows[i][j] = rows[j][i];
    }
    return result;
  }

  // Of each row. A NaN does not count, but is stored as one.
  TREADLE_DEVICE Floats Amax() const {
    Floats amax = {};
    TREADLE_UNROLLED (i, kPack) {
      TREADLE_UNROLLED (j, kPack) amax[i] = fmaxf(amax[i], fabsf(rows[i][j]));
    }
    return amax;
  }

  Floats rows[kPack];
};

// Finds the scales of a tile's rows, in the matrix (side 0) and in its
// transpose (side 1). Each has a thread, which stores it and leaves its inverse
// here.
class TileGains {
 public:
  TREADLE_DEVICE void Find(const TiledProblem& p, const TilePlace& place,
                           const Square& y) {
    const unsigned side = threadIdx.x / kScaleBlock;
    const unsigned row = threadIdx.x % kScaleBlock;
    const float amax =
        p.has_square_blocks ? AmaxOfTile(y) : AmaxOfRow(place, y, side, row);
    const float scale = fmaxf(amax, kSmallestAmax) / kFloat8Max;
    gains_[side][row] = 1 / scale;

    const Operand& scales = side == 0 ? p.out.scales : p.transposed.scales;
    const TilePlace own = side == 0 ? place : place.Transposed();
    if (scales && (row == 0 || !p.has_square_blocks)) {
      const int64_t scale_row = p.has_square_blocks
                                    ? own.down
                                    : int64_t{own.down} * kScaleBlock + row;
      static_cast<float*>(
          scales.data)[OffsetAt(scales, scale_row, own.across)] = scale;
    }
    __syncthreads();
  }

  template <typename A>
  TREADLE_DEVICE void Store(int side, const Operand& to, const TilePlace& place,
                            const Square& y) const {
    if (!to) return;
    TREADLE_UNROLLED (i, kPack) {
      StoreNeighbours<A>(to, place.first_row() + i, place.first_column(),
                         y.rows[i], gains_[side][place.pack_down * kPack + i]);
    }
  }

 private:
  TREADLE_DEVICE float AmaxOfRow(const TilePlace& place, const Square& y,
                                 unsigned side, unsigned row) {
    const Floats of_rows = y.Amax(), of_columns = y.Transposed().Amax();
    TREADLE_UNROLLED (i, kPack) {
      partial_[0][place.pack_across][place.pack_down * kPack + i] = of_rows[i];
      partial_[1][place.pack_down][place.pack_across * kPack + i] =
          of_columns[i];
    }
    __syncthreads();
    float amax = 0;
    TREADLE_UNROLLED (pack, kTilePacks)
      amax = fmaxf(amax, partial_[side][pack][row]);
    return amax;
  }

  TREADLE_DEVICE float AmaxOfTile(const Square& y) {
    const Floats of_rows = y.Amax();
    float amax = 0;
    TREADLE_UNROLLED (i, kPack) amax = fmaxf(amax, of_rows[i]);
    amax = Max::OverWarp(amax);
    float* const of_warps = partial_[0][0];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = amax;
    __syncthreads();
    TREADLE_UNROLLED (warp, kTileThreads / kWarp)
      amax = fmaxf(amax, of_warps[warp]);
    return amax;
  }

  // The padding keeps a warp's stores on different banks.
  alignas(16) float partial_[2][kTilePacks][kScaleBlock + 4];
  alignas(16) float gains_[2][kScaleBlock];
};

// A Source<A> computes y for one thread. It is made from the problem, the
// thread's pack of columns and the part. `Load(row, width)` starts the reads of
// a row, and `Compute` turns what that returned into y's values.
template <typename A, template <typename> typename Source, typename Problem>
__global__ void __launch_bounds__(kTileThreads, 2)
    TileKernel(const __grid_constant__ Problem p, Overlap overlap) {
  using Index = typename A::Index;
  __shared__ TileGains gains;
  // A tile's parts run together, so that L2 serves all their reads but one.
  const unsigned part = blockIdx.x % Problem::kParts;
  const unsigned tile = blockIdx.x / Problem::kParts;
  const auto tiles_across = static_cast<unsigned>(p.tiles_across);
  const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  TilePlace place{tile / tiles_across, tile % tiles_across,
                  warp / 2 * 4 + lane / 8, warp % 2 * 8 + lane % 8};
  const int64_t first_row = place.first_row();
  const auto first_column = static_cast<Index>(place.first_column());
  const auto width_at = [&](int i) {
    return first_row + i < p.rows ? static_cast<Index>(p.width) : 0;
  };
  WaitAndLaunchNext(overlap);

  const Source<A> source(p, first_column / kPack, part);
  using Loaded = decltype(source.Load(0, 0));
  // As many loads are in flight as the registers beside y can hold.
  constexpr int kAtOnce = sizeof(Loaded) <= 36   ? 8
                          : sizeof(Loaded) <= 64 ? 4
                                                 : 2;
  Square y;
  TREADLE_UNROLLED (batch, kPack / kAtOnce) {
    const int first = batch * kAtOnce;
    Loaded loaded[kAtOnce];
    TREADLE_UNROLLED (i, kAtOnce)
      loaded[i] = source.Load(first_row + first + i, width_at(first + i));
    TREADLE_UNROLLED (i, kAtOnce) y.rows[first + i] = source.Compute(loaded[i]);
  }
  // A NaN in a row's or a column's factor must not reach the padding.
  if (first_column + kPack > width_at(kPack - 1)) {
    TREADLE_UNROLLED (i, kPack) {
      TREADLE_UNROLLED (j, kPack) {
        if (first_column + j >= width_at(i)) y.rows[i][j] = 0;
      }
    }
  }

  place.across += part * tiles_across;
  gains.Find(p, place, y);
  gains.Store<A>(0, p.out.values, place, y);
  gains.Store<A>(1, p.transposed.values, place.Transposed(), y.Transposed());
}

// Calls body(access) with the fastest that serves these inputs and the outputs.
template <typename Body>
treadle_status WithTileAccess(const TiledProblem& p,
                              std::initializer_list<const Operand*> inputs,
                              Body body) {
  Profile profile(p.width);
  profile.Add(RowShape{}, inputs);
  for (const Operand* out : {&p.out.values, &p.transposed.values}) {
    profile.RequireDense(out->step == 1)
        .RequireForPacks(
            (reinterpret_cast<uintptr_t>(out->data) | out->strides[0]) %
                kPack ==
            0);
  }
  return profile.Choose<kNoExtras>(body);
}

template <typename A, template <typename> typename Source, typename Problem>
treadle_status LaunchTiles(const Context& context, const Problem& p) {
  return Launch(TileKernel<A, Source, Problem>,
                {p.tiles_down * p.tiles_across * Problem::kParts, kTileThreads},
                context, p.device, p);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_FP8_TILES_CUH_
