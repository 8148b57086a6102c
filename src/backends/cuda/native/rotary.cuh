// The parts of the rotations that their gradients share.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ROTARY_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ROTARY_CUH_

#include <cstdint>
#include <initializer_list>

#include "backends/cuda/native/normalize.cuh"
#include "backends/cuda/native/rotary.h"
#include "ops/rotary.h"

namespace treadle::cuda {

// The channels that one thread rotates.
inline constexpr int kTwoPacks = 2 * kPack;

TREADLE_DEVICE void RotatePair(float& x, float& y, float cos, float sin) {
  const float first = fmaf(x, cos, -__fmul_rn(y, sin));
  y = fmaf(y, cos, __fmul_rn(x, sin));
  x = first;
}

// The pairs of neighbours in two packs, which take four angles each.
TREADLE_DEVICE void RotateNeighbours(Floats& x, Floats& y, const Floats& cos,
                                     const Floats& sin) {
  TREADLE_UNROLLED (j, kPack / 2) {
    RotatePair(x[2 * j], x[2 * j + 1], cos[j], sin[j]);
    RotatePair(y[2 * j], y[2 * j + 1], cos[j + kPack / 2], sin[j + kPack / 2]);
  }
}

// The cosines or the sines for those, where the packs are `first` and `second`
// of a head. A width of 0 loads nothing.
template <typename A>
TREADLE_DEVICE typename A::Raw LoadForNeighbours(const Vector& row, int first,
                                                 int second, int width) {
  typename A::Raw raw = {};
  if (width == 0) return raw;
  TREADLE_UNROLLED (k, 2) {
    const int pack = k == 0 ? first : second;
    if constexpr (!A::kHalf) {
      if (A::Type(row) == kF32) {
        const uint4 quad = static_cast<const uint4*>(row.data)[pack];
        raw.word[4 * k] = quad.x;
        raw.word[4 * k + 1] = quad.y;
        raw.word[4 * k + 2] = quad.z;
        raw.word[4 * k + 3] = quad.w;
        continue;
      }
    }
    const uint2 pair = static_cast<const uint2*>(row.data)[pack];
    raw.word[2 * k] = pair.x;
    raw.word[2 * k + 1] = pair.y;
  }
  return raw;
}

// The two channels of a head that a thread takes in the kernels for any layout.
// Those past rotary_dim are neighbours, of which the last may be past the head.
struct ChannelPair {
  template <typename P>
  TREADLE_DEVICE ChannelPair(const P& p, int64_t index)
      : rotates(index < p.rotary_dim / 2) {
    const bool apart = rotates && !p.interleaved;
    first = apart ? index : 2 * index;
    second = first + (apart ? p.rotary_dim / 2 : 1);
  }

  bool rotates;
  int64_t first, second;
};

// Where a warp takes a head of any layout, a lane has up to so many pairs.
inline constexpr int kMostPairs = 4;
// It takes so many heads at once.
template <int kPairs>
inline constexpr int kHeadsOfWarp = 2 * kMostPairs / kPairs;

// The channels of a lane's pairs: pair i has the channels 2i and 2i + 1.
template <int kPairs>
struct LaneChannels {
  template <typename P>
  TREADLE_DEVICE LaneChannels(const P& p, int lane, int head_size) {
    TREADLE_UNROLLED (c, 2 * kPairs) {
      const ChannelPair pair(p, lane + c / 2 * kWarp);
      const auto column =
          static_cast<int>(c % 2 == 0 ? pair.first : pair.second);
      exists[c] = column < head_size;
      // Reading another channel takes fewer registers than skipping the load.
      columns[c] = exists[c] ? column : 0;
    }
  }

  unsigned columns[2 * kPairs];
  bool exists[2 * kPairs];
};

inline Profile ProfileOf(const RotaryProblem& p,
                         std::initializer_list<const Heads*> others = {}) {
  return Profile(p.head_size)
      .AddHeads(
          {&p.query.in, &p.query.out, &p.key.in, &p.key.out, &p.cos, &p.sin})
      .AddHeads(others)
      .Add(p.query.weight)
      .Add(p.key.weight)
      .RequireForPacks(p.rotary_dim % kTwoPacks == 0);
}

// Whether one warp or part of it can both normalise and rotate a head.
inline bool NormFuses(const RotaryProblem& p, const Profile& profile) {
  return profile.packed() && p.head_size > 0 &&
         p.head_size <= kTwoPacks * kWarp;
}

inline int LanesOfHead(int64_t head_size) {
  return TeamSize<MixedAccess>(head_size, 2);
}

// A head's sum of squares, from those of each thread's two packs, which lie
// `slots` packs apart. They are added as rms_norm adds them, so that fusing
// changes no bit.
TREADLE_DEVICE float HeadSquares(float first, float second, int slot, int slots,
                                 int lanes) {
  if (slots != lanes) {
    const float moved = __shfl_sync(
        kAllLanes, second, slot - slots + (slot < slots ? lanes : 0), lanes);
    second = slot + lanes < 2 * slots ? moved : 0.0F;
    if (slot >= slots) first = moved;
  }
  return ReduceLanes<Sum>(first + second, lanes);
}

// The same where only the first `slots` threads hold packs that lie apart, and
// each of the others holds two neighbours.
TREADLE_DEVICE float PartlyRotatedSquares(float first, float second, int slot,
                                          int slots, int lanes) {
  const auto of_pack = [&](int pack) {
    const bool is_apart = pack < 2 * slots;
    const bool is_second = is_apart ? pack >= slots : pack % 2 == 1;
    const int holder = !is_apart ? pack / 2 : is_second ? pack - slots : pack;
    const float of_first = __shfl_sync(kAllLanes, first, holder, lanes);
    const float of_second = __shfl_sync(kAllLanes, second, holder, lanes);
    return is_second ? of_second : of_first;
  };
  return ReduceLanes<Sum>(of_pack(slot) + of_pack(slot + lanes), lanes);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ROTARY_CUH_
