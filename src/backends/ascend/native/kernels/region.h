// Arithmetic on f32 tiles in the vector buffer.
//
// PTO fixes a tile's pitch in its type. Element-wise work therefore sees a tile
// as one flat row, padding included, and only the work along rows and columns
// is compiled once for each pitch. Padding holds anything, and is never summed
// or stored.
//
// The build defines TREADLE_PTO_8_5 for the headers of CANN 8.5, which have
// fewer instructions. They serve the 910 alone.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_REGION_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_REGION_H_

#include <cstddef>
#include <cstdint>
// PTO needs the two headers above.
#include <pto/pto-inst.hpp>

#include "backends/ascend/native/kernels/args.h"

// The tests put checked instructions in place of PTO's.
#ifndef TREADLE_TILE_ISA
#define TREADLE_TILE_ISA ::pto
#endif

namespace treadle::ascend::native {

namespace isa = TREADLE_TILE_ISA;

// A byte offset in the vector buffer, and a multiple of 32.
using Buffer = int32_t;

template <typename T, int kRows, int kColumns,
          pto::BLayout kLayout = pto::BLayout::RowMajor>
using TileOf = isa::Tile<pto::TileType::Vec, T, kRows, kColumns, kLayout,
                         pto::DYNAMIC, pto::DYNAMIC>;

template <typename T>
using FlatTile = TileOf<T, 1, kMaxTileElements>;

// In CANN 8.5, a unary instruction writes the whole of a tile whose type has
// one row, however few of its columns are valid.
#ifdef TREADLE_PTO_8_5
using UnaryTile = TileOf<float, 2, kMaxTileElements>;
#else
using UnaryTile = FlatTile<float>;
#endif

// A column tile must fill 32 bytes, and have as many rows as its partner.
template <int kPitch>
inline constexpr int kStaticRows =
    kMaxTileElements / kPitch < 8 ? 8 : kMaxTileElements / kPitch;

template <typename Tile>
AICORE inline Tile TileAt(Buffer buffer, int rows, int columns) {
  Tile tile(rows, columns);
  isa::TASSIGN(tile, buffer);
  return tile;
}

template <typename T>
AICORE inline T Min(T a, T b) {
  return a < b ? a : b;
}

// The 910 overlaps vector instructions, even those that depend on each other.
// The 950 keeps their order, and has no such barrier.
AICORE inline void VectorBarrier() {
#ifndef PTO_NPU_ARCH_A5
  pipe_barrier(PIPE_V);
#endif
}

#define TREADLE_UNARY(name, instruction)         \
  AICORE void name(Buffer out, Buffer a) const { \
    auto to = TileAt<UnaryTile>(out, 1, span()); \
    auto from = TileAt<UnaryTile>(a, 1, span()); \
    isa::instruction(to, from);                  \
    VectorBarrier();                             \
  }
#define TREADLE_WITH_SCALAR(name, instruction)            \
  AICORE void name(Buffer out, Buffer a, float b) const { \
    auto to = Flat(out), from = Flat(a);                  \
    isa::instruction(to, from, b);                        \
    VectorBarrier();                                      \
  }
#define TREADLE_BINARY(name, instruction)                  \
  AICORE void name(Buffer out, Buffer a, Buffer b) const { \
    auto to = Flat(out), left = Flat(a), right = Flat(b);  \
    isa::instruction(to, left, right);                     \
    VectorBarrier();                                       \
  }

// The shape that a step of a kernel works on. A result may replace an operand.
class Region {
 public:
  AICORE Region(int rows, int columns, int pitch)
      : rows_(rows), columns_(columns), pitch_(pitch) {}
  // One row, for element-wise work alone.
  AICORE explicit Region(int count) : Region(1, count, count) {}

  AICORE int rows() const { return rows_; }
  AICORE int columns() const { return columns_; }
  AICORE int pitch() const { return pitch_; }
  // From the first element to the last, padding included.
  AICORE int span() const { return (rows_ - 1) * pitch_ + columns_; }
  AICORE Buffer RowOf(Buffer tile, int row) const {
    return tile + row * pitch_ * 4;
  }

  TREADLE_UNARY(Abs, TABS)
  TREADLE_UNARY(Exp, TEXP)
  TREADLE_UNARY(Sqrt, TSQRT)
  TREADLE_WITH_SCALAR(Shift, TADDS)
  TREADLE_WITH_SCALAR(Scale, TMULS)
  TREADLE_WITH_SCALAR(AtMost, TMINS)
  TREADLE_BINARY(Add, TADD)
  TREADLE_BINARY(Sub, TSUB)
  TREADLE_BINARY(Mul, TMUL)
  TREADLE_BINARY(Div, TDIV)
  TREADLE_BINARY(Max, TMAX)

#ifdef TREADLE_PTO_8_5
  AICORE void AtLeast(Buffer out, Buffer a, float b) const {
    Scale(out, a, -1);
    AtMost(out, out, -b);
    Scale(out, out, -1);
  }
#else
  TREADLE_WITH_SCALAR(AtLeast, TMAXS)
#endif

