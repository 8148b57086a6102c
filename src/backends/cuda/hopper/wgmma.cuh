// A warpgroup's products on the tensor cores, and the layouts that they use.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_WGMMA_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_WGMMA_CUH_

#include <cstdint>

#include "backends/cuda/hopper/pipeline.cuh"
#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/native/float8.cuh"

namespace treadle::cuda::hopper {

inline constexpr int kGroupRows = kGroupWarps * kWarpRows;
inline constexpr int kRowBytes = 2 * kPanelColumns;
inline constexpr int kInnerStep = 16;  // The inner extent of one instruction.

// 16-bit values in shared memory, as panels of 64 columns. A row's eight
// 16-byte units are swizzled: unit u lies at u ^ (row % 8).
template <int kRowCount, int kColumnCount>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  // The row is a multiple of 8, and the column one of 16.
  TREADLE_DEVICE uint32_t Address(int row = 0, int column = 0) const {
    return SharedAddress(this) + column / kPanelColumns * kPanelBytes +
           row * kRowBytes + column % kPanelColumns * 2;
  }

  uint16_t values[kRows * kColumns];
};

// f32 sums of 64 rows, in a warpgroup's registers. Warp w has 16 rows from
// 16 w. Of each 8 columns, lane 4 r + c has 2 c and 2 c + 1, first in the
// warp's row r and then in row r + 8.
template <int kColumns>
struct Sums {
  static constexpr int kCount = kColumns / 2;

  // Which of the thread's two rows holds entry i.
  static constexpr TREADLE_DEVICE int RowOf(int i) { return i / 2 % 2; }
  // Its column, counted from the thread's first.
  static constexpr TREADLE_DEVICE int ColumnOf(int i) {
    return i / 4 * 8 + i % 2;
  }

  TREADLE_DEVICE float& operator[](int i) { return values[i]; }
  TREADLE_DEVICE float operator[](int i) const { return values[i]; }

  // The compiler does not know that a product writes its sums later. This
  // keeps it from moving their uses across the wait for that.
  TREADLE_DEVICE void Pin() {
    TREADLE_UNROLLED (i, kCount) asm volatile("" : "+f"(values[i])::"memory");
  }

  // In global memory for other blocks, each lane's four among the warp's 128.
  // `own` is where this lane has its first.
  TREADLE_DEVICE void StoreTo(float4* own) const {
    TREADLE_UNROLLED (i, kCount / 4) {
      const float* x = values + 4 * i;
      __stcg(own + i * kWarp, {x[0], x[1], x[2], x[3]});
    }
  }
  TREADLE_DEVICE void AddFrom(const float4* own) {
    TREADLE_UNROLLED (i, kCount / 4) {
      const float4 four = __ldcg(own + i * kWarp);
      values[4 * i] += four.x;
      values[4 * i + 1] += four.y;
      values[4 * i + 2] += four.z;
      values[4 * i + 3] += four.w;
    }
  }

  float values[kCount];
};

// This thread's first row among its warp's 16, and its first column.
TREADLE_DEVICE int FirstRowOfLane() { return Lane() / 4; }
TREADLE_DEVICE int FirstColumnOfLane() { return Lane() % 4 * 2; }

// Four matrices of 8 by 8. Lanes 8 i to 8 i + 7 point to the rows of the i-th.
template <bool kTransposed = false>
TREADLE_DEVICE void StoreMatrices(uint32_t row, uint4 words) {
#define TREADLE_STORE(option)                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" option                 \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),      \
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) \
               : "memory")
  if constexpr (kTransposed) {
    TREADLE_STORE(".trans");
  } else {
    TREADLE_STORE("");
  }
#undef TREADLE_STORE
}

// The same layout in 16 bits, two to a word. It can be a product's left side.
template <int kColumns>
struct Fragments {
  static constexpr int kCount = kColumns / 4;

  template <DataType kDtype>
  TREADLE_DEVICE void Narrow(const Sums<kColumns>& sums) {
    TREADLE_UNROLLED (i, kCount)
      words[i] = NarrowPair(sums[2 * i], sums[2 * i + 1], kDtype);
  }

