// Moves tiles between global and shared memory with the copy engine. Rows past
// the end of a sequence are read as zeros, and are not written.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_COPY_CUH_
#define TREADLE_BACKENDS_CUDA_HOPPER_COPY_CUH_

#include <cstdint>

#include "backends/cuda/hopper/head_map.h"
#include "backends/cuda/hopper/wgmma.cuh"

namespace treadle::cuda::hopper {

// What L2 is told of a tile. These are createpolicy's values.
enum class Reuse : uint64_t {
  kLikely = uint64_t{0x10} << 56,
  kNone = uint64_t{0x12F} << 52,
};

TREADLE_DEVICE int TokenCoordinate(HeadPlace place, int token) {
  return kTokenAxis - place.end_token + token;
}

TREADLE_DEVICE void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
template <typename... Maps>
TREADLE_DEVICE void PrefetchMaps(const Maps&... maps) {
  (PrefetchMap(maps.map), ...);
}

// One thread calls this, which is one arrival at the barrier.
template <typename Tile>
TREADLE_DEVICE void StartLoad(Tile& tile, const HeadMap& map, HeadPlace place,
                              int token, Barrier& barrier,
                              Reuse reuse = Reuse::kLikely, int panel = 0) {
  barrier.ArriveExpecting(sizeof(Tile));
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::"
      "bytes.L2::cache_hint [%0], [%1, {0, %2, %7, %3, %4}], [%5], %6;" ::"r"(
          tile.Address()),
      "l"(&map.map), "r"(TokenCoordinate(place, token)), "r"(place.end_unit),
      "r"(kTokenAxis), "r"(barrier.address()),
      "l"(static_cast<uint64_t>(reuse)), "r"(panel)
      : "memory");
}

// The same for an object that is aligned to 16 bytes.
template <typename T>
TREADLE_DEVICE void StartLoad(T& to, const T& from, Barrier& barrier) {
  barrier.ArriveExpecting(sizeof(T));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(SharedAddress(&to)),
      "l"(&from), "n"(sizeof(T)), "r"(barrier.address())
      : "memory");
}

TREADLE_DEVICE void StartStore(uint32_t from, const HeadMap& map,
                               HeadPlace place, int token, int panel) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {0, %1, %2, %3, %4}], [%5], %6;" ::"l"(&map.map),
      "r"(TokenCoordinate(place, token)), "r"(panel), "r"(place.end_unit),
      "r"(kTokenAxis), "r"(from), "l"(static_cast<uint64_t>(Reuse::kLikely))
      : "memory");
}

TREADLE_DEVICE void PrefetchTile(const HeadMap& map, HeadPlace place,
                                 int token) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, 0, %2, %3}];" ::
          "l"(&map.map),
      "r"(TokenCoordinate(place, token)), "r"(place.end_unit), "r"(kTokenAxis));
}

// Loads a box of a matrix, into both blocks of a pair if kIsShared. The barrier
// must have been told of its bytes.
template <bool kIsShared = false>
TREADLE_DEVICE void StartBoxLoad(uint32_t to, const CUtensorMap& map,
                                 int column, int row, Barrier& barrier) {
#define TREADLE_LOAD(multicast, blocks)                                       \
  asm volatile(                                                               \
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx"  \
      "::bytes" multicast " [%0], [%1, {%2, %3}], [%4]" blocks ";" ::"r"(to), \
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address()),               \
      "h"(uint16_t{3})                                                        \
      : "memory")
  if constexpr (kIsShared) {
    TREADLE_LOAD(".multicast::cluster", ", %5");
  } else {
    TREADLE_LOAD("", "");
  }
#undef TREADLE_LOAD
}

// The same for one matrix of several, into this block.
TREADLE_DEVICE void StartBoxLoad(uint32_t to, const CUtensorMap& map,
                                 int column, int row, int matrix,
                                 Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx"
      "::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier.address())
      : "memory");
}

TREADLE_DEVICE void StartBoxStore(uint32_t from, const CUtensorMap& map,
                                  int column, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], "
      "[%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

// A ring of tiles, which one thread loads and some warps read.
template <typename Tile, int kStages>
TREADLE_DEVICE void LoadWhenEmpty(Tile (&tiles)[kStages], Ring<kStages>& ring,
                                  uint32_t use, const HeadMap& map,
                                  HeadPlace place, int token,
                                  Reuse reuse = Reuse::kLikely) {
  ring.WaitUntilEmpty(use);
  StartLoad(tiles[ring.Stage(use)], map, place, token, ring.Full(use), reuse);
}

