// Products of a few f32 rows with a matrix that is read once from memory.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_FEW_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_FEW_ROWS_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/tasks.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline constexpr int kMostDotRows = kRegisters / 4;  // In one pass.

// The columns of a tile with so many rows.
template <int kRows>
inline constexpr int kDotColumns = 2 * kRows <= kMostDotRows ? 4 : 3;

// Returns choose.operator()<height>(), for any height that FewRows has.
template <typename Choose>
auto ChooseHeight(int64_t height, const Choose& choose) {
  if constexpr (kMostDotRows == 8) {
    if (height == 8) return choose.template operator()<8>();
    if (height == 6) return choose.template operator()<6>();
  }
  if (height == 4) return choose.template operator()<4>();
  return height == 2 ? choose.template operator()<2>()
                     : choose.template operator()<1>();
}

// Whether a product of these is made of pairs of bf16, which are not widened.
inline bool MultipliesPairs(const Vector& a, const Vector& b) {
  return kHasPairs && a.dtype == DataType::kBFloat16 &&
         b.dtype == DataType::kBFloat16 && PrefersPairs();
}

// The rows of x, for one or two passes over w, laid out in the order in which
// DotRows reads them.
class FewRows {
 public:
  static int64_t Floats(int64_t count, int64_t width) {
    return Passes(count) * Height(count) * RoundUp(width, kPack);
  }

  // row_of(i) gives a row, and `other` is one that they will multiply.
  template <Format F, typename RowOf>
  static FewRows Of(int64_t count, int64_t width, const RowOf& row_of,
                    const Vector& other, float* memory) {
    const Vector first = row_of(0);
    const FewRows x{count,
                    width,
                    Passes(count),
                    Height(count),
                    F == Format::kBFloat16 && first.step == 1 &&
                        MultipliesPairs(first, other),
                    memory};
    for (int64_t i = 0; i < x.passes * x.height; ++i) {
      // Copies of the last row pad the tile.
      x.Set<F>(i, row_of(std::min(i, count - 1)));
    }
    return x;
  }

  // The floats of one row's pack.
  static constexpr int64_t Size(bool pairs) { return pairs ? kLanes : kPack; }

  float* At(int64_t pass, int64_t column) const {
    return data + (pass * CeilDiv(width, kPack) + column / kPack) * height *
                      Size(pairs);
  }

  int64_t count, width, passes, height;
  bool pairs;
  float* data;

 private:
  static int64_t Passes(int64_t count) { return count > kMostDotRows ? 2 : 1; }
  static int64_t Height(int64_t count) {
    return count == 1 ? 1 : RoundUp(CeilDiv(count, Passes(count)), 2);
  }

  template <Format F>
  [[gnu::flatten, gnu::noinline]] void Set(int64_t i, const Vector& row) const {
    const int64_t step = height * Size(pairs);
    float* to = At(i / height, 0) + i % height * Size(pairs);
    const AnyRows source(row);
    const bool copies = F == Format::kBFloat16 && pairs;
    ForPacks(width, [&](auto at) {
      if (copies) {
        Write(to, source.LoadBits(at));
      } else {
        WritePack(to, Arranged<F>(source.Load(at)));
      }
      to += step;
    });
  }
};