  TREADLE_DEVICE void Pin() {
    TREADLE_UNROLLED (i, kCount) asm volatile("" : "+r"(words[i])::"memory");
  }

  // These move the warp's 16 rows, which start at `row` of the tile.
  template <typename Tile>
  TREADLE_DEVICE void Load(const Tile& tile, int row) {
    TREADLE_UNROLLED (i, kCount / 4) {
      uint32_t* w = words + 4 * i;
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
          : "r"(LaneAddress(tile, row, i))
          : "memory");
    }
  }
  template <typename Tile>
  TREADLE_DEVICE void Store(Tile& tile, int row) const {
    TREADLE_UNROLLED (i, kCount / 4) {
      const uint32_t* w = words + 4 * i;
      StoreMatrices(LaneAddress(tile, row, i), {w[0], w[1], w[2], w[3]});
    }
  }

  uint32_t words[kCount];

 private:
  // The unit that this lane names, of the 16 columns from 16 * block.
  template <typename Tile>
  static TREADLE_DEVICE uint32_t LaneAddress(const Tile& tile, int row,
                                             int block) {
    const int unit = (Lane() / 16 ^ Lane() % 8) ^ block % 4 * 2;
    return tile.Address(row, block / 4 * kPanelColumns) +
           Lane() % 16 * kRowBytes + unit * 16;
  }
};

// Part of a shared tile as one side of a product. The inner axis runs along
// the tile's rows, or down its columns if kTransposed.
template <typename Tile, bool kTransposed>
struct SharedOperand {
  static constexpr int kIsTransposed = kTransposed ? 1 : 0;

  // The matrix descriptor of the operand from these inner and outer indices.
  TREADLE_DEVICE uint64_t Descriptor(int inner, int outer) const {
    const int row = kTransposed ? inner : outer;
    const int column = kTransposed ? outer : inner;
    const int offset = column / kPanelColumns * Tile::kPanelBytes +
                       row * kRowBytes + column % kPanelColumns * 2;
    // Distances are in units of 16 bytes.
    constexpr uint32_t kBetweenPanels = Tile::kPanelBytes / 16;
    constexpr uint32_t kBetweenEightRows = 8 * kRowBytes / 16;
    constexpr uint32_t kSwizzle128 = 1U << 30;
    return uint64_t{kSwizzle128 | kBetweenEightRows} << 32 |
           (start + (kBetweenPanels << 16) + offset / 16);
  }

  // Without its first `inner` indices, which lie within one panel.
  TREADLE_DEVICE SharedOperand From(int inner) const {
    return {start + inner * (kTransposed ? kRowBytes : 2) / 16};
  }

  uint32_t start;  // In units of 16 bytes.
};

// The compiler would hoist every descriptor out of the loop, and run out of
// registers.
TREADLE_DEVICE uint32_t StartOfOperand(uint32_t address) {
  uint32_t start = address % (1 << 18) / 16;
  asm volatile("" : "+r"(start));
  return start;
}

template <typename Tile>
TREADLE_DEVICE SharedOperand<Tile, false> RowsOf(const Tile& tile,
                                                 int first = 0) {
  return {StartOfOperand(tile.Address() + first * kRowBytes)};
}
template <typename Tile>
TREADLE_DEVICE SharedOperand<Tile, true> ColumnsOf(const Tile& tile,
                                                   int first_panel = 0) {
  return {StartOfOperand(tile.Address() + first_panel * Tile::kPanelBytes)};
}

