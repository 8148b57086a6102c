// Assigns rows to threads. A team is the threads that work on one row: part of
// a warp, or several warps, along the block's x axis. A block has one or more
// teams along its y axis. From Hopper on, a team may instead span a cluster of
// blocks, along the grid's y axis. Each thread holds a few of the row's packs
// in registers.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/native/rows.cuh"

namespace treadle::cuda {

// The number of threads that cover a row if each holds `held` packs: a power of
// two within a warp, or whole warps. It depends on the width alone, and so does
// the order of a reduction.
template <typename A>
int TeamSize(int64_t width, int held, int least = 1, int most = kMostThreads) {
  const int64_t wanted = std::max<int64_t>(CeilDiv(A::PackCount(width), held),
                                           A::kPacked ? least : kWarp);
  if (wanted <= kWarp)
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  return static_cast<int>(std::min<int64_t>(RoundUp(wanted, kWarp), most));
}

struct SpanningTeam {
  int blocks, threads_of_block;
  bool holds_row;
};

// In one 16-bit dtype, a row that is too wide for a block of `most` threads
// spans a cluster. Other rows stay in one block, which may not hold them whole.
template <typename A>
SpanningTeam SpanningTeamOf(int64_t width, int held, int most) {
  const int64_t packs = A::PackCount(width);
  const int64_t wanted = std::max<int64_t>(CeilDiv(packs, held * most), 1);
  const int blocks = A::kHalf ? static_cast<int>(wanted) : 1;
  return {blocks, TeamSize<A>(CeilDiv(packs, blocks) * kPack, held, 1, most),
          blocks == wanted};
}

// A cluster must lie within one GPC, so clusters of more than two blocks cannot
// fill every multiprocessor.
inline int MultiprocessorsForClusters(Device device, int cluster_size) {
  const int sm_count = InfoOf(device.index).sm_count;
  return cluster_size > 2 ? sm_count * 7 / 8 : sm_count;
}

// Blocks of whole warps and about `threads` threads; smaller ones where that
// spreads few rows over more multiprocessors.
inline Grid TeamGrid(int64_t rows, int team_size, int threads, Device device) {
  const int per_warp = std::max(kWarp / team_size, 1);
  const int64_t spread =
      RoundUp(CeilDiv(rows, InfoOf(device.index).sm_count), per_warp);
  const int64_t teams = std::max<int64_t>(
      std::min<int64_t>(threads / team_size, spread), per_warp);
  return {CeilDiv(rows, teams), dim3(team_size, static_cast<unsigned>(teams))};
}

// The same for a team that may span a cluster.
inline Grid TeamGrid(int64_t rows, const SpanningTeam& team, int threads,
                     Device device) {
  Grid grid = TeamGrid(rows, team.threads_of_block, threads, device);
  grid.cluster_size = static_cast<unsigned>(team.blocks);
  return grid;
}

// TeamGrid for a kernel that calls WarpExchange::Prepare. A team spans a
// cluster if it is large, or if rows are few: one multiprocessor is slow to
// fetch a whole wide row.
inline Grid SplitTeamGrid(int64_t rows, int team_size, Device device) {
  const int warps = team_size / kWarp;
  if (warps >= 8 && HasHopperKernels(device.index)) {
    const int64_t room =
        InfoOf(device.index).sm_count / std::max<int64_t>(rows, 1);
    const int64_t least = team_size < kMostThreads    ? 1
                          : team_size == kMostThreads ? 2
                                                      : 4;
    for (int cluster_size = static_cast<int>(
             std::min<int64_t>(std::max(room, least), kLargestCluster));
         cluster_size > 1; --cluster_size) {
      if (warps % cluster_size == 0) {
        return {rows, dim3(team_size / cluster_size), 0,
                static_cast<unsigned>(cluster_size)};
      }
    }
  }
  return TeamGrid(rows, team_size, 128, device);
}

// When a kernel may give each thread four packs instead of two, in a team of
// half the size.
struct Doubling {
  int64_t from_width;
  // If false, team sizes are still rounded as for doubling, so sums keep their
  // order.
  bool enabled = true;
  int least_team = 1;
};

// Calls body(access, held, grid) with the Access, the packs per thread and the
// grid that suit these rows. A thread usually holds two packs. Where rows are
// many it holds four, which makes a row take longer but needs fewer
// instructions in all. TeamSum gives the same bits either way.
// With kToOneWarp, a team of four warps becomes one if six packs each suffice.
template <int kExtras, bool kToOneWarp = false, typename Body>
treadle_status ChooseTeams(const Profile& profile, int64_t rows, int64_t width,
                           Device device, Doubling doubling, Body body) {
  const int largest =
      HasHopperKernels(device.index) ? 2 * kMostThreads : kMostThreads;
  const auto with = [&]<typename A>(A access) {
    constexpr bool kDoubles =
        A::kHalf && (!A::kSingles || (kExtras & kDoubledUnaligned) != 0);
    constexpr int kHeld = A::kGeneral ? 1 : 2;
    int size =
        TeamSize<A>(width, kHeld, doubling.least_team,
                    A::kHalf && !A::kSingles ? 2 * kMostThreads : largest);
    const bool may_double =
        kDoubles && width >= doubling.from_width &&
        (!A::kSingles || (size > kWarp && size <= kMostThreads));
    // Whole warps must remain when the team is halved or spread over a cluster.
    if (size > kWarp) {
      size = static_cast<int>(RoundUp(size, size > kMostThreads ? 4 * kWarp
                                            : may_double        ? 2 * kWarp
                                                                : kWarp));
    }
    if constexpr (kDoubles) {
      const bool are_many =
          rows * size > int64_t{kMostThreads} * InfoOf(device.index).sm_count;
      if constexpr (kToOneWarp && !A::kSingles) {
        if (are_many && size == 4 * kWarp && width <= 6 * kPack * kWarp) {
          return body(access, std::integral_constant<int, 6>(),
                      TeamGrid(rows, kWarp, 128, device));
        }
      }
      if (size > largest || (are_many && doubling.enabled && may_double &&
                             size > doubling.least_team)) {
        return body(access, std::integral_constant<int, 4>(),
                    SplitTeamGrid(rows, size / 2, device));
      }
    }
    return body(access, std::integral_constant<int, kHeld>(),
                SplitTeamGrid(rows, size, device));
  };
  // Kernels for one 16-bit dtype need the whole row in registers. The others
  // read what does not fit a second time.
  if (width <=
      int64_t{2} * kPack * (profile.packed() ? 2 * kMostThreads : largest))
    return profile.Choose<kExtras | kUnaligned>(with);
  return profile.packed() ? with(MixedAccess()) : with(GeneralAccess());
}

// Smaller blocks leave a thread the registers for more than four packs, or for
// four unaligned ones.
template <typename A, int kHeld>
inline constexpr int kLargestBlock = kHeld > 4                   ? 128
                                     : kHeld == 4 && A::kSingles ? 640
                                                                 : kMostThreads;

TREADLE_DEVICE unsigned TeamThreads() { return gridDim.y * blockDim.x; }
TREADLE_DEVICE unsigned ThreadInTeam() {
  return blockIdx.y * blockDim.x + threadIdx.x;
}

TREADLE_DEVICE int64_t TeamIndex() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
}