  AICORE void Fill(Buffer out, float value) const {
    auto to = Flat(out);
    isa::TEXPANDS(to, value);
    VectorBarrier();
  }

  AICORE void Affine(Buffer out, Buffer a, float factor, float term) const {
    Scale(out, a, factor);
    Shift(out, out, term);
  }

  // `out` must not be `a`. The 910's own reciprocal is only an estimate.
  AICORE void Invert(Buffer out, Buffer a) const {
    Fill(out, 1);
    Div(out, out, a);
  }

  // From and to a tile of another dtype but of the same pitch, in elements.
  AICORE void Widen(Buffer out, Buffer a, int32_t dtype) const {
    if (dtype == TREADLE_FLOAT32) return Scale(out, a, 1);
    if (dtype == TREADLE_FLOAT16) return Convert<float, half>(out, a);
    Convert<float, bfloat16_t>(out, a);
  }
  AICORE void Narrow(Buffer out, Buffer a, int32_t dtype) const {
    if (dtype == TREADLE_FLOAT32) return Scale(out, a, 1);
    if (dtype == TREADLE_FLOAT16) return Convert<half, float>(out, a);
    Convert<bfloat16_t, float>(out, a);
  }

  AICORE void Round(Buffer tile, int32_t dtype, Buffer scratch) const {
    if (dtype == TREADLE_FLOAT32) return;
    Narrow(scratch, tile, dtype);
    Widen(tile, scratch, dtype);
  }

  // out = a wherever a and b differ. It overwrites b, and all four buffers
  // differ. It works on the bits as integers, since a float times 0 may be NaN
  // and PTO's own selection varies between versions of CANN.
  AICORE void TakeWhereBitsDiffer(Buffer out, Buffer a, Buffer b,
                                  Buffer scratch) const {
    auto result = Flat<int32_t>(out), taken = Flat<int32_t>(a);
    auto weight = Flat<int32_t>(b), spare = Flat<int32_t>(scratch);
    isa::TSUB(weight, weight, taken);
    VectorBarrier();
    MarkNonzero(b, scratch);
    // out - out * weight + a * weight, none of whose steps can overflow.
    isa::TMUL(spare, result, weight);
    VectorBarrier();
    isa::TSUB(result, result, spare);
    isa::TMUL(weight, taken, weight);
    VectorBarrier();
    isa::TADD(result, result, weight);
    VectorBarrier();
  }

  // Makes `tile` 0 wherever a is above a bound that is not negative, even if it
  // was NaN. A NaN in `a` is above nothing. It overwrites a, and all three
  // buffers differ. Positive floats have the order of their bits.
  AICORE void ClearWhereAbove(Buffer tile, Buffer a, int32_t bound_bits,
                              Buffer scratch) const {
    constexpr int32_t kInfinityBits = 0x7f800000;
    auto result = Flat<int32_t>(tile), bits = Flat<int32_t>(a);
    auto clamped = Flat<int32_t>(scratch);
    // Only the bits of a number above the bound survive this clamp.
    isa::TEXPANDS(clamped, bound_bits + 1);
    VectorBarrier();
    isa::TMAX(clamped, clamped, bits);
    VectorBarrier();
    isa::TMINS(clamped, clamped, kInfinityBits);
    VectorBarrier();
    isa::TSUB(bits, bits, clamped);
    VectorBarrier();
    MarkNonzero(a, scratch);
    isa::TMUL(result, result, bits);
    VectorBarrier();
  }

  AICORE void ShiftIntegers(Buffer out, Buffer a, int32_t b) const {
    auto to = Flat<int32_t>(out), from = Flat<int32_t>(a);
    isa::TADDS(to, from, b);
    VectorBarrier();
  }

  // out[i] = a[indices[i]], where i counts padding too. All four buffers
  // differ.
  AICORE void Gather(Buffer out, Buffer a, int a_count, Buffer indices,
                     [[maybe_unused]] Buffer scratch) const {
    auto to = Flat(out), from = TileAt<FlatTile<float>>(a, 1, a_count);
    auto picks = Flat<int32_t>(indices);
#ifdef TREADLE_PTO_8_5
    isa::TGATHER(to, from, picks);
#else
    auto spare = Flat<int32_t>(scratch);
    isa::TGATHER(to, from, picks, spare);
#endif
    VectorBarrier();
  }