// clang-format off
#define TREADLE_SUMS_N8(s) "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
#define TREADLE_SUMS_N16(s) TREADLE_SUMS_N8(s), TREADLE_SUMS_N8((s + 4))
#define TREADLE_SUMS_N32(s) TREADLE_SUMS_N16(s), TREADLE_SUMS_N16((s + 8))
#define TREADLE_SUMS_N48(s) TREADLE_SUMS_N32(s), TREADLE_SUMS_N16((s + 16))
#define TREADLE_SUMS_N64(s) TREADLE_SUMS_N32(s), TREADLE_SUMS_N32((s + 16))
#define TREADLE_SUMS_N96(s) TREADLE_SUMS_N64(s), TREADLE_SUMS_N32((s + 32))
#define TREADLE_SUMS_N128(s) TREADLE_SUMS_N64(s), TREADLE_SUMS_N64((s + 32))
#define TREADLE_SUMS_N256(s) TREADLE_SUMS_N128(s), TREADLE_SUMS_N128((s + 64))
#define TREADLE_NAMES_N8 "%0, %1, %2, %3"
#define TREADLE_NAMES_N16 TREADLE_NAMES_N8 ", %4, %5, %6, %7"
#define TREADLE_NAMES_N32 TREADLE_NAMES_N16                               \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TREADLE_NAMES_N48 TREADLE_NAMES_N32                               \
  ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TREADLE_NAMES_N64 TREADLE_NAMES_N48                               \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TREADLE_NAMES_N96 TREADLE_NAMES_N64                               \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, "   \
  "%45, %46, %47"
#define TREADLE_NAMES_N128 TREADLE_NAMES_N96                              \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, "   \
  "%61, %62, %63"
#define TREADLE_NAMES_N256 TREADLE_NAMES_N128                             \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, "   \
  "%77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, "     \
  "%90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102,"   \
  " %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "   \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, "    \
  "%125, %126, %127"
