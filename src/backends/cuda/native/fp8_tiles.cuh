// Writes a matrix in float8, and its transpose, from one read.
//
// A block takes a tile of 128 by 128, and a thread holds 8 by 8 of it in f32.
// Sixteen lanes have a row, so they store a whole line of the matrix.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_FP8_TILES_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_FP8_TILES_CUH_

#include <cstdint>
#include <cstdlib>

#include "backends/cuda/native/fp8_rows.cuh"
#include "backends/cuda/native/profile.cuh"
#include "ops/fp8_tiles.h"

namespace treadle::cuda {

inline constexpr int kTilePacks = kScaleBlock / kPack;  // Along each axis.
inline constexpr int kTileThreads = kTilePacks * kTilePacks;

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

  TREADLE_DEVICE Floats AmaxOfRows() const {
    Floats amax;
    TREADLE_UNROLLED (i, kPack) amax[i] = Amax(rows[i]);
    return amax;
  }

  Floats rows[kPack];
};

// Scales and stores a tile, in the matrix (side 0) and in its transpose
// (side 1). A thread finds the scale of one row of one side.
class TileWriter {
 public:
  // A barrier must lie between this and the last use of its memory.
  template <typename A>
  TREADLE_DEVICE void Write(const TileOutputs& to, const TilePlace& place,
                            const Square& y) {
    const Square transposed = y.Transposed();
    if (to.out.values) PostAmax(0, to.out, place, y);
    if (to.transposed.values)
      PostAmax(1, to.transposed, place.Transposed(), transposed);
    __syncthreads();
    const bool is_transposed = threadIdx.x >= kScaleBlock;
    FindScale(is_transposed, is_transposed ? to.transposed : to.out,
              is_transposed ? place.Transposed() : place);
    __syncthreads();
    Store<A>(0, to.out.values, place, y);
    if constexpr (A::kHalf) {
      StoreInLines(to.transposed.values, place.Transposed(), transposed);
    } else {
      Store<A>(1, to.transposed.values, place.Transposed(), transposed);
    }
  }

 private:
  static constexpr int kWarps = kTileThreads / kWarp;

  TREADLE_DEVICE void PostAmax(int side, const ScaledMatrix& to,
                               const TilePlace& place, const Square& y) {
    const Floats of_rows = y.AmaxOfRows();
    if (to.has_square_blocks) {
      const float amax = Max::OverWarp(Amax(of_rows));
      if (threadIdx.x % kWarp == 0)
        partial_[side][threadIdx.x / kWarp][0] = amax;
      return;
    }
    TREADLE_UNROLLED (i, kPack)
      partial_[side][place.pack_across][place.pack_down * kPack + i] =
          of_rows[i];
  }

  TREADLE_DEVICE void FindScale(int side, const ScaledMatrix& to,
                                const TilePlace& place) {
    if (!to.values) return;
    const unsigned own = threadIdx.x % kScaleBlock;
    const unsigned row = to.has_square_blocks ? 0 : own;
    float amax = 0;
    TREADLE_UNROLLED (i, kTilePacks) {
      if (i < kWarps || !to.has_square_blocks)
        amax = fmaxf(amax, partial_[side][i][row]);
    }
    const float scale = ScaleOfBlock(amax);
    gains_[side][own] = 1 / scale;
    if (row != own) return;
    const int64_t scale_row =
        to.ScaleRowOf(int64_t{place.down} * kScaleBlock + row);
    FloatAt(to.scales, scale_row, place.across) = scale;
  }

  template <typename A>
  TREADLE_DEVICE void Store(int side, const Operand& to, const TilePlace& place,
                            const Square& y) const {
    if (!to) return;
    uint8_t* at = ByteAt(to, place.first_row(), place.first_column());
    TREADLE_UNROLLED (i, kPack) {
      StoreNeighbours<A>(to, at, y.rows[i],
                         gains_[side][place.pack_down * kPack + i]);
      at += to.strides[0];
    }
  }

  // Of the transpose. A warp's own values would fill an eighth of each line.
  TREADLE_DEVICE void StoreInLines(const Operand& to, const TilePlace& place,
                                   const Square& y) {
    if (!to) return;
    constexpr unsigned kUnits = kScaleBlock / sizeof(uint4);  // Of a row.
    constexpr unsigned kRowsAtOnce = kTileThreads / kUnits;
    const auto unit_at = [&](unsigned row, unsigned unit) -> uint4& {
      return lines_[row][unit ^ row / kPack % kUnits];
    };
    TREADLE_UNROLLED (i, kPack) {
      const unsigned row = place.pack_down * kPack + i;
      auto* const unit =
          reinterpret_cast<uint8_t*>(&unit_at(row, place.pack_across / 2));
      StoreNeighbours<Access<kBF16, Layout::kPacks>>(
          to, unit + place.pack_across % 2 * kPack, y.rows[i], gains_[1][row]);
    }
    __syncthreads();
    const unsigned row = threadIdx.x / kUnits, unit = threadIdx.x % kUnits;
    uint8_t* at =
        ByteAt(to, int64_t{place.down} * kScaleBlock + row,
               int64_t{place.across} * kScaleBlock + unit * sizeof(uint4));
    TREADLE_UNROLLED (i, kScaleBlock / kRowsAtOnce) {
      *reinterpret_cast<uint4*>(at) = unit_at(row + i * kRowsAtOnce, unit);
      at += kRowsAtOnce * to.strides[0];
    }
  }

