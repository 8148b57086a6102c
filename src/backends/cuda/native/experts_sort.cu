// Sorts the slots by expert, keeping their order. A block takes a chunk of
// them: one kernel counts its experts, and the next gives each slot its place.
#include "backends/cuda/native/experts.cuh"

namespace treadle::cuda {
namespace {

constexpr int kSortThreads = 256;

struct SortParams : SortedSlots {
  int chunk_slots;
  int* chunk_counts;  // [chunks, experts].

  TREADLE_DEVICE int begin() const { return blockIdx.x * chunk_slots; }
  TREADLE_DEVICE int end() const {
    return min(begin() + chunk_slots, choices.slots());
  }
  TREADLE_DEVICE int ExpertAt(int slot) const {
    return slot < end()
               ? ExpertOf(choices, slot / choices.top_k, slot % choices.top_k)
               : -1;
  }
};

// The counts are in shared memory. It ends with a barrier.
TREADLE_DEVICE void CountChunk(const SortParams& p, int* counts) {
  for (int e = threadIdx.x; e < p.choices.experts; e += kSortThreads)
    counts[e] = 0;
  __syncthreads();
#pragma unroll 4
  for (int slot = p.begin() + threadIdx.x; slot < p.end();
       slot += kSortThreads) {
    if (const int expert = p.ExpertAt(slot); expert >= 0)
      atomicAdd(counts + expert, 1);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kSortThreads)
    CountKernel(const __grid_constant__ SortParams p, Overlap overlap) {
  extern __shared__ int sort_memory[];
  WaitAndLaunchNext(overlap);
  CountChunk(p, sort_memory);
  for (int e = threadIdx.x; e < p.choices.experts; e += kSortThreads)
    p.chunk_counts[blockIdx.x * p.choices.experts + e] = sort_memory[e];
}

// One warp calls visit(i, the sum of the values before i), and gets the total.
template <typename ValueOf, typename Visit>
TREADLE_DEVICE int ScanInWarp(int count, ValueOf value_of, Visit visit) {
  const int lane = threadIdx.x % kWarp;
  int total = 0;
  for (int first = 0; first < count; first += kWarp) {
    const int own = first + lane < count ? value_of(first + lane) : 0;
    int sum = own;
    TREADLE_UNROLLED (level, 5) {
      const int lower = __shfl_up_sync(kAllLanes, sum, 1 << level);
      if (lane >= 1 << level) sum += lower;
    }
    if (first + lane < count) visit(first + lane, total + sum - own);
    total += __shfl_sync(kAllLanes, sum, kWarp - 1);
  }
  return total;
}

// Warps take turns, which keeps each expert's slots in order.
TREADLE_DEVICE void PlaceChunk(const SortParams& p, int* places) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (int first = p.begin(); first < p.end(); first += kSortThreads) {
    const int slot = first + threadIdx.x, expert = p.ExpertAt(slot);
    const unsigned peers = __match_any_sync(kAllLanes, expert);
    const int leader = __ffs(peers) - 1;
    int place = 0;
    for (int turn = 0;
         turn < kSortThreads / kWarp && first + turn * kWarp < p.end();
         ++turn) {
      if (turn == warp && lane == leader && expert >= 0) {
        place = places[expert];
        places[expert] = place + __popc(peers);
      }
      __syncthreads();
    }
    place = __shfl_sync(kAllLanes, place, leader) +
            __popc(peers & ((1U << lane) - 1));
    if (expert < 0) continue;
    p.slots[place] = slot;
    p.tokens[place] = slot / p.choices.top_k;
  }
}

__global__ void __launch_bounds__(kSortThreads)
    PlaceKernel(const __grid_constant__ SortParams p, Overlap overlap) {
  extern __shared__ int sort_memory[];
  const int experts = p.choices.experts;
  int* const totals = sort_memory;
  int* const places = totals + experts;  // Of this chunk's next slots.
  int* const first_tiles = places + experts;
  WaitAndLaunchNext(overlap);
  if (gridDim.x == 1) CountChunk(p, totals);
  for (int e = threadIdx.x; e < experts; e += kSortThreads) {
    places[e] = 0;
    if (gridDim.x == 1) continue;
    int total = 0, before = 0;
#pragma unroll 16
    for (unsigned chunk = 0; chunk < gridDim.x; ++chunk) {
      if (chunk == blockIdx.x) before = total;
      total += p.chunk_counts[chunk * experts + e];
    }
    totals[e] = total;
    places[e] = before;
  }
  __syncthreads();
  const bool lists_tiles = blockIdx.x == 0;
  if (threadIdx.x < kWarp) {
    const int end = ScanInWarp(
        experts, [&](int e) { return totals[e]; },
        [&](int e, int start) { places[e] += start; });
    if (lists_tiles && threadIdx.x == 0) p.starts[experts] = end;
  } else if (lists_tiles && threadIdx.x < 2 * kWarp) {
    const int count = ScanInWarp(
        experts,
        [&](int e) { return (totals[e] + p.tile_rows - 1) / p.tile_rows; },
        [&](int e, int first) { first_tiles[e] = first; });
    if (threadIdx.x == kWarp) *p.tile_count = count;
  }
  __syncthreads();
  for (int e = threadIdx.x; lists_tiles && e < experts; e += kSortThreads) {
    p.starts[e] = places[e];
    if (p.by_size != nullptr) {
      int rank = 0;
      for (int other = 0; other < experts; ++other)
        rank += totals[other] + (other < e ? 1 : 0) > totals[e] ? 1 : 0;
      p.by_size[rank] = {places[e], places[e] + totals[e], e};
    }
    SlotTile* tile = p.tiles + first_tiles[e];
    for (int row = 0; row < totals[e]; row += p.tile_rows)
      *tile++ = {e, places[e] + row, min(p.tile_rows, totals[e] - row)};
  }
  __syncthreads();
  PlaceChunk(p, places);
}

}  // namespace

treadle_status ExpertSteps::Sort() const {
  const SortParams p{sorted_, chunk_slots_, chunk_counts_};
  const size_t bytes = sorted_.choices.experts * sizeof(int);
  if (chunks_ > 1) {
    TREADLE_RETURN_IF_ERROR(Launch(CountKernel, {chunks_, kSortThreads, bytes},
                                   context_, device_, p));
  }
  return Launch(PlaceKernel, {chunks_, kSortThreads, 3 * bytes}, context_,
                device_, p);
}

}  // namespace treadle::cuda
