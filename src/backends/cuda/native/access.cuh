// Loads and stores rows in packs of eight elements. A kernel is written once,
// over an Access, which says what is known of its operands when it is compiled.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ACCESS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ACCESS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "backends/cuda/native/intrinsics.cuh"
#include "backends/cuda/native/overlap.cuh"
#include "core/rows.h"

namespace treadle::cuda {

inline constexpr int kPack = 8;
inline constexpr DataType kF16 = DataType::kFloat16;
inline constexpr DataType kBF16 = DataType::kBFloat16;
inline constexpr DataType kF32 = DataType::kFloat32;
// Not a dtype: it says that each operand's own is read at run time.
inline constexpr DataType kAnyFloat{-1};

struct Floats {
  float value[kPack];

  TREADLE_DEVICE float& operator[](int i) { return value[i]; }
  TREADLE_DEVICE float operator[](int i) const { return value[i]; }
};

// The 16-bit value in the low or the high half of a word.
TREADLE_DEVICE float WidenHalf(uint32_t word, bool high, DataType dtype) {
  if (dtype == kBF16)
    return __uint_as_float(high ? word & 0xffff0000U : word << 16);
  return __half2float(
      __ushort_as_half(static_cast<uint16_t>(high ? word >> 16 : word)));
}

TREADLE_DEVICE uint32_t NarrowPair(float low, float high, DataType dtype) {
  uint32_t word;
  if (dtype == kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// The value that a tensor of this dtype would hold.
TREADLE_DEVICE float RoundedTo(DataType dtype, float value) {
  return dtype == kF32 ? value
                       : WidenHalf(NarrowPair(value, 0, dtype), false, dtype);
}

TREADLE_DEVICE float LoadFloat(const Vector& tensor, int64_t offset) {
  if (tensor.dtype == kF32)
    return static_cast<const float*>(tensor.data)[offset];
  return WidenHalf(static_cast<const uint16_t*>(tensor.data)[offset], false,
                   tensor.dtype);
}

TREADLE_DEVICE void StoreFloat(const Vector& tensor, int64_t offset,
                               float value) {
  if (tensor.dtype == kF32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(tensor.data)[offset] =
        static_cast<uint16_t>(NarrowPair(value, 0, tensor.dtype));
  }
}

TREADLE_DEVICE int64_t LoadIndex(const Vector& tensor, int64_t offset) {
  if (tensor.dtype == DataType::kInt64)
    return static_cast<const int64_t*>(tensor.data)[offset];
  return static_cast<const int32_t*>(tensor.data)[offset];
}

TREADLE_DEVICE void StoreIndex(const Vector& tensor, int64_t offset,
                               int64_t index) {
  if (tensor.dtype == DataType::kInt64) {
    static_cast<int64_t*>(tensor.data)[offset] = index;
  } else {
    static_cast<int32_t*>(tensor.data)[offset] = static_cast<int32_t>(index);
  }
}

// For results of 16 bits, where the error of about 1e-6 is far inside the
// rounding. It flushes what is below 1e-38 to zero.
TREADLE_DEVICE float FastExp(float x) { return Exp2(x * kLog2E); }

template <bool kFast>
TREADLE_DEVICE float Exp(float x) {
  return kFast ? FastExp(x) : expf(x);
}

TREADLE_DEVICE float NotANumber() { return __uint_as_float(0x7fc00000U); }
TREADLE_DEVICE float MinusInfinity() { return __uint_as_float(0xff800000U); }

// Which eight columns make a thread's pack. Each keeps a warp's accesses
// coalesced.
enum class Layout {
  // Eight neighbours, in rows that are aligned, dense and a whole number of
  // packs.
  kPacks,
  // For such rows of f32, or 16-bit ones aligned to 8 bytes: a warp shares 256
  // columns, and a lane has four
  // neighbours in each half.
  kQuads,
  // For other rows: a warp shares 256 columns, and a lane has every 32nd.
  kSingles,
};

// With kAlignsStores, stores of single columns fill whole sectors. That takes
// more instructions, so only a kernel that memory bounds gains from it.
template <DataType kDtype, Layout kColumns, bool kAlignsStores = false>
struct Access {
  using AligningStores =
      Access<kDtype, kColumns,
             kColumns == Layout::kSingles && kDtype != kAnyFloat>;
  static constexpr Layout kLayout = kColumns;
  static constexpr bool kPacked = kLayout == Layout::kPacks;
  static constexpr bool kQuads = kLayout == Layout::kQuads;
  static constexpr bool kSingles = kLayout == Layout::kSingles;
  static constexpr bool kFixed = kDtype != kAnyFloat;
  static constexpr bool kHalf = kFixed && kDtype != kF32;
  static constexpr bool kGeneral = !kFixed && kSingles;  // Any step and width.
  using Index = std::conditional_t<kGeneral, int64_t, int>;

  // A pack as it lies in memory. A kernel issues all its loads before it
  // converts any to f32, so that their latencies overlap.
  struct Raw {
    uint32_t word[kPacked && kHalf ? kPack / 2 : kPack];
  };

  static TREADLE_HOST_DEVICE int64_t PackCount(int64_t width) {
    return kPacked ? CeilDiv(width, kPack)
                   : CeilDiv(width, kPack * kWarp) * kWarp;
  }

  template <typename I>
  static TREADLE_DEVICE I Column(I pack, int j) {
    if (kPacked) return pack * kPack + j;
    const I lane = pack & (kWarp - 1);
    return (pack - lane) * kPack +
           (kQuads ? 4 * lane + j / 4 * 4 * kWarp + j % 4 : lane + j * kWarp);
  }

  static TREADLE_DEVICE DataType Type(const Vector& row) {
    return kFixed ? kDtype : row.dtype;
  }

  // The row that starts `offset` elements further on.
  static TREADLE_DEVICE Vector At(const Vector& tensor, int64_t offset) {
    return {static_cast<char*>(tensor.data) +
                offset * (Type(tensor) == kF32 ? 4 : 2),
            Type(tensor), kGeneral ? tensor.step : 1};
  }

  template <typename I>
  static TREADLE_DEVICE const void* Address(const Vector& row, I pack) {
    if (kPacked && kHalf) return static_cast<const uint4*>(row.data) + pack;
    return kHalf ? static_cast<const uint16_t*>(row.data) + Column(pack, 0)
                 : row.data;
  }

  // Columns from `width` on read as 0.
  template <typename I>
  static TREADLE_DEVICE Raw Load(const Vector& row, I pack, I width) {
    Raw raw = {};
    const bool wide = Type(row) == kF32;
    if constexpr (kPacked && kHalf) {
      // A predicated load. Under an `if`, the compiler would also move the
      // address arithmetic into the branch, after the wait for earlier kernels.
      asm volatile(
          "{ .reg .pred inside; setp.ne.b32 inside, %5, 0; @inside "
          "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(raw.word[0]), "+r"(raw.word[1]), "+r"(raw.word[2]),
            "+r"(raw.word[3])
          : "l"(Address(row, pack)), "r"(static_cast<int>(pack * kPack < width))
          : "memory");
    } else if constexpr (kPacked) {
      if (pack * kPack >= width) return raw;
      const uint4* from =
          static_cast<const uint4*>(row.data) + (wide ? 2 * pack : pack);
      Unpack(from[0], raw.word);
      if (wide) Unpack(from[1], raw.word + 4);
    } else if constexpr (kQuads) {
      TREADLE_UNROLLED (half, 2) {
        const I column = Column(pack, 4 * half);
        if (column >= width) continue;
        if (wide) {
          Unpack(static_cast<const uint4*>(row.data)[column >> 2],
                 raw.word + 4 * half);
        } else {
          const uint2 pair = static_cast<const uint2*>(row.data)[column >> 2];
          raw.word[4 * half] = pair.x;
          raw.word[4 * half + 1] = pair.y;
        }
      }
    } else if (wide) {
      Gather<uint32_t>(row, pack, width, raw);
    } else {
      Gather<uint16_t>(row, pack, width, raw);
    }
    return raw;
  }

  template <typename I>
  static TREADLE_DEVICE void StoreRaw(const Vector& row, I pack, I width,
                                      const Raw& raw) {
    const bool wide = Type(row) == kF32;
    if constexpr (kPacked) {
      if (pack * kPack >= width) return;
      uint4* to = static_cast<uint4*>(row.data) + (wide ? 2 * pack : pack);
      to[0] = make_uint4(raw.word[0], raw.word[1], raw.word[2], raw.word[3]);
      if constexpr (!kHalf) {
        if (wide) {
          to[1] =
              make_uint4(raw.word[4], raw.word[5], raw.word[6], raw.word[7]);
        }
      }
    } else if constexpr (kQuads) {
      TREADLE_UNROLLED (half, 2) {
        const I column = Column(pack, 4 * half);
        const uint32_t* word = raw.word + 4 * half;
        if (column >= width) continue;
        if (wide) {
          static_cast<uint4*>(row.data)[column >> 2] =
              make_uint4(word[0], word[1], word[2], word[3]);
        } else {
          static_cast<uint2*>(row.data)[column >> 2] =
              make_uint2(word[0], word[1]);
        }
      }
    } else if (wide) {
      Scatter<uint32_t>(row, pack, width, raw.word);
    } else {
      Scatter<uint16_t>(row, pack, width, raw.word);
    }
  }

  static TREADLE_DEVICE Floats Widen(const Raw& raw, const Vector& row) {
    if constexpr (!kHalf) {
      if (Type(row) == kF32) {
        Floats x;
        TREADLE_UNROLLED (j, kPack) x[j] = __uint_as_float(raw.word[j]);
        return x;
      }
    }
    return Type(row) == kBF16 ? WidenHalves(raw, kBF16)
                              : WidenHalves(raw, kF16);
  }

  static TREADLE_DEVICE Raw Narrow(const Floats& x, const Vector& row) {
    if constexpr (!kHalf) {
      if (Type(row) == kF32) {
        Raw raw;
        TREADLE_UNROLLED (j, kPack) raw.word[j] = __float_as_uint(x[j]);
        return raw;
      }
    }
    return Type(row) == kBF16 ? NarrowHalves(x, kBF16) : NarrowHalves(x, kF16);
  }

  static TREADLE_DEVICE Floats Round(const Floats& x, const Vector& row) {
    return Widen(Narrow(x, row), row);
  }

  template <typename I>
  static TREADLE_DEVICE Floats Read(const Vector& row, I pack, I width) {
    return Widen(Load(row, pack, width), row);
  }

  template <typename I>
  static TREADLE_DEVICE void Write(const Vector& row, I pack, I width,
                                   const Floats& x) {
    StoreRaw(row, pack, width, Narrow(x, row));
  }

  // A norm's weight, which may be absent.
  template <typename I>
  static TREADLE_DEVICE Raw LoadWeight(const Vector& weight, I pack, I width) {
    return Load(weight, pack, weight ? width : 0);
  }
  static TREADLE_DEVICE Floats Scale(const Raw& raw, const Vector& weight,
                                     float offset) {
    Floats scale = Widen(raw, weight);
    // Adding -0 changes nothing, not even the sign of a weight of zero.
    const float addend = !weight ? 1 + offset : offset == 0 ? -0.0F : offset;
    TREADLE_UNROLLED (j, kPack) scale[j] += addend;
    return scale;
  }

  // For the layout of single columns.
  template <typename Bits, typename I>
  static TREADLE_DEVICE void Scatter(const Vector& row, I pack, I width,
                                     const uint32_t (&values)[kPack]) {
    const int64_t step = kGeneral ? row.step : 1;
    Bits* to = static_cast<Bits*>(row.data) + Column(pack, 0) * step;
    const int left = ColumnsLeft(pack, width);
    const auto store = [&](int j) {
      to[j * kWarp * step] = static_cast<Bits>(values[j]);
    };
    if (kAlignsStores && left > (kPack - 1) * kWarp) {
      // A lane that lies past the warp's aligned span stores one turn later.
      const unsigned lane = pack & (kWarp - 1);
      const bool is_late =
          reinterpret_cast<uintptr_t>(to - lane) / sizeof(Bits) % kWarp +
              lane >=
          kWarp;
      Bits* const shifted = is_late ? to - kWarp : to;
      if (!is_late) store(0);
      TREADLE_UNROLLED (j, kPack - 1)
        shifted[(j + 1) * kWarp] =
            static_cast<Bits>(is_late ? values[j] : values[j + 1]);
      if (is_late) store(kPack - 1);
    } else if (!kGeneral && left > (kPack - 1) * kWarp) {
      TREADLE_UNROLLED (j, kPack) store(j);
    } else if (left > 0) {
      TREADLE_UNROLLED (j, kPack) {
        if (j * kWarp < left) store(j);
      }
    }
  }

 private:
  template <typename I>
  static TREADLE_DEVICE int ColumnsLeft(I pack, I width) {
    const I left = width - Column(pack, 0);
    return static_cast<int>(sizeof(I) == sizeof(int)
                                ? left
                                : max(min(left, I{kPack * kWarp}), I{0}));
  }

  static TREADLE_DEVICE void Unpack(uint4 quad, uint32_t* word) {
    word[0] = quad.x;
    word[1] = quad.y;
    word[2] = quad.z;
    word[3] = quad.w;
  }

  template <typename Bits, typename I>
  static TREADLE_DEVICE void Gather(const Vector& row, I pack, I width,
                                    Raw& raw) {
    const int64_t step = kGeneral ? row.step : 1;
    const Bits* from =
        static_cast<const Bits*>(row.data) + Column(pack, 0) * step;
    const int left = ColumnsLeft(pack, width);
    TREADLE_UNROLLED (j, kPack) {
      if (j * kWarp < left) raw.word[j] = from[j * kWarp * step];
    }
    // Keeps all eight loads in flight. The compiler would otherwise put each
    // word's first use right after its load, and stall on one load at a time.
    TREADLE_UNROLLED (j, kPack) asm volatile("" : "+r"(raw.word[j]));
  }

  // The word of a Raw that holds its j-th 16-bit value.
  static TREADLE_DEVICE int WordOf(int j) {
    return kPacked ? j / 2 : kQuads ? j / 4 * 4 + j % 4 / 2 : j;
  }

  static TREADLE_DEVICE Floats WidenHalves(const Raw& raw, DataType dtype) {
    Floats x;
    TREADLE_UNROLLED (j, kPack)
      x[j] = WidenHalf(raw.word[WordOf(j)], !kSingles && j % 2 == 1, dtype);
    return x;
  }

  static TREADLE_DEVICE Raw NarrowHalves(const Floats& x, DataType dtype) {
    Raw raw = {};
    TREADLE_UNROLLED (j, kPack / 2) {
      const uint32_t pair = NarrowPair(x[2 * j], x[2 * j + 1], dtype);
      raw.word[WordOf(2 * j)] = pair;
      if constexpr (kSingles) raw.word[2 * j + 1] = pair >> 16;
    }
    return raw;
  }
};

// Eight neighbours in any layout, which A::Widen takes. Columns from `width` on
// read as 0.
template <typename A, typename I>
TREADLE_DEVICE typename A::Raw LoadNeighbours(const Vector& from, I pack,
                                              I width) {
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

using MixedAccess = Access<kAnyFloat, Layout::kPacks>;
using QuadAccess = Access<kAnyFloat, Layout::kQuads>;
using GeneralAccess = Access<kAnyFloat, Layout::kSingles>;

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ACCESS_CUH_