  // A barrier lies between their uses. Sharing memory leaves more of it to L1,
  // which loads in flight need.
  union {
    // The padding keeps a warp's stores on different banks.
    alignas(16) float partial_[2][kTilePacks][kScaleBlock + 4];
    uint4 lines_[kScaleBlock][kScaleBlock / sizeof(uint4)];
  };
  alignas(16) float gains_[2][kScaleBlock];
};

// One thread's part in a block's tile. Only with kRounds does it heed an
// output's `rounded`, which takes registers.
template <typename A, bool kRounds = false>
class Tile {
 public:
  using Index = typename A::Index;

  TREADLE_DEVICE explicit Tile(const TiledProblem& p,
                               unsigned index = blockIdx.x)
      : p_(p) {
    const auto across = static_cast<unsigned>(p.tiles_across);
    place_ = {index / across, index % across, threadIdx.x / kTilePacks,
              threadIdx.x % kTilePacks};
  }

  // The compiler cannot see that the rest of the place stays. It would keep
  // every address that follows from it in a register.
  TREADLE_DEVICE void MoveDown(unsigned tiles) {
    place_.down += tiles;
    asm volatile(""
                 : "+r"(place_.across), "+r"(place_.pack_down),
                   "+r"(place_.pack_across));
  }

  TREADLE_DEVICE Index pack() const {
    return static_cast<Index>(place_.first_column() / kPack);
  }
  TREADLE_DEVICE const TilePlace& place() const { return place_; }
  TREADLE_DEVICE int64_t RowAt(int i) const { return place_.first_row() + i; }
  // 0 for a row of the padding.
  TREADLE_DEVICE Index WidthAt(int i) const {
    return RowAt(i) < p_.rows ? static_cast<Index>(p_.width) : 0;
  }

  // Whether the thread's row i has any of its pack in the matrix.
  TREADLE_DEVICE bool Has(int i) const { return pack() * kPack < WidthAt(i); }

  // The pack of the thread's row i, in 16 bits. Beyond the matrix it is the
  // last row's or the last pack, which takes fewer instructions than to leave
  // it out.
  TREADLE_DEVICE uint4* PackAt(const Operand& matrix, int i) const {
    const int64_t first = min(place_.first_row(), p_.rows - 1);
    const auto last =
        static_cast<int>(min(p_.rows - 1 - first, int64_t{kPack}));
    auto* const packs =
        static_cast<uint4*>(A::At(matrix, OffsetAt(matrix, first)).data) +
        min(pack(), static_cast<Index>(p_.width) / kPack - 1);
    return packs + min(i, last) * (static_cast<int>(matrix.strides[0]) / kPack);
  }

  // Of the thread's row i. A::Widen takes it. Beyond the matrix it is anything.
  TREADLE_DEVICE typename A::Raw Load(const Operand& matrix, int i) const {
    if constexpr (A::kHalf) {
      return A::Load({PackAt(matrix, i)}, 0, kPack);
    } else {
      return LoadNeighbours<A>(matrix, RowAt(i), pack(), WidthAt(i));
    }
  }

  // load(i) starts the reads of the thread's row i, and compute(i, loaded)
  // turns what that returned into the values to write. The whole block calls
  // this.
  template <typename Load, typename Compute>
  TREADLE_DEVICE void Write(const TileOutputs& to, Load load,
                            Compute compute) const {
    using Loaded = decltype(load(0));
    // As many loads are in flight as the registers beside y can hold.
    constexpr int kAtOnce = sizeof(Loaded) <= 36   ? 8
                            : sizeof(Loaded) <= 64 ? 4
                                                   : 2;
    Square y;
    TREADLE_UNROLLED (batch, kPack / kAtOnce) {
      const int first = batch * kAtOnce;
      Loaded loaded[kAtOnce];
      TREADLE_UNROLLED (i, kAtOnce) loaded[i] = load(first + i);
      // The barrier frees the writer's memory from its last use. It also keeps
      // the loads above it, as the branch keeps their uses below: ptxas would
      // wait for some before it starts others. No block exits here.
      if (__syncthreads_or(p_.tiles_down == 0) != 0) asm volatile("exit;");
      TREADLE_UNROLLED (i, kAtOnce)
        y.rows[first + i] = compute(first + i, loaded[i]);
    }
    Finish(to, y);
    if (!kRounds || to.has_float8()) Writer().template Write<A>(to, place_, y);
  }