  // A column holds one value for each row, without gaps.
  AICORE void RowSums(Buffer column, Buffer tile, Buffer scratch) const {
    Apply(Planar::kRowSums, tile, column, scratch);
  }
  AICORE void RowMaxima(Buffer column, Buffer tile, Buffer scratch) const {
    Apply(Planar::kRowMaxima, tile, column, scratch);
  }
  AICORE void MulByColumn(Buffer tile, Buffer column) const {
    Apply(Planar::kMulByColumn, tile, column, tile);
  }
  AICORE void SubColumn(Buffer tile, Buffer column) const {
    Apply(Planar::kSubColumn, tile, column, tile);
  }
  AICORE void MulByRow(Buffer tile, Buffer row) const {
#ifdef TREADLE_PTO_8_5
    for (int i = 0; i < rows_; ++i) {
      Region(columns_).Mul(RowOf(tile, i), RowOf(tile, i), row);
    }
#else
    Apply(Planar::kMulByRow, tile, row, tile);
#endif
  }
  AICORE void AddRowsTo(Buffer row, Buffer tile) const {
    for (int i = 0; i < rows_; ++i) {
      Region(columns_).Add(row, row, RowOf(tile, i));
    }
  }

 private:
  enum class Planar {
    kRowSums,
    kRowMaxima,
    kMulByColumn,
    kSubColumn,
    kMulByRow
  };

  // Turns each integer into 0 if it is 0, and otherwise into 1.
  AICORE void MarkNonzero(Buffer integers, Buffer scratch) const {
    auto marks = Flat<int32_t>(integers), spare = Flat<int32_t>(scratch);
    isa::TEXPANDS(spare, -1);
    isa::TMINS(marks, marks, 1);
    VectorBarrier();
    isa::TMAX(marks, marks, spare);
    VectorBarrier();
    isa::TMUL(marks, marks, marks);
    VectorBarrier();
  }

  template <typename T = float>
  AICORE FlatTile<T> Flat(Buffer buffer) const {
    return TileAt<FlatTile<T>>(buffer, 1, span());
  }

  // An overflow must give infinity. The 950 needs SaturationMode::OFF for that.
  // The 910 ignores it between floats, and follows aclrtSetDeviceSatMode.
  template <typename To, typename From>
  AICORE void Convert(Buffer out, Buffer a) const {
    auto to = Flat<To>(out);
    auto from = Flat<From>(a);
    constexpr auto kRounding = sizeof(To) < sizeof(From)
                                   ? pto::RoundMode::CAST_RINT
                                   : pto::RoundMode::CAST_NONE;
#ifdef TREADLE_PTO_8_5
    isa::TCVT(to, from, kRounding);
#else
    isa::TCVT(to, from, kRounding, pto::SaturationMode::OFF);
#endif
    VectorBarrier();
  }

  // `out` is the scratch tile of a reduction, and the result of the others.
  template <int kPitch = kMinPitch>
  AICORE void Apply(Planar operation, Buffer in, Buffer vector,
                    Buffer out) const {
    if constexpr (kPitch < kMaxPitch) {
      if (pitch_ > kPitch) return Apply<2 * kPitch>(operation, in, vector, out);
    }
    constexpr int kRows = kStaticRows<kPitch>;
    using Tile = TileOf<float, kRows, kPitch>;
    using Column = TileOf<float, kRows, 1, pto::BLayout::ColMajor>;
    auto from = TileAt<Tile>(in, rows_, columns_);
    auto to = TileAt<Tile>(out, rows_, columns_);
    auto column = TileAt<Column>(vector, rows_, 1);
    if (operation == Planar::kRowSums) isa::TROWSUM(column, from, to);
    if (operation == Planar::kRowMaxima) isa::TROWMAX(column, from, to);
    if (operation == Planar::kMulByColumn) isa::TROWEXPANDMUL(to, from, column);
    if (operation == Planar::kSubColumn) isa::TROWEXPANDSUB(to, from, column);
#ifndef TREADLE_PTO_8_5
    auto row = TileAt<Tile>(vector, 1, columns_);
    if (operation == Planar::kMulByRow) isa::TCOLEXPANDMUL(to, from, row);
#endif
    VectorBarrier();
  }

  int rows_, columns_, pitch_;
};

#undef TREADLE_UNARY
#undef TREADLE_WITH_SCALAR
#undef TREADLE_BINARY

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_REGION_H_
