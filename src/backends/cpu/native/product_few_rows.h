// Products of a few f32 rows with a matrix that is read once from memory.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_FEW_ROWS_H_
#define TREADLE_BACKENDS_CPU_NATIVE_PRODUCT_FEW_ROWS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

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
      AddStored(x, w, at);
      x += kRows * FewRows::Size(kPairs);
    });
  }

  template <Format F, typename At>
  void AddStored(const float* x, const Rows<F>* w, At at) {
    AddPack(x, [&](int j) {
      if constexpr (kPairs) {
        return w[j].LoadBits(at);
      } else {
        return w[j].Load(at);
      }
    });
  }

  // pack_of(j) gives a Pack of column j, or with kPairs its bits.
  template <typename PackOf>
  void AddPack(const float* x, const PackOf& pack_of) {
    AddPacks<1>(x, [&](int j) {
      return [&pack_of, j](int /*pack*/) { return pack_of(j); };
    });
  }

  // Likewise, where packs_of(j) is a function that gives each of kPacks.
  template <int kPacks, typename PacksOf>
  void AddPacks(const float* x, const PacksOf& packs_of) {
    if constexpr (kRegisters == 16) {
      AddByColumns<kPacks>(x, packs_of);
    } else {
#pragma GCC unroll 2
      for (int p = 0; p < kPacks; ++p, x += kRows * FewRows::Size(kPairs)) {
        if constexpr (kPairs) {
          AddByRows(x, [&](int j) { return packs_of(j)(p); });
        } else {
          AddByRows(x, [&](int j) { return packs_of(j)(p).a; });
          AddByRows(x + kLanes, [&](int j) { return packs_of(j)(p).b; });
        }
      }
    }
  }

  // Reads x again for each column, and so needs the fewest registers.
  template <int kPacks, typename PacksOf>
  void AddByColumns(const float* x, const PacksOf& packs_of) {
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const auto pack_at = packs_of(j);
      if (kRows * kPacks > 1)
        asm("" : "+r"(x));  // Stops GCC from holding x and spilling sums.
#pragma GCC unroll 2
      for (int p = 0; p < kPacks; ++p) {
        const Pack weight = pack_at(p);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          const Pack value = ReadPack(x + (p * kRows + i) * kPack);
          sums[i][j] = InRegister(
              Fma(value.b, weight.b, Fma(value.a, weight.a, sums[i][j])));
        }
      }
    }
  }

  // Adds another tile, whose column j is multiplied by factor_of(j).
  template <typename FactorOf>
  void AddScaled(const DotTile& other, const FactorOf& factor_of) {
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const Vec factor = factor_of(j);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i)
        sums[i][j] = Fma(other.sums[i][j], factor, sums[i][j]);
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

  // Stores four totals, times `factor`, in each row of `out`.
  void Store(Floats out, float factor = 1) const {
    float totals[RoundUp(4 * kRows, kLanes)];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; i += kLanes / 4)
      Write(totals + 4L * i, Totals(i) * factor);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kRows; ++i)
      std::memcpy(out[i], totals + 4 * i, 4 * sizeof(float));
  }

  Vec sums[kRows][4] = {};
};

// The most floats of x that stay in L1 while w passes through it.
inline constexpr int64_t kCachedFloats = 8192;

// A group of rows of w is read in slices, so that a slice of x stays in L1.
// Short runs of memory are slower, so that pays only where a tile reads more of
// x than of w.
class Slicing {
 public:
  static constexpr int64_t kGroup = 32;

  Slicing(const FewRows& x, int64_t columns, int64_t stride,
          int64_t element_size, int64_t next)
      : k_(x.width), stride_(stride) {
    const int64_t floats = x.At(x.passes, 0) - x.data;
    const bool is_cached = floats <= kCachedFloats;
    const bool is_light =
        x.passes == 1 &&
        4 * x.height * FewRows::Size(x.pairs) <= columns * kPack * element_size;
    const int64_t slices = is_cached || is_light ? 1 : CeilDiv(floats, 6144);
    width_ = RoundUp(CeilDiv(std::max<int64_t>(k_, 1), slices), kPack);
    // A tile of many rows loads nothing while it reduces its sums, so it
    // prefetches further ahead if L1 has room. Where pairs of x stream through
    // L1 too, a line must not wait long there.
    int64_t bytes_ahead = PrefetchBytes(x.height > 4 && floats <= 4096 ? 2 : 4);
    if (is_light && !is_cached && x.pairs) bytes_ahead /= 2;
    const int64_t elements_ahead = bytes_ahead / element_size;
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
  const Slicing slicing(x, kColumns, w.stride(), w.size(), next);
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
#pragma GCC unroll 8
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

// As DotTiles for one row of x, but reads the rows of w one after another, as
// one run of memory.
template <Format F, bool kPairs>
[[gnu::flatten, gnu::noinline]] void DotOneRun(const FewRows& x,
                                               const Rows<F>& w, int64_t n,
                                               Floats out) {
  // A single sum would wait for its own results.
  constexpr int kChains = kPairs ? 2 : 4;
  const int64_t width = x.width;
  const float* const memory = x.data;
  for (int64_t first = 0; first < n; first += 4) {
    DotTile<1, 4, kPairs> tile;
#pragma GCC unroll 1
    for (int j = 0; j < 4; ++j) {
      const Rows<F> row = w[std::min(first + j, n - 1)];
      DotTile<1, 1, kPairs> chains[kChains];
      const float* values = memory;
      const auto add = [&](int chain, auto at) {
        row.Prefetch(at, PrefetchBytes(1));
        chains[chain].AddStored(values, &row, at);
        values += FewRows::Size(kPairs);
      };
      int64_t k = 0;
      for (; k + kChains * kPack <= width; k += kChains * kPack) {
#pragma GCC unroll 2
        for (int chain = 0; chain < kChains; chain += 2) {
          add(chain, Whole{k + chain * kPack});
          add(chain + 1, Second{k + (chain + 1) * kPack});
        }
      }
      ForPacks(k, width, [&](auto at) { add(0, at); });
      Vec sum = chains[0].sums[0][0];
#pragma GCC unroll 4
      for (int i = 1; i < kChains; ++i) sum += chains[i].sums[0][0];
      tile.sums[0][j] = sum;
    }
    tile.Store({out.data + first, out.stride});
  }
}

// As DotRows, for a matrix that comes from memory. It also writes up to three
// floats after each row of `out`.
template <Format F>
void DotStreamedRows(const FewRows& x, const Rows<F>& w, int64_t n,
                     Floats out) {
  if constexpr (F != Format::kAny && kIsa != Isa::kNeon) {
    constexpr bool kMayPair = kHasPairs && F == Format::kBFloat16;
    if (PrefersOneRun() && x.count == 1 &&
        x.At(1, 0) - x.data <= kCachedFloats && w.stride() == x.width) {
      return (x.pairs ? DotOneRun<F, kMayPair> : DotOneRun<F, false>)(x, w, n,
                                                                      out);
    }
  }
  DotRows(x, w, n, out);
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