  // Rounds and stores y if that is wanted, and zeroes its padding.
  TREADLE_DEVICE void Finish(const TileOutputs& to, Square& y) const {
    if (kRounds && to.rounded) {
      TREADLE_UNROLLED (i, kPack)
        y.rows[i] = StoreRounded<A>(to.rounded, RowAt(i), pack(), WidthAt(i),
                                    y.rows[i]);
    }
    const Index first_column = pack() * kPack;
    if (first_column + kPack > WidthAt(kPack - 1)) {
      TREADLE_UNROLLED (i, kPack) {
        TREADLE_UNROLLED (j, kPack) {
          if (first_column + j >= WidthAt(i)) y.rows[i][j] = 0;
        }
      }
    }
  }

  // y = x.
  TREADLE_DEVICE void Cast(const TileOutputs& to, const Operand& x) const {
    Write(
        to, [&](int i) { return Load(x, i); },
        [&](int, const auto& raw) { return A::Widen(raw, x); });
  }

 private:
  static TREADLE_DEVICE TileWriter& Writer() {
    __shared__ TileWriter writer;
    return writer;
  }

  const TiledProblem& p_;
  TilePlace place_;
};

// A pack of a norm's weight, which may be absent.
template <typename A>
TREADLE_DEVICE typename A::Raw LoadWeight(const Operand& weight,
                                          typename A::Index pack,
                                          int64_t width) {
  return LoadNeighbours<A>(weight, 0, pack,
                           static_cast<typename A::Index>(weight ? width : 0));
}

// Adds what a tile's threads have summed, column by column.
struct ColumnSums {
  TREADLE_DEVICE Floats& Own(const TilePlace& place) {
    return of_rows[place.pack_down][place.pack_across];
  }

  // Into the first `width` floats of a row as wide as the matrix.
  TREADLE_DEVICE void Store(const TilePlace& place, float* row,
                            int64_t width) const {
    __syncthreads();
    const int64_t column = int64_t{place.across} * kScaleBlock + threadIdx.x;
    if (threadIdx.x >= kScaleBlock || column >= width) return;
    float total = 0;
    TREADLE_UNROLLED (i, kTilePacks)
      total += of_rows[i][threadIdx.x / kPack][threadIdx.x % kPack];
    row[column] = total;
  }

  alignas(16) Floats of_rows[kTilePacks][kTilePacks];
};

// Problems that share a launch. Each has the blocks after the one before.
template <typename Problem, int kMost>
struct TileList {
  void Add(const Problem& p) {
    parts[count++] = p;
    for (int i = count; i <= kMost; ++i)
      starts[i] += p.tiles_down * p.tiles_across;
  }
  int64_t blocks() const { return starts[kMost]; }

  TREADLE_DEVICE int PartOfBlock() const {
    int part = 0;
    TREADLE_UNROLLED (i, kMost - 1) part += blockIdx.x >= starts[i + 1] ? 1 : 0;
    return part;
  }
  // Of this block's tile.
  TREADLE_DEVICE unsigned IndexIn(int part) const {
    return blockIdx.x - static_cast<unsigned>(starts[part]);
  }

  int count = 0;
  int64_t starts[kMost + 1] = {};
  Problem parts[kMost];
};

// Finds the fastest Access that serves some problems' inputs and outputs.
class TileProfile {
 public:
  TileProfile& Add(const TiledProblem& p,
                   std::initializer_list<const Operand*> inputs) {
    profile_.RequireForPacks(p.width % kPack == 0)
        .RequireDense(p.width < (int64_t{1} << 30));
    for (const Operand* input : inputs) {
      profile_.Add(*input, {input->strides[0]})
          .RequireForPacks(std::abs(input->strides[0]) < INT32_MAX);
    }
    return Add(p.y);
  }

  TileProfile& Add(const TileOutputs& to) {
    profile_.Add(to.rounded, {to.rounded.strides[0]});
    for (const ScaledMatrix* out : {&to.out, &to.transposed}) {
      if (out->values) {
        profile_.RequireDense(out->values.step == 1)
            .RequireForPacks(out->HasAlignedRows());
      }
    }
    return *this;
  }

  // Calls body(access).
  template <typename Body>
  treadle_status Choose(Body body) const {
    return profile_.Choose<kNoExtras>(body);
  }

 private:
  Profile profile_{0};
};

template <typename Problem>
treadle_status LaunchTiles(Kernel<Problem> kernel, const Context& context,
                           const Problem& p, size_t shared_bytes = 0) {
  return Launch(kernel,
                {p.tiles_down * p.tiles_across, kTileThreads, shared_bytes},
                context, p.device, p);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_FP8_TILES_CUH_
