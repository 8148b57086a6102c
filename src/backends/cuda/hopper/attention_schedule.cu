#include <algorithm>

#include "backends/cuda/hopper/attention_schedule.h"
#include "backends/cuda/native/counters.cuh"
#include "backends/cuda/native/overlap.cuh"

namespace treadle::cuda::hopper {
namespace {

constexpr int kSortThreads = 256;
// Sequences are sorted by their tiles. Those with 32 or more share a bucket.
constexpr int kBuckets = kWarp;

struct ScheduleParams {
  AttentionProblem problem;
  Schedule schedules[kMostSchedules];
  unsigned blocks_of_schedule;
  bool follows;
};

// A counting sort. Ties fall in any order, which changes no result.
TREADLE_DEVICE int SortSequences(const AttentionProblem& p, const Schedule& s) {
  __shared__ AtomicUint64 next_of_bucket[kBuckets];
  __shared__ int listed;
  const auto for_each_sequence = [&](auto visit) {
    for (int i = threadIdx.x; i < p.sequences; i += kSortThreads) {
      const AttentionSequence sequence = p.SequenceAt(i);
      const int tiles =
          s.TilesOf(sequence.queries.size(), sequence.keys.size());
      if (tiles == 0) continue;
      visit(i, tiles,
            atomicAdd(&next_of_bucket[kBuckets - min(tiles, kBuckets)], tiles));
    }
    __syncthreads();
  };
  if (threadIdx.x < kBuckets) next_of_bucket[threadIdx.x] = 0;
  __syncthreads();
  for_each_sequence([](int, int, AtomicUint64) {});
  if (threadIdx.x < kBuckets) {
    const AtomicUint64 own = next_of_bucket[threadIdx.x];
    AtomicUint64 end = own;
    for (unsigned distance = 1; distance < kBuckets; distance *= 2) {
      const AtomicUint64 lower = __shfl_up_sync(kAllLanes, end, distance);
      if (threadIdx.x >= distance) end += lower;
    }
    next_of_bucket[threadIdx.x] = end - own;
    if (threadIdx.x == 0) listed = 0;
  }
  __syncthreads();
  for_each_sequence([&](int sequence, int tiles, AtomicUint64 first) {
    // Only bad offsets, whose sequences overlap, have more tiles than fit.
    if (first + tiles > s.most_tiles) return;
    const TileRun run{sequence, static_cast<int>(first), tiles};
    for (int tile = 0; tile < tiles; ++tile) s.runs[run.first + tile] = run;
    atomicMax(&listed, run.first + tiles);
  });
  return listed;
}

__global__ void __launch_bounds__(kSortThreads)
    ScheduleKernel(const __grid_constant__ ScheduleParams params,
                   Overlap overlap) {
  const Schedule& s = params.schedules[blockIdx.x / params.blocks_of_schedule];
  const unsigned block = blockIdx.x % params.blocks_of_schedule;
  BeginKernelOfCall(overlap, params.follows);
  const int64_t counter = int64_t{block} * kSortThreads + threadIdx.x;
  if (counter < int64_t{s.most_tiles} * s.tracks * s.counters_of_item)
    s.counters[counter] = 0;
  if (block != 0) return;
  const int tiles =
      params.problem.packed() ? SortSequences(params.problem, s) : s.most_tiles;
  if (threadIdx.x == 0) *s.state = {0, tiles};
  EndKernelOfCall(params.follows);
}

int64_t CounterCount(const AttentionProblem& p, const Schedule& s) {
  return s.MostTiles(p) * s.tracks * s.counters_of_item;
}

}  // namespace

int64_t Schedule::MostTiles(const AttentionProblem& p) const {
  if (!p.packed()) return p.sequences * TilesOf(p.query_tokens, p.key_tokens);
  const int64_t tokens = of_keys ? p.key_tokens : p.query_tokens;
  return tokens / tile_tokens + std::min(p.sequences, tokens);
}

size_t Schedule::WorkspaceSize(const AttentionProblem& p) const {
  return sizeof(ScheduleState) + sizeof(int) * CounterCount(p, *this) +
         (p.packed() ? sizeof(TileRun) * MostTiles(p) : 0);
}

void Schedule::Lay(const AttentionProblem& p, void* workspace) {
  most_tiles = static_cast<int>(MostTiles(p));
  state = static_cast<ScheduleState*>(workspace);
  counters = reinterpret_cast<int*>(state + 1);
  runs = reinterpret_cast<TileRun*>(counters + CounterCount(p, *this));
}

treadle_status LaunchSchedules(const Context& context,
                               const AttentionProblem& p,
                               std::span<const Schedule> schedules,
                               bool follows) {
  int64_t threads = 1;
  for (const Schedule& schedule : schedules)
    threads = std::max(threads, CounterCount(p, schedule));
  const int64_t blocks = CeilDiv(threads, kSortThreads);
  ScheduleParams params{.problem = p,
                        .blocks_of_schedule = static_cast<unsigned>(blocks),
                        .follows = follows};
  std::ranges::copy(schedules, params.schedules);
  return Launch(ScheduleKernel, {blocks * std::ssize(schedules), kSortThreads},
                context, p.device, params);
}

}  // namespace treadle::cuda::hopper