// `flag` names the first input, and `sides` the others, which follow it.
#define TREADLE_WGMMA_OF(k, type, n, flag, sides, ...)                    \
  asm volatile(                                                           \
      "{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0;\n"               \
      "wgmma.mma_async.sync.aligned.m64n" #n k ".f32." type "." type      \
      " {" TREADLE_NAMES_N##n "}, " sides "; }"                           \
      : TREADLE_SUMS_N##n(sums) : "r"(adds ? 1 : 0), __VA_ARGS__)
#define TREADLE_WGMMA(...)                                                \
  if constexpr (kDtype == kBF16) {                                        \
    TREADLE_WGMMA_OF("k16", "bf16", __VA_ARGS__);                         \
  } else {                                                                \
    TREADLE_WGMMA_OF("k16", "f16", __VA_ARGS__);                          \
  }
// clang-format on

// One instruction, for 16 inner indices and kColumns columns from `column`. In
// FP8 an inner index stands for two values, and nothing is transposed.
template <DataType kDtype, int kColumns, typename Tile, bool kTransposed,
          typename Right>
TREADLE_DEVICE void MultiplyStep(float* sums,
                                 SharedOperand<Tile, kTransposed> left,
                                 Right right, int inner, int column,
                                 bool adds) {
  const uint64_t a = left.Descriptor(inner, 0);
  const uint64_t b = right.Descriptor(inner, column);
  if constexpr (kDtype == kFloat8) {
    static_assert(kColumns == 128);
    TREADLE_WGMMA_OF("k32", "e4m3", 128, "%64", "%65, %66, adds, 1, 1", "l"(a),
                     "l"(b));
  } else if constexpr (kColumns == 16) {
    TREADLE_WGMMA(16, "%8", "%9, %10, adds, 1, 1, %11, %12", "l"(a), "l"(b),
                  "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 32) {
    TREADLE_WGMMA(32, "%16", "%17, %18, adds, 1, 1, %19, %20", "l"(a), "l"(b),
                  "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 48) {
    TREADLE_WGMMA(48, "%24", "%25, %26, adds, 1, 1, %27, %28", "l"(a), "l"(b),
                  "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 64) {
    TREADLE_WGMMA(64, "%32", "%33, %34, adds, 1, 1, %35, %36", "l"(a), "l"(b),
                  "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 96) {
    TREADLE_WGMMA(96, "%48", "%49, %50, adds, 1, 1, %51, %52", "l"(a), "l"(b),
                  "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 128) {
    TREADLE_WGMMA(128, "%64", "%65, %66, adds, 1, 1, %67, %68", "l"(a), "l"(b),
                  "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  } else {
    TREADLE_WGMMA(256, "%128", "%129, %130, adds, 1, 1, %131, %132", "l"(a),
                  "l"(b), "n"(kTransposed ? 1 : 0), "n"(Right::kIsTransposed))
  }
}

template <DataType kDtype, int kColumns, int kInner, typename Right>
TREADLE_DEVICE void MultiplyStep(float* sums, const Fragments<kInner>& left,
                                 Right right, int inner, int column,
                                 bool adds) {
  const uint32_t* a = left.words + inner / 4;
  const uint64_t b = right.Descriptor(inner, column);
  if constexpr (kColumns == 8) {
    TREADLE_WGMMA(8, "%4", "{%5, %6, %7, %8}, %9, adds, 1, 1, %10", "r"(a[0]),
                  "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 16) {
    TREADLE_WGMMA(16, "%8", "{%9, %10, %11, %12}, %13, adds, 1, 1, %14",
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 32) {
    TREADLE_WGMMA(32, "%16", "{%17, %18, %19, %20}, %21, adds, 1, 1, %22",
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 64) {
    TREADLE_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, adds, 1, 1, %38",
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(Right::kIsTransposed))
  } else if constexpr (kColumns == 128) {
    TREADLE_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, adds, 1, 1, %70",
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(Right::kIsTransposed))
  } else {
    TREADLE_WGMMA(256, "%128",
                  "{%129, %130, %131, %132}, %133, adds, 1, 1, %134", "r"(a[0]),
                  "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
                  "n"(Right::kIsTransposed))
  }
}

#undef TREADLE_WGMMA
#undef TREADLE_WGMMA_OF
#undef TREADLE_NAMES_N256
#undef TREADLE_NAMES_N128
#undef TREADLE_NAMES_N96
#undef TREADLE_NAMES_N64
#undef TREADLE_NAMES_N48
#undef TREADLE_NAMES_N32
#undef TREADLE_NAMES_N16
#undef TREADLE_NAMES_N8
#undef TREADLE_SUMS_N256
#undef TREADLE_SUMS_N128
#undef TREADLE_SUMS_N96
#undef TREADLE_SUMS_N64
#undef TREADLE_SUMS_N48
#undef TREADLE_SUMS_N32
#undef TREADLE_SUMS_N16
#undef TREADLE_SUMS_N8

// What `steps` starts is one product to WaitForProducts().
template <typename Steps>
TREADLE_DEVICE void StartProducts(Steps steps) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  steps();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts sums = left * right over kInner indices, or sums += if `adds`. The
// sums and the left side's registers must be left alone until it has ended.
template <DataType kDtype, int kInner, int kColumns, typename Left,
          typename Right>
TREADLE_DEVICE void StartProduct(Sums<kColumns>& sums, const Left& left,
                                 Right right, bool adds = false) {
  constexpr int kAtOnce = kColumns == 192 ? 64 : kColumns;
  StartProducts([&] {
    TREADLE_UNROLLED (step, kInner / kInnerStep) {
      TREADLE_UNROLLED (part, kColumns / kAtOnce) {
        MultiplyStep<kDtype, kAtOnce>(sums.values + part * kAtOnce / 2, left,
                                      right, step * kInnerStep, part * kAtOnce,
                                      adds || step > 0);
      }
    }
  });
}

// Waits for all products but the latest kPending. Name the registers of those
// that end.
template <int kPending, typename... Operands>
TREADLE_DEVICE void WaitForProducts(Operands&... operands) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (operands.Pin(), ...);
}

// ptxas moves a wait for products ahead of the arithmetic that was to overlap
// them, but not ahead of a branch. This is a branch that seems to depend on
// that arithmetic's `result`, which is never negative. The ring's `use` must be
// full.
template <int kStages>
TREADLE_DEVICE void KeepWaitBelow(float result, Ring<kStages>& ring,
                                  uint32_t use) {
  ring.Full(use).Wait(use / kStages + (result < 0 ? 1 : 0));
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_WGMMA_CUH_
