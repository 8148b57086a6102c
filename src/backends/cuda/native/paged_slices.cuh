// Finds which sequences, and which of their keys, lie in a block's slice.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_PAGED_SLICES_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_PAGED_SLICES_CUH_

#include <cstdint>

#include "backends/cuda/native/paged_decode.cuh"

namespace treadle::cuda {

inline constexpr int kSkippingCost = 4;  // In keys, as a sequence's cost is.

// What a sequence asks of a block.
struct Work {
  Work() = default;
  TREADLE_DEVICE Work(const PagedDecodeParams& p, int64_t at)
      : index(at),
        sequence(p.SequenceAt(index)),
        valid(p.LengthAt(index) == sequence.keys.end) {
    const int64_t count = sequence.queries.size();
    queries = count <= p.most_queries ? static_cast<int>(count) : 0;
    const Span seen = sequence.KeysOf(sequence.queries, p.scoring);
    first_key = static_cast<unsigned>(seen.begin);
    keys = valid ? static_cast<unsigned>(seen.size()) : 0;
    rows = queries * static_cast<int>(p.heads_of_block.divisor());
    shift = (rows > p.team_rows) + (rows > 2 * p.team_rows);
  }

  // Its length on the line. Even with no key, it has results to write.
  TREADLE_DEVICE int64_t extent() const {
    return queries > 0 ? int64_t{max(keys, 1U)} << shift : 0;
  }
  // With the gap that follows it.
  TREADLE_DEVICE int64_t cost(const PagedDecodeParams& p) const {
    return queries > 0 ? extent() + p.sequence_cost : kSkippingCost;
  }

  TREADLE_DEVICE int TeamOfWarp() const {
    return (threadIdx.y << shift) / kTileWarps;
  }

  // The key at a distance from its start on the line, within its keys.
  TREADLE_DEVICE unsigned KeyAt(int64_t distance) const {
    return first_key + static_cast<unsigned>(min(
                           max(distance, int64_t{0}) >> shift, int64_t{keys}));
  }

  int64_t index = 0;
  AttentionSequence sequence = {};
  bool valid = false;
  int queries = 0;  // 0 unless this kernel serves it.
  int rows = 0;
  unsigned first_key = 0, keys = 0;
  // The warps form 2^shift teams. Each takes some rows, and reads every key.
  int shift = 0;
};

TREADLE_DEVICE unsigned ThreadInBlock() {
  return threadIdx.y * kWarp + threadIdx.x;
}

// Every block sums the costs for itself, which is faster than a further kernel.
// This thread sums these sequences.
TREADLE_DEVICE Span OwnSequences(const PagedDecodeParams& p) {
  const int64_t count = CeilDiv(p.sequences, kSliceThreads);
  const int64_t first = ThreadInBlock() * count;
  return {first, min(first + count, p.sequences)};
}

TREADLE_DEVICE int64_t OwnCost(const PagedDecodeParams& p) {
  const Span own = OwnSequences(p);
  int64_t cost = 0;
#pragma unroll 1
  for (int64_t index = own.begin; index < own.end; ++index)
    cost += Work(p, index).cost(p);
  return cost;
}

// A block's slice of the line.
struct Slice {
  TREADLE_DEVICE bool HasSequence(const PagedDecodeParams& p) const {
    return p.sequences > index && start < size;
  }

  // Passes the sequences that end before the slice, or that this kernel skips.
  // Returns the work of the next one, which has no queries if there is none.
  TREADLE_DEVICE Work SeekWork(const PagedDecodeParams& p) {
#pragma unroll 1
    while (HasSequence(p)) {
      const Work work(p, index);
      if (work.queries > 0 && (start >= 0 || start + work.extent() > 0))
        return work;
      Pass(p, work);
    }
    return {};
  }

  TREADLE_DEVICE void Pass(const PagedDecodeParams& p, const Work& work) {
    start += work.cost(p);
    ++index;
  }

  int64_t size;
  // A sequence that starts no later, and where, from the slice's beginning.
  int64_t index, start;
};

// The keys of one sequence that this warp reads: a tile at `first`, and then
// one in every `step` up to `end`.
struct WarpKeys {
  WarpKeys() = default;
  // `slice.start` is that of this work.
  TREADLE_DEVICE WarpKeys(const PagedDecodeParams& p, const Work& work,
                          const Slice& slice)
      : step((kTileWarps >> work.shift) * kTileTokens),
        first(work.KeyAt(-slice.start) +
              (threadIdx.y * kTileTokens & (step - 1))),
        end(work.KeyAt(slice.size - slice.start)) {
    if (work.TeamOfWarp() * p.team_rows >= work.rows) first = end;
  }

  unsigned step = 0, first = 0, end = 0;
};

TREADLE_DEVICE Slice FindSlice(const PagedDecodeParams& p, int slice,
                               int64_t own) {
  __shared__ int64_t of_warp[kTileWarps];
  __shared__ int64_t found[2];
  int64_t end = own;
  TREADLE_UNROLLED (level, 5) {
    const int64_t before = __shfl_up_sync(kAllLanes, end, 1 << level);
    if (threadIdx.x >= 1 << level) end += before;
  }
  if (threadIdx.x == kWarp - 1) of_warp[threadIdx.y] = end;
  __syncthreads();
  int64_t total = 0;
  TREADLE_UNROLLED (warp, kTileWarps) {
    if (warp == threadIdx.y) end += total;
    total += of_warp[warp];
  }
  const int64_t size = max(RoundUp(CeilDiv(total, p.slices), kTileTokens),
                           int64_t{kShortestSlice});
  const int64_t begin = slice * size;
  if (begin >= total) return {size, p.sequences, 0};
  if (end - own <= begin && begin < end) {
    found[0] = OwnSequences(p).begin;
    found[1] = end - own;
  }
  __syncthreads();
  return {size, found[0], found[1] - begin};
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_PAGED_SLICES_CUH_
