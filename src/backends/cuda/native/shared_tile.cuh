// Tiles of 16-bit values in shared memory, and their way from global memory.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_SHARED_TILE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_SHARED_TILE_CUH_

#include <cstdint>

#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {

// Starts a copy to shared memory. If there is nothing to copy, it writes zeros
// and leaves `from` alone.
template <int kBytes>
TREADLE_DEVICE void StartCopy(uint32_t to, const void* from, bool exists) {
#define TREADLE_COPY(cache)                                             \
  asm volatile(                                                         \
      "{ .reg .pred absent; setp.eq.b32 absent, %3, 0; cp.async." cache \
      ".shared.global.L2::128B [%0], [%1], %2, absent; }" ::"r"(to),    \
      "l"(from), "n"(kBytes), "r"(static_cast<int>(exists))             \
      : "memory")
  if constexpr (kBytes == 16) {
    TREADLE_COPY("cg");
  } else {
    TREADLE_COPY("ca");
  }
#undef TREADLE_COPY
}

// The same for 16 bytes that are read only once, and so should leave L2 first.
TREADLE_DEVICE void StartStreamingCopy(uint32_t to, const void* from,
                                       bool exists) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B "
      "[%0], [%1], 16, absent, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(exists)), "l"(policy)
      : "memory");
}

// For this thread's copies. The others see them after a barrier.
TREADLE_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Makes a group of this thread's copies since the last group.
TREADLE_DEVICE void EndCopyGroup() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// For all but the last group.
TREADLE_DEVICE void WaitForOlderCopies() {
  asm volatile("cp.async.wait_group 1;" ::: "memory");
}

// Four matrices of 8 by 8. Lanes 8 i to 8 i + 7 point to the rows of the i-th.
template <bool kTransposed>
TREADLE_DEVICE uint4 LoadMatrices(uint32_t row) {
  uint4 x;
#define TREADLE_LOAD(option)                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option       \
               ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) \
               : "r"(row)                                   \
               : "memory")
  if constexpr (kTransposed) {
    TREADLE_LOAD(".trans");
  } else {
    TREADLE_LOAD("");
  }
#undef TREADLE_LOAD
  return x;
}

// The threads that copy one tile: eight to a row, and 16 rows at a time.
inline constexpr int kCopiers = 4 * kWarp;
inline constexpr int kBlockSide = 16;  // Of an operand of the tensor cores.

// The columns lie in panels of 64. A row's packs are permuted by its number, so
// that the same pack of eight rows covers all banks.
template <int kRows, int kColumns>
class alignas(128) SharedTile {
 public:
  static constexpr int kPanelColumns = 64;
  static constexpr int kPanels = CeilDiv(kColumns, kPanelColumns);

  // Of the packs that this thread copies, in each block of rows and each panel.
  static TREADLE_DEVICE int OwnRow() { return threadIdx.x % kCopiers / 8; }
  static TREADLE_DEVICE int OwnColumn() { return threadIdx.x % 8 * kPack; }

  // Starts to copy this thread's packs of one row. `from` points to the first.
  // Elements of one byte fill half of a pack's place.
  template <typename Element>
  TREADLE_DEVICE void CopyRow(int row_block, const Element* from, bool exists,
                              int width) {
    TREADLE_UNROLLED (panel, kPanels) {
      StartCopy<kPack * sizeof(Element)>(
          SharedAddress(&OwnPack(row_block, panel)),
          from + panel * kPanelColumns,
          exists && OwnColumn() + panel * kPanelColumns < width);
    }
  }

  // The tile is zero beyond `rows` and `width`.
  TREADLE_DEVICE void Copy(const void* first, int64_t stride, int rows,
                           int width) {
    const auto* from =
        static_cast<const uint16_t*>(first) + OwnRow() * stride + OwnColumn();
    TREADLE_UNROLLED (i, kRows / kBlockSide) {
      CopyRow(i, from, OwnRow() + i * kBlockSide < rows, width);
      from += kBlockSide * stride;
    }
  }

  TREADLE_DEVICE uint4& OwnPack(int row_block, int panel) {
    return packs_[panel][row_block * kBlockSide + OwnRow()]
                 [(threadIdx.x ^ OwnRow()) % 8];
  }

  // These give a warp one block of 16 by 16, as an operand of MultiplyBlocks.
  // `own_blocks` is added to `row_block`, and is the part of it that is known
  // only at run time.
  TREADLE_DEVICE uint4 Left(int row_block, int column_block,
                            int own_blocks) const {
    const int lane = threadIdx.x % kWarp;
    return LoadMatrices<false>(Address(own_blocks * kBlockSide + lane % 16,
                                       lane / 16, row_block, column_block));
  }
  TREADLE_DEVICE uint4 Right(int row_block, int column_block) const {
    const int lane = threadIdx.x % kWarp;
    return LoadMatrices<true>(
        Address(lane % 16, lane / 16, row_block, column_block));
  }
  TREADLE_DEVICE uint4 RightTransposed(int row_block, int column_block) const {
    const int lane = threadIdx.x % kWarp;
    return LoadMatrices<false>(Address(lane / 16 * 8 + lane % 8, lane / 8 % 2,
                                       row_block, column_block));
  }

 private:
  // Written so that four registers and constant offsets reach every block.
  TREADLE_DEVICE uint32_t Address(unsigned row, unsigned pack,
                                  unsigned row_block,
                                  unsigned column_block) const {
    const uint32_t own = row * 128 + (pack ^ row) % 8 * 16;
    return SharedAddress(this) + (own ^ column_block % 4 * 32) +
           (column_block / 4 * kRows + row_block * kBlockSide) * 128;
  }

  uint4 packs_[kPanels][kRows][8];
};

// A block's dynamic shared memory.
template <typename Shared>
TREADLE_DEVICE Shared& SharedMemory() {
  extern __shared__ __align__(128) char tile_memory[];
  return *reinterpret_cast<Shared*>(tile_memory);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_SHARED_TILE_CUH_
