// What the epilogues of Hopper's products share.
//
// The main loop calls an epilogue's Begin() before each item, and once more
// after the last. Among the item's steps it calls DoChore() with each number
// below kChores, and after them Hold(). Only an epilogue that is linear takes
// split tiles and lists.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_HELD_TILE_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_HELD_TILE_CUH_

#include "backends/cuda/hopper/product.cuh"
#include "backends/cuda/native/shared_tile.cuh"

namespace treadle::cuda::hopper {

// A thread's share of a tile is 16 units of eight columns. Unit u is in the
// thread's row UnitRow(u), and among the 32 columns from UnitColumn(u). So two
// units that follow each other fill lines of 128 bytes.
inline constexpr int kTileUnits = 16;
constexpr TREADLE_DEVICE int UnitRow(int unit) { return unit & 2 ? 8 : 0; }
constexpr TREADLE_DEVICE int UnitColumn(int unit) {
  return (unit >> 2) * 64 + (unit & 1) * 32;
}

// Where a thread's units lie in a result. By default it has none.
struct UnitPlaces {
  UnitPlaces() = default;
  TREADLE_DEVICE UnitPlaces(const ListMember& result, const ProductItem& item,
                            int warp, int tile_columns = kTileColumns)
      : row(item.first_row + warp * kWarpRows + FirstRowOfLane()),
        column(item.column * tile_columns + Lane() % 4 * kUnitElements) {
    if (item.steps() == 0) return;
    const int units = min(max((result.columns - column + 31) >> 5, 0), 8);
    has = (row < result.rows ? units : 0) | (row + 8 < result.rows ? units : 0)
                                                << 8;
  }

  TREADLE_DEVICE bool Has(const DenseRows& x, int unit) const {
    return x.data != nullptr &&
           UnitColumn(unit) / 32 < (has >> UnitRow(unit) & 0xff);
  }
  TREADLE_DEVICE uint4* At(const DenseRows& x, int unit) const {
    return reinterpret_cast<uint4*>(
        x.data + (int64_t{row + UnitRow(unit)} * x.stride + column) +
        UnitColumn(unit));
  }
  TREADLE_DEVICE uint4 Load(const DenseRows& x, int unit) const {
    return Has(x, unit) ? __ldcg(At(x, unit)) : uint4{};
  }
  TREADLE_DEVICE void StartLoad(const DenseRows& x, int unit, uint4& to) const {
    StartCopy<sizeof(uint4)>(SharedAddress(&to), At(x, unit), Has(x, unit));
  }
  TREADLE_DEVICE void Store(const DenseRows& x, int unit, uint4 value) const {
    if (Has(x, unit)) *At(x, unit) = value;
  }

  int row = 0, column = 0;
  int has = 0;  // A byte for each of the two rows, with its number of units.
};

TREADLE_DEVICE void CommitInputs() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}
TREADLE_DEVICE void WaitForOldestInputs() {
  asm volatile("cp.async.wait_group %0;" ::"n"(InputQueue::kDepth - 1)
               : "memory");
}

template <DataType kDtype>
TREADLE_DEVICE Floats WidenUnit(uint4 unit) {
  return Access<kDtype, Layout::kPacks>::Widen(
      {{unit.x, unit.y, unit.z, unit.w}}, {});
}

// Rounds value_of(i) for each of a unit's columns.
template <DataType kDtype, typename ValueOf>
TREADLE_DEVICE uint4 NarrowUnit(ValueOf value_of) {
  Floats values;
  TREADLE_UNROLLED (i, kPack) values[i] = value_of(i);
  const auto raw = Access<kDtype, Layout::kPacks>::Narrow(values, {});
  return {raw.word[0], raw.word[1], raw.word[2], raw.word[3]};
}

// A finished tile in 16 bits, and where it and the next one belong.
template <DataType kDtype>
class HeldTile {
 public:
  TREADLE_DEVICE void Hold(const Sums<kTileColumns>& sums) {
    HoldPairs([&](int i, uint32_t) {
      return NarrowPair(sums[i], sums[i + 1], kDtype);
    });
  }

 protected:
  // Replaces each word by pair(its first sum's index, the word).
  template <typename Pair>
  TREADLE_DEVICE void HoldPairs(Pair pair) {
    held_ = next_;
    TREADLE_UNROLLED (unit, kTileUnits) {
      const int first = UnitColumn(unit) / 2 + UnitRow(unit) / 4;
      uint4& w = words_[unit];
      w = {pair(first, w.x), pair(first + 4, w.y), pair(first + 8, w.z),
           pair(first + 12, w.w)};
      // Or the compiler would round after a branch, and spill the sums.
      asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w));
    }
  }

  TREADLE_DEVICE uint4 Unit(int unit) const { return TradeUnits(words_[unit]); }

  uint4 words_[kTileUnits] = {};  // As the sums lay.
  UnitPlaces held_, next_;
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_HELD_TILE_CUH_