TREADLE_DEVICE void CommitStores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores have read their shared memory.
TREADLE_DEVICE void WaitUntilStoresHaveRead() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

TREADLE_DEVICE void WaitUntilStoresHaveEnded() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Stores a warp's 16 rows through a staging tile of its own. One lane calls
// start(panel) for each panel.
template <int kColumns, typename Staging, typename Start>
TREADLE_DEVICE void StoreThrough(const Fragments<kColumns>& rows,
                                 Staging& staging, Start start) {
  WaitUntilStoresHaveRead();
  __syncwarp();
  rows.Store(staging, 0);
  FenceSharedStores();
  __syncwarp();
  if (Lane() == 0) {
    TREADLE_UNROLLED (panel, kColumns / kPanelColumns) start(panel);
    CommitStores();
  }
  __syncwarp();
}

// Stores a warp's 16 rows of sums, each times its factor, through a staging
// tile of the warp's own. The map moves 16 rows of one panel. Each time the
// tile has been filled, it calls staged(the first column in it).
template <DataType kDtype, int kColumns, typename Staging, typename Staged>
TREADLE_DEVICE void StoreRows(const Sums<kColumns>& sums,
                              const float (&factors)[2], Staging& staging,
                              const HeadMap& map, HeadPlace place, int token,
                              Staged staged) {
  constexpr int kAtOnce = std::min(kColumns, int{Staging::kColumns});
  TREADLE_UNROLLED (part, kColumns / kAtOnce) {
    Sums<kAtOnce> scaled;
    TREADLE_UNROLLED (i, scaled.kCount)
      scaled[i] = sums[part * scaled.kCount + i] * factors[sums.RowOf(i)];
    Fragments<kAtOnce> narrow;
    narrow.template Narrow<kDtype>(scaled);
    StoreThrough(narrow, staging, [&](int panel) {
      StartStore(staging.Address(0, panel * kPanelColumns), map, place, token,
                 part * kAtOnce / kPanelColumns + panel);
    });
    staged(part * kAtOnce);
  }
}

// Of two lanes kDistance apart, the lower gives its `high` for the other's
// `low`.
template <int kDistance>
TREADLE_DEVICE void TradeWords(uint32_t& low, uint32_t& high) {
  const bool is_lower = (Lane() & kDistance) == 0;
  const uint32_t taken =
      __shfl_xor_sync(kAllLanes, is_lower ? high : low, kDistance);
  low = is_lower ? low : taken;
  high = is_lower ? taken : high;
}

// Four lanes each have a word of four units, and each takes one whole unit. A
// second call undoes it.
TREADLE_DEVICE uint4 TradeUnits(uint4 words) {
  TradeWords<1>(words.x, words.y);
  TradeWords<1>(words.z, words.w);
  TradeWords<2>(words.x, words.z);
  TradeWords<2>(words.y, words.w);
  return words;
}

// Stores a warp's 16 rows of sums times a factor, with no shared memory. The
// first row is `token`, and those from `end` on are left out.
template <DataType kDtype, int kColumns>
TREADLE_DEVICE void StoreRowsDirectly(const Sums<kColumns>& sums, float factor,
                                      const Heads& heads, int sequence,
                                      int head, int token, int end,
                                      int first_column = 0) {
  token += FirstRowOfLane();
  uint16_t* const first = static_cast<uint16_t*>(heads.data) +
                          heads.Offset(sequence, token, head) + first_column +
                          Lane() % 4 * kUnitElements;
  TREADLE_UNROLLED (row, 2) {
    auto* const units =
        reinterpret_cast<uint4*>(first + row * 8 * heads.token_stride);
    TREADLE_UNROLLED (block, kColumns / 32) {
      uint32_t w[4];
      TREADLE_UNROLLED (unit, 4) {
        const int i = 16 * block + 4 * unit + 2 * row;
        w[unit] = NarrowPair(sums[i] * factor, sums[i + 1] * factor, kDtype);
      }
      const uint4 unit = TradeUnits({w[0], w[1], w[2], w[3]});
      if (token + 8 * row < end) __stcs(units + 4 * block, unit);
    }
  }
}

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_COPY_CUH_