// The sums of kRows rows of x, laid out as FewRows are, times kColumns of w.
template <int kRows, int kColumns, bool kPairs>
struct DotTile {
  // Also prefetches w from element `later` on: one element for every 2^slower
  // that it reads.
  template <Format F>
  void Add(const float* x, const Rows<F> (&w)[4], int64_t k, int64_t later,
           int64_t slower) {
    ForPacks(k, [&](auto at) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        w[j].Prefetch(Whole{later + (at.index >> slower)});
      }
      AddPack(x, [&](int j) {
        if constexpr (kPairs) {
          return w[j].LoadBits(at);
        } else {
          return w[j].Load(at);
        }
      });
      x += kRows * FewRows::Size(kPairs);
    });
  }

  // pack_of(j) gives a Pack of column j, or with kPairs its bits.
  template <typename PackOf>
  void AddPack(const float* x, const PackOf& pack_of) {
    if constexpr (kRegisters == 16) {
      AddByColumns(x, pack_of);
    } else if constexpr (kPairs) {
      AddByRows(x, pack_of);
    } else {
      AddByRows(x, [&](int j) { return pack_of(j).a; });
      AddByRows(x + kLanes, [&](int j) { return pack_of(j).b; });
    }
  }

  // Reads x again for each column, and so needs the fewest registers.
  template <typename PackOf>
  void AddByColumns(const float* x, const PackOf& pack_of) {
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const Pack weight = pack_of(j);
      if (kRows > 1)
        asm("" : "+r"(x));  // Stops GCC from holding x and spilling sums.
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const Pack value = ReadPack(x + i * kPack);
        sums[i][j] = InRegister(
            Fma(value.b, weight.b, Fma(value.a, weight.a, sums[i][j])));
      }
    }
  }

  template <typename WeightOf>
  void AddByRows(const float* x, const WeightOf& weight_of) {
    Vec weights[kColumns];
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) weights[j] = weight_of(j);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vec value = InRegister(Read<Vec>(x + i * FewRows::Size(kPairs)));
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        sums[i][j] =
            InRegister(AddProducts<kPairs>(value, weights[j], sums[i][j]));
      }
    }
  }

  // Lane 4 * i + j becomes the total of row `first` + i and column j.
  Vec Totals(int first) const {
    Vec quads[kLanes / 4] = {};
#pragma GCC unroll 4
    for (int i = 0; i < kLanes / 4; ++i) {
      if (first + i < kRows) quads[i] = SumInQuads(sums[first + i]);
    }
    return SumQuads(quads);
  }

  Vec sums[kRows][4] = {};
};

// A group of rows of w is read in slices, so that a slice of x stays in L1.
class Slicing {
 public:
  static constexpr int64_t kGroup = 32;

  Slicing(const FewRows& x, int64_t stride, int64_t element_size, int64_t next)
      : k_(x.width), stride_(stride) {
    const int64_t floats = x.At(x.passes, 0) - x.data;
    const int64_t slices = floats <= 8192 ? 1 : CeilDiv(floats, 6144);
    width_ = RoundUp(CeilDiv(std::max<int64_t>(k_, 1), slices), kPack);
    // A tile of many rows loads nothing while it reduces its sums, so it
    // prefetches further ahead if L1 has room.
    const int64_t elements_ahead =
        PrefetchBytes(x.height > 4 && floats <= 4096 ? 2 : 4) / element_size;
    rows_ahead_ = CeilDiv(elements_ahead, width_);
    ahead_ =
        slices == 1 && stride == k_ ? elements_ahead : rows_ahead_ * stride;
    if (next == 0) return;
    rows_ahead_ = 0;
    ahead_ = next;
  }

  int64_t width() const { return width_; }

  // The prefetch distance, in elements, for the slice at `begin` of a row that
  // has `left` more after it in its group of `rows`.
  int64_t Later(int64_t begin, int64_t rows, int64_t left) const {
    if (rows_ahead_ <= left) return ahead_;
    return ahead_ + (begin + width_ < k_ ? width_ - rows * stride_ : -begin);
  }

 private:
  int64_t k_, stride_, width_, rows_ahead_, ahead_;
};

