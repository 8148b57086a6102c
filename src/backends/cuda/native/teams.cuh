// Shares rows among threads. A team (the x axis of a block) has one row at a
// time, and a block holds one or more teams (its y axis).
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {

// The threads of a team whose members hold `held` packs each: a power of two
// within a warp, or whole warps. It depends on the width alone, and so does
// the order of a reduction.
template <typename A>
int TeamSize(int64_t width, int held, int least = 1) {
  const int64_t wanted = std::max<int64_t>(CeilDiv(A::PackCount(width), held), A::kPacked ? least : kWarp);
  if (wanted <= kWarp) return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  return static_cast<int>(std::min<int64_t>(RoundUp(wanted, kWarp), kMostThreads));
}

// Blocks of whole warps and about `threads` threads; smaller ones where that
// spreads few rows over more multiprocessors.
inline Grid TeamGrid(int64_t rows, int team_size, int threads, Device device) {
  const int per_warp = std::max(kWarp / team_size, 1);
  const int64_t spread = RoundUp(CeilDiv(rows, InfoOf(device.index).sm_count), per_warp);
  const int64_t teams = std::max<int64_t>(std::min<int64_t>(threads / team_size, spread), per_warp);
  return {CeilDiv(rows, teams), dim3(team_size, static_cast<unsigned>(teams))};
}

TREADLE_DEVICE int64_t TeamIndex() { return static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y; }

// Where one row starts in each of several operands, in elements.
template <typename... Operands>
TREADLE_DEVICE void Locate(const RowShape& rows, int64_t row, int64_t (&offsets)[sizeof...(Operands)], const Operands&... operands) {
  TREADLE_UNROLLED(i, static_cast<int>(sizeof...(Operands))) offsets[i] = 0;
  const auto advance = [&](int axis, int64_t index) {
    int i = 0;
    ((offsets[i++] += index * operands.strides[axis]), ...);
  };
#pragma unroll 1
  for (int axis = rows.rank - 1; axis > 0; --axis) {
    const int64_t outer = static_cast<uint64_t>(row) / static_cast<uint64_t>(rows.extents[axis]);
    advance(axis, row - outer * rows.extents[axis]);
    row = outer;
  }
  advance(0, row);
}

struct Sum {
  static TREADLE_DEVICE float Identity() { return 0; }
  static TREADLE_DEVICE float Combine(float a, float b) { return a + b; }
};

// Keeps a NaN, which fmaxf would drop.
struct Max {
  static TREADLE_DEVICE float Identity() { return MinusInfinity(); }
  static TREADLE_DEVICE float Combine(float a, float b) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
  }
};

// Over aligned groups of `lanes` lanes, a power of two. The whole warp calls it.
template <typename Op>
TREADLE_DEVICE float ReduceLanes(float value, int lanes = kWarp) {
  TREADLE_UNROLLED(level, 5) {
    if ((1 << level) < lanes) value = Op::Combine(value, __shfl_xor_sync(0xffffffffU, value, 1 << level));
  }
  return value;
}

// Gives each member its team's total. The whole block calls it, and two calls
// in a row must use different slots (0 or 1), since it has only one barrier.
template <typename Op>
TREADLE_DEVICE float ReduceTeam(float value, int slot = 0) {
  __shared__ float of_warp[2][kMostThreads / kWarp];
  if (blockDim.x <= kWarp) return ReduceLanes<Op>(value, blockDim.x);
  value = ReduceLanes<Op>(value);
  const unsigned warps = blockDim.x / kWarp;
  const unsigned lane = threadIdx.x % kWarp;
  float* team = of_warp[slot] + threadIdx.y * warps;
  if (lane == 0) team[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (warps > 8) return ReduceLanes<Op>(lane < warps ? team[lane] : Op::Identity());
  // Independent reads are quicker than five dependent shuffles.
  value = team[0];
  TREADLE_UNROLLED(i, 7) {
    if (i + 1 < warps) value = Op::Combine(value, team[i + 1]);
  }
  return value;
}

// A member's k-th pack.
template <typename A>
TREADLE_DEVICE typename A::Index OwnPack(int k) { return threadIdx.x + k * blockDim.x; }

// Calls body(pack) for a member's packs past the `held` that stay in registers.
// Only very wide rows have any; they are read again, from the cache.
template <typename A, typename Body>
TREADLE_DEVICE void ForSpilledPacks(int held, typename A::Index width, Body body) {
  // Whole warps go round together, so that a body may shuffle.
#pragma unroll 1
  for (auto pack = OwnPack<A>(held); (pack - threadIdx.x % kWarp) * kPack < width && blockDim.x == kMostThreads; pack += kMostThreads) body(pack);
}

TREADLE_DEVICE float SumOfSquares(const Floats& x) {
  float even = 0;
  float odd = 0;
  TREADLE_UNROLLED(j, kPack / 2) {
    even = fmaf(x[2 * j], x[2 * j], even);
    odd = fmaf(x[2 * j + 1], x[2 * j + 1], odd);
  }
  return even + odd;
}

// How many rows on to prefetch where so few blocks fit on a multiprocessor that
// one's loads would not overlap another's reduction; 0 elsewhere.
inline int64_t RowsAhead(const RowShape& rows, int team_size, Device device) {
  return rows.rank == 1 && team_size >= Knob("K_AHEAD_TEAM", 512) ? InfoOf(device.index).sm_count * Knob("K_AHEAD", 1) * (kMostThreads / team_size) : 0;
}

// Prefetches the row of `operand` that lies `p.rows_ahead` after this one.
template <typename A, int kHeld, typename Params>
TREADLE_DEVICE void PrefetchAhead(const Params& p, int64_t index, const Vector& row, const Operand& operand, typename A::Index width) {
  if (p.rows_ahead == 0 || index + p.rows_ahead >= p.rows.count) return;
  TREADLE_UNROLLED(k, kHeld) A::Prefetch(A::At(row, p.rows_ahead * operand.strides[0]), OwnPack<A>(k), width);
}

// The threads of a kernel that takes one pack each, whatever the rows' width.
struct PackGrid {
  PackGrid() = default;
  PackGrid(int64_t rows, int64_t packs_per_row) : packs(packs_per_row), count(rows * packs_per_row) {}

  Grid ToLaunch(Device device) const {
    const int threads = count >= int64_t{512} * InfoOf(device.index).sm_count ? Knob("K_PACK_THREADS", 256) : Knob("K_PACK_SMALL", 128);
    return {CeilDiv(count, threads), dim3(threads)};
  }

  // Returns whether this thread has a pack.
  TREADLE_DEVICE bool Find(int64_t& row, int64_t& pack) const {
    row = GlobalThread();
    if (row >= count) return false;
    pack = packs.Split(row);
    return true;
  }

  Divider packs;
  int64_t count = 0;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_TEAMS_CUH_