// The index in the row of this thread's k-th pack.
template <typename A>
TREADLE_DEVICE typename A::Index OwnPack(int k) {
  return ThreadInTeam() + k * TeamThreads();
}

// Waits for earlier kernels, with the addresses of this thread's packs ready.
// With four packs or more, or unaligned ones, there are no registers for that,
// and the kernel runs too long to gain from it.
template <typename A, int kHeld, typename... Rows>
TREADLE_DEVICE void WaitForPacks(Overlap overlap, float parameter,
                                 const Rows&... rows) {
  if constexpr (kHeld >= 4 || (A::kHalf && A::kSingles)) {
    WaitAndLaunchNext(overlap);
  } else {
    WaitAndLaunchNext(overlap, parameter, A::Address(rows, OwnPack<A>(0))...,
                      A::Address(rows, OwnPack<A>(kHeld - 1))...);
  }
}

// Calls body(pack) for this thread's packs beyond those that it holds in
// registers. Only very wide rows have any; they are read again, from the cache.
template <typename A, int kHeld, typename Body>
TREADLE_DEVICE void ForUnheldPacks(typename A::Index width, Body body) {
  if constexpr (!A::kHalf) {
    // All threads of the team make the same number of calls, so `body` may use
    // warp shuffles.
#pragma unroll 1
    for (typename A::Index first = kHeld * TeamThreads(); first * kPack < width;
         first += TeamThreads())
      body(first + ThreadInTeam());
  }
}

// The one pack of a thread in a team of twice the size. Two neighbours share
// the packs of one thread, so a sum over the team keeps its order.
TREADLE_DEVICE int PackOfDoubledTeam() {
  const unsigned thread = ThreadInTeam();
  return static_cast<int>(thread / 2 + thread % 2 * (TeamThreads() / 2));
}

TREADLE_DEVICE float SumOfSquares(const Floats& x) {
  float even = 0;
  float odd = 0;
  TREADLE_UNROLLED (j, kPack / 2) {
    even = fmaf(x[2 * j], x[2 * j], even);
    odd = fmaf(x[2 * j + 1], x[2 * j + 1], odd);
  }
  return even + odd;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_