// Multiplies three or four rows of w at a time. They lie far apart, so that
// each is part of one long run of memory: neighbours are a fifth slower.
template <Format F, int kRows, bool kPairs>
[[gnu::flatten, gnu::noinline]] void DotTiles(const FewRows& x, const Rows<F> w,
                                              int64_t n, Floats out,
                                              int64_t next) {
  constexpr int kColumns = kDotColumns<kRows>;
  constexpr int kVectors = (4 * kRows + kLanes - 1) / kLanes;
  const int64_t last_pass = x.passes - 1;
  const int64_t gap = CeilDiv(n, kColumns);
  const Slicing slicing(x, w.stride(), w.size(), next);
  for (int64_t first = 0; first < gap; first += Slicing::kGroup) {
    const int64_t turns = std::min(Slicing::kGroup, gap - first);
    const auto column = [&](int64_t turn, int64_t j) {
      return std::min(first + turn + j * gap, n - 1);
    };
    alignas(64) float totals[2 * Slicing::kGroup][kVectors * kLanes];
    for (int64_t begin = 0; begin == 0 || begin < x.width;
         begin += slicing.width()) {
      const int64_t width = std::min(slicing.width(), x.width - begin);
      for (int64_t i = 0; i < turns << last_pass; ++i) {
        const int64_t turn = i >> last_pass;
        const int64_t pass = i & last_pass;
        const auto row = [&](int64_t j) {
          return w[column(turn, j)].From(begin);
        };
        DotTile<kRows, kColumns, kPairs> tile;
        // With two passes, each prefetches half, so that memory is never idle.
        tile.template Add<F>(
            x.At(pass, begin), {row(0), row(1), row(2), row(3)}, width,
            slicing.Later(begin, turns, turns - 1 - turn) + pass * width / 2,
            last_pass);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          float* const total = totals[i] + v * kLanes;
          const Vec sums = tile.Totals(v * kLanes / 4);
          Write(total, begin > 0 ? Read<Vec>(total) + sums : sums);
        }
      }
    }
    for (int64_t row = 0; row < x.count; ++row) {
      const int64_t pass = row >= kRows ? 1 : 0;
      for (int64_t turn = 0; turn < turns; ++turn) {
        const float* dots =
            totals[(turn << last_pass) + pass] + 4 * (row - pass * kRows);
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j) out[row][column(turn, j)] = dots[j];
      }
    }
  }
}

template <Format F, bool kPairs>
auto DotTilesOf(int64_t height) {
  return ChooseHeight(height,
                      []<int kRows>() { return &DotTiles<F, kRows, kPairs>; });
}

// out [m, n] = x [m, k] * transpose(w [n, k]). Unless `next` is 0, the rows
// that follow w start that many elements after it, and are prefetched.
template <Format F>
void DotRows(const FewRows& x, const Rows<F>& w, int64_t n, Floats out,
             int64_t next = 0) {
  constexpr bool kMayPair = kHasPairs && F == Format::kBFloat16;
  (x.pairs ? DotTilesOf<F, kMayPair>(x.height)
           : DotTilesOf<F, false>(x.height))(x, w, n, out, next);
}

// Adds kAddedRows rows of b, scaled by x, to each row of the sums. Prefetches
// `later` bytes ahead.
template <Format F, int kAddedRows>
[[gnu::flatten, gnu::noinline]] void AddTile(Floats x, int64_t m,
                                             const Rows<F>& matrix,
                                             int64_t later, int64_t n,
                                             Floats sums) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-*): it stays in registers.
  const Rows<F> b = matrix;
  ForPacks(n, [&](auto at) {
    Pack rows[kAddedRows];
#pragma GCC unroll 8
    for (int j = 0; j < kAddedRows; ++j) {
      b[j].template Prefetch<2>(at, later);
      rows[j] = b[j].Load(at);
    }
    for (int64_t i = 0; i < m; ++i) {
      Pack sum = ReadPack(sums[i] + at.index);
#pragma GCC unroll 8
      for (int j = 0; j < kAddedRows; ++j) sum = Fma(rows[j], x[i][j], sum);
      WritePack(sums[i] + at.index, sum);
    }
  });
}

// sums [m, n] += x [m, k] * b [k, n], where the sums are in whole packs of F.
// `b` has `total` rows, which bounds the prefetching. `next` is as for DotRows.
template <Format F>
void AddRows(Floats x, int64_t m, const Rows<F>& b, int64_t k, int64_t total,
             int64_t n, Floats sums, int64_t next = 0) {
  constexpr int kAddedRows = kRegisters / 4;
  const int64_t distance = n <= 256 ? 32 : kAddedRows;
  int64_t row = 0;
  for (; row + kAddedRows <= k; row += kAddedRows) {
    const int64_t later =
        next != 0 ? next
                  : std::min(distance, total - row - kAddedRows) * b.stride();
    AddTile<F, kAddedRows>({x.data + row, x.stride}, m, b[row],
                           later * b.size(), n, sums);
  }
  for (; row < k; ++row) {
    AddTile<F, 1>({x.data + row, x.stride}, m, b[row], 0, n, sums);
  }
}

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_FEW_ROWS_H_
