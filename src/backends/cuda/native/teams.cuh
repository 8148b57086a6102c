// Shares rows among threads. A team (the x axis of a block) has one row at a
// time, and a block holds one or more teams (its y axis). On Hopper a team may
// instead be split over a cluster of blocks (the grid's y axis).
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/native/rows.cuh"

namespace treadle::cuda {

inline constexpr int kLargestSplitTeam = 2 * kMostThreads;

// The threads of a team whose members hold `held` packs each: a power of two
// within a warp, or whole warps. It depends on the width alone, and so does
// the order of a reduction.
template <typename A>
int TeamSize(int64_t width, int held, int least = 1, int most = kMostThreads) {
  const int64_t wanted = std::max<int64_t>(CeilDiv(A::PackCount(width), held),
                                           A::kPacked ? least : kWarp);
  if (wanted <= kWarp)
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  // A large team must be able to split evenly.
  return static_cast<int>(std::min<int64_t>(
      RoundUp(wanted, wanted > 640 ? 4 * kWarp : kWarp), most));
}

inline int LargestTeam(Device device) {
  return HasHopperKernels(device.index) ? kLargestSplitTeam : kMostThreads;
}

// Kernels for one 16-bit dtype hold whole rows in registers. For wider rows
// this calls body(access) with an Access that can spill.
template <int kExtras, typename Body>
auto ChooseForTeams(const Profile& profile, int64_t width, int held,
                    Device device, Body body) {
  const int64_t widest =
      int64_t{LargestTeam(device)} * kPack * (profile.packed() ? held : 2);
  if (width <= widest) return profile.Choose<kExtras | kUnaligned>(body);
  return profile.packed() ? body(MixedAccess()) : body(GeneralAccess());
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

// The same for a kernel that prepares its WarpExchange. A team is split if it
// is large, or if rows are few: one multiprocessor is slow to fetch a whole
// wide row.
inline Grid SplitTeamGrid(int64_t rows, int team_size, int threads,
                          Device device) {
  const int warps = team_size / kWarp;
  if (warps >= 8 && HasHopperKernels(device.index)) {
    const int64_t room =
        InfoOf(device.index).sm_count / std::max<int64_t>(rows, 1);
    const int64_t least = std::bit_ceil(static_cast<uint64_t>(
        CeilDiv(team_size, Knob("K_BLOCK_MOST", kMostThreads))));
    for (int parts = static_cast<int>(
             std::min<int64_t>(std::max(room, least), kMostParts));
         parts > 1; --parts) {
      if (warps % parts == 0)
        return {rows, dim3(team_size / parts), 0, static_cast<unsigned>(parts)};
    }
  }
  return TeamGrid(rows, team_size, threads, device);
}

// Lets each team take several rows, a block's height apart, which share the
// cost of its start and of the weight. Returns how many.
inline int RepeatTeams(const RowShape& rows, int most, Device device,
                       Grid* grid) {
  const int64_t waves = grid->blocks * grid->parts * grid->threads.x *
                        grid->threads.y /
                        (int64_t{kMostThreads} * InfoOf(device.index).sm_count);
  const int repeats =
      rows.rank == 1
          ? static_cast<int>(std::clamp<int64_t>(waves / Knob("K_WAVES", 2), 1,
                                                 Knob("K_REPEATS", most)))
          : 1;
  grid->blocks = CeilDiv(grid->blocks, repeats);
  return repeats;
}

TREADLE_DEVICE unsigned Members() { return gridDim.y * blockDim.x; }
TREADLE_DEVICE unsigned Member() {
  return blockIdx.y * blockDim.x + threadIdx.x;
}

TREADLE_DEVICE int64_t TeamIndex(unsigned repeats = 1) {
  return static_cast<int64_t>(blockIdx.x) * (blockDim.y * repeats) +
         threadIdx.y;
}

// Moves a row on to the team's next, where teams repeat.
template <typename A>
TREADLE_DEVICE void Advance(Vector& row, const Operand& operand) {
  row = A::At(row, blockDim.y * operand.strides[0]);
}

// A member's k-th pack.
template <typename A>
TREADLE_DEVICE typename A::Index OwnPack(int k) {
  return Member() + k * Members();
}

// Calls body(pack) for a member's packs past those that stay in registers. Only
// very wide rows have any; they are read again, from the cache.
template <typename A, int kHeld, typename Body>
TREADLE_DEVICE void ForSpilledPacks(typename A::Index width, Body body) {
  if constexpr (!A::kHalf) {
    // The bound is the team's, so that a body may shuffle.
#pragma unroll 1
    for (typename A::Index first = kHeld * Members(); first * kPack < width;
         first += Members())
      body(first + Member());
  }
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
