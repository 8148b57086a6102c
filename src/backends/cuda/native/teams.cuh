// Shares rows among threads. A team (the x axis of a block) has one row at a
// time, and a block holds one or more teams (its y axis). On Hopper a team may
// instead be split over a cluster of blocks (the grid's y axis).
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
  const int64_t wanted = std::max<int64_t>(CeilDiv(A::PackCount(width), held),
                                           A::kPacked ? least : kWarp);
  if (wanted <= kWarp)
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  return static_cast<int>(
      std::min<int64_t>(RoundUp(wanted, kWarp), kMostThreads));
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

// The same for a kernel that prepares its WarpExchange. Few wide rows are
// split, since one multiprocessor would take long to fetch a whole one.
inline Grid SplitTeamGrid(int64_t rows, int team_size, int threads,
                          Device device) {
  const int warps = team_size / kWarp;
  if (warps >= Knob("K_SPLIT_WARPS", 8) && HasHopperKernels(device.index)) {
    const int64_t room = InfoOf(device.index).sm_count *
                         Knob("K_SPLIT_ROOM", 1) / std::max<int64_t>(rows, 1);
    for (int parts = static_cast<int>(
             std::min<int64_t>(room, Knob("K_SPLIT_MOST", kMostParts)));
         parts > 1; --parts) {
      if (warps % parts == 0)
        return {rows, dim3(team_size / parts), 0, static_cast<unsigned>(parts)};
    }
  }
  return TeamGrid(rows, team_size, threads, device);
}

TREADLE_DEVICE unsigned Members() { return gridDim.y * blockDim.x; }
TREADLE_DEVICE unsigned Member() {
  return blockIdx.y * blockDim.x + threadIdx.x;
}

TREADLE_DEVICE int64_t TeamIndex() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
}

// Where one row starts in each of several operands, in elements.
template <typename... Operands>
TREADLE_DEVICE void Locate(const RowShape& rows, int64_t row,
                           int64_t (&offsets)[sizeof...(Operands)],
                           const Operands&... operands) {
  TREADLE_UNROLLED (i, static_cast<int>(sizeof...(Operands))) offsets[i] = 0;
  const auto advance = [&](int axis, int64_t index) {
    int i = 0;
    ((offsets[i++] += index * operands.strides[axis]), ...);
  };
#pragma unroll 1
  for (int axis = rows.rank - 1; axis > 0; --axis) {
    const int64_t outer =
        static_cast<uint64_t>(row) / static_cast<uint64_t>(rows.extents[axis]);
    advance(axis, row - outer * rows.extents[axis]);
    row = outer;
  }
  advance(0, row);
}

// A member's k-th pack.
template <typename A>
TREADLE_DEVICE typename A::Index OwnPack(int k) {
  return Member() + k * Members();
}

// Whether rows may be wider than the largest team holds in registers.
template <typename A, int kHeld>
constexpr bool kSpills = !(A::kPacked && A::kHalf) || kHeld == 4;

// Calls body(pack) for a member's packs past those that stay in registers. Only
// very wide rows have any; they are read again, from the cache.
template <typename A, int kHeld, typename Body>
TREADLE_DEVICE void ForSpilledPacks(typename A::Index width, Body body) {
  if constexpr (kSpills<A, kHeld>) {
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

// A team prefetches the row that lies some megabytes after its own. Memory then
// streams steadily into L2, whatever the teams are waiting for.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(int64_t rows, int64_t bytes_of_row) {
    // Much further, and the data leaves the cache before its use.
    const int64_t distance = int64_t{Knob("K_AHEAD_KB", 4096)} << 10;
    if (distance == 0 ||
        rows * bytes_of_row < Knob("K_AHEAD_LEAST", 3) * distance)
      return;
    rows_ = CeilDiv(distance, bytes_of_row);
    end_ = rows - rows_;
  }
  Lookahead(const RowShape& rows, int64_t width,
            std::initializer_list<const Operand*> inputs)
      : Lookahead(rows.rank == 1 ? rows.count : 0, BytesOfRow(width, inputs)) {}

  TREADLE_HOST_DEVICE int64_t rows() const { return rows_; }
  TREADLE_DEVICE bool Serves(int64_t index) const { return index < end_; }

  template <typename A, int kHeld>
  TREADLE_DEVICE void Prefetch(const Vector& row, const Operand& operand,
                               typename A::Index width) const {
    TREADLE_UNROLLED (k, kHeld)
      A::Prefetch(A::At(row, rows_ * operand.strides[0]), OwnPack<A>(k), width);
  }

 private:
  static int64_t BytesOfRow(int64_t width,
                            std::initializer_list<const Operand*> inputs) {
    int64_t bytes = 0;
    for (const Operand* input : inputs)
      bytes += *input ? width * SizeOf(input->dtype) : 0;
    return bytes;
  }

  int64_t rows_ = 0;
  int64_t end_ = 0;
};

// The threads of a kernel that takes one pack each, whatever the rows' width.
struct PackGrid {
  PackGrid() = default;
  PackGrid(int64_t rows, int64_t packs_per_row)
      : packs(packs_per_row), count(rows * packs_per_row) {}

  Grid ToLaunch(Device device) const {
    const int threads = count >= int64_t{512} * InfoOf(device.index).sm_count
                            ? Knob("K_PACK_THREADS", 256)
                            : Knob("K_PACK_SMALL", 128);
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
