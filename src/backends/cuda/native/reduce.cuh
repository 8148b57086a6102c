// Reductions over a warp or a team, each in an order that the team's size
// fixes.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_REDUCE_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_REDUCE_CUH_

#include <cstdint>

#include "backends/cuda/native/teams.cuh"

namespace treadle::cuda {

struct Sum {
  static TREADLE_DEVICE float Identity() { return 0; }
  static TREADLE_DEVICE float Combine(float a, float b) { return a + b; }
  static TREADLE_DEVICE float OverWarp(float value) {
    TREADLE_UNROLLED (level, 5)
      value += __shfl_xor_sync(kAllLanes, value, 1 << level);
    return value;
  }
};

// Not for NaNs.
struct Max {
  static TREADLE_DEVICE float Identity() { return MinusInfinity(); }
  static TREADLE_DEVICE float Combine(float a, float b) { return fmaxf(a, b); }
  static TREADLE_DEVICE float OverWarp(float value) {
    // Maps a float's bits to an integer with the same order, and back, since
    // the warp's reduction instruction takes integers.
    const auto flip = [](int bits) {
      return bits ^ ((bits >> 31) & INT32_MAX);
    };
    return __int_as_float(
        flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(value)))));
  }
};

// Over aligned groups of `lanes` lanes, a power of two. The whole warp calls
// it.
template <typename Op>
TREADLE_DEVICE float ReduceLanes(float value, unsigned lanes) {
  if (lanes >= kWarp) return Op::OverWarp(value);
  TREADLE_UNROLLED (level, 4) {
    const float other = __shfl_xor_sync(kAllLanes, value, 1 << level);
    if ((1U << level) < lanes) value = Op::Combine(value, other);
  }
  return value;
}

// Reduces kCount values, each over aligned groups of kLanes lanes. Lane i gets
// the result for value i % kCount. It takes far fewer shuffles than to give
// every lane all of them.
template <typename Op, int kLanes, int kCount>
TREADLE_DEVICE float ReduceOneEach(const float (&values)[kCount], int bit = 1) {
  if constexpr (kCount == 1) {
    float own = values[0];
#pragma unroll
    for (; bit < kLanes; bit *= 2)
      own = Op::Combine(own, __shfl_xor_sync(kAllLanes, own, bit));
    return own;
  } else {
    const bool is_high = (threadIdx.x & bit) != 0;
    float merged[kCount / 2];
    TREADLE_UNROLLED (i, kCount / 2) {
      const float low = values[2 * i], high = values[2 * i + 1];
      merged[i] =
          Op::Combine(is_high ? high : low,
                      __shfl_xor_sync(kAllLanes, is_high ? low : high, bit));
    }
    return ReduceOneEach<Op, kLanes>(merged, 2 * bit);
  }
}

// Passes one value from each warp of a team to all its threads, through shared
// memory. A kernel numbers its exchanges with turns 0, 1, 2... They alternate
// between two buffers, so each needs only one barrier.
class WarpExchange {
 public:
  // A kernel whose teams may span a cluster calls this first.
  static TREADLE_DEVICE void Prepare() {
#if __CUDA_ARCH__ >= 900
    if (!IsSplit()) return;
    if (threadIdx.x < kSlots)
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Barrier(threadIdx.x))
          : "memory");
    asm volatile(
        "fence.mbarrier_init.release.cluster;"
        "barrier.cluster.arrive.relaxed.aligned;"
        "barrier.cluster.wait.aligned;" ::
            : "memory");
#endif
  }

  // `each` is the number of values from each warp, 1 or 2.
  TREADLE_DEVICE explicit WarpExchange(unsigned turn, unsigned each = 1)
      : turn_(turn),
        each_(each),
        warps_(each * TeamThreads() / kWarp),
        values_(Memory().values[turn % kSlots] +
                threadIdx.y * ((warps_ + 3) & ~3U)) {}

  // With two values, even lanes hold the first and odd lanes the second.
  TREADLE_DEVICE void Post(float value) const {
    const unsigned lane = threadIdx.x % kWarp;
    float* own =
        values_ + (ThreadInTeam() + lane % each_ * TeamThreads()) / kWarp;
    if (!IsSplit()) {
      if (lane < each_) *own = value;
      return;
    }
#if __CUDA_ARCH__ >= 900
    // Writes into each block's shared memory. Unlike a barrier over the
    // cluster, this does not wait for stores to global memory.
    if (const unsigned block = lane / each_; block < gridDim.y) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 "
          "[%0], %1, [%2];" ::"r"(InBlock(SharedAddress(own), block)),
          "r"(__float_as_uint(value)), "r"(InBlock(Barrier(turn_), block))
          : "memory");
    }
    if (threadIdx.x == 0)
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
              Barrier(turn_)),
          "r"(4 * warps_)
          : "memory");
#endif
  }

  TREADLE_DEVICE void Await() const {
    if (!IsSplit()) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done;"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(Barrier(turn_)),
        "r"(turn_ / kSlots % 2)
        : "memory");
#endif
  }

  template <typename Op>
  TREADLE_DEVICE float Combined() const {
    const auto of_four = [&](unsigned first) {
      const float4 quad = *reinterpret_cast<const float4*>(values_ + first);
      const auto given = [&](float value, unsigned i) {
        return first + i < warps_ ? value : Op::Identity();
      };
      return Op::Combine(Op::Combine(given(quad.x, 0), given(quad.y, 1)),
                         Op::Combine(given(quad.z, 2), given(quad.w, 3)));
    };
    if (warps_ <= 8) return Op::Combine(of_four(0), of_four(4));
    if (warps_ <= 16) {
      return Op::Combine(Op::Combine(of_four(0), of_four(4)),
                         Op::Combine(of_four(8), of_four(12)));
    }
    float value = of_four(threadIdx.x % 8 * 4);
    if (warps_ > 32)
      value = Op::Combine(value, of_four(32 + threadIdx.x % 8 * 4));
    TREADLE_UNROLLED (level, 3)
      value = Op::Combine(value, __shfl_xor_sync(kAllLanes, value, 1 << level));
    return value;
  }

 private:
  static constexpr unsigned kSlots = 2;

  struct alignas(16) Shared {
    float values[kSlots][72];  // 16 teams of 2 warps, padded, or 64 warps.
    uint64_t barriers[kSlots];
  };

  static TREADLE_DEVICE Shared& Memory() {
    __shared__ Shared shared;
    return shared;
  }
  static TREADLE_DEVICE bool IsSplit() { return gridDim.y > 1; }
  static TREADLE_DEVICE uint32_t Barrier(unsigned turn) {
    return SharedAddress(Memory().barriers + turn % kSlots);
  }
  static TREADLE_DEVICE uint32_t InBlock(uint32_t address,
                                         [[maybe_unused]] unsigned block) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
    return address;
  }

  unsigned turn_, each_, warps_;
  float* values_;
};

// Combines the values of a team's warps.
template <typename Op>
TREADLE_DEVICE float ReduceWarps(float value, unsigned turn,
                                 unsigned each = 1) {
  const WarpExchange exchange(turn, each);
  exchange.Post(value);
  exchange.Await();
  return exchange.Combined<Op>();
}

// The same for a sum and another value, which takes turn + 1. Within a block,
// one barrier serves both.
template <typename Op>
TREADLE_DEVICE float2 SumAndReduceWarps(float sum, float other, unsigned turn,
                                        unsigned each = 1) {
  const WarpExchange sums(turn, each), others(turn + 1);
  sums.Post(sum);
  others.Post(other);
  sums.Await();
  if (gridDim.y > 1) others.Await();
  const float reduced = others.Combined<Op>();
  return {sums.Combined<Sum>(), reduced};
}

// Gives each thread its team's total. The whole block calls it, with turns 0,
// 1, 2...
template <typename Op>
TREADLE_DEVICE float ReduceTeam(float value, unsigned turn = 0) {
  value = ReduceLanes<Op>(value, blockDim.x);
  if (TeamThreads() <= kWarp) return value;
  return ReduceWarps<Op>(value, turn);
}

// Two sums in the time of one, each in ReduceTeam's order. It uses turns 0 and
// 1, and a kernel calls it once.
TREADLE_DEVICE float2 TwoTeamSums(float first, float second) {
  TREADLE_UNROLLED (level, 5) {
    const float others[] = {__shfl_xor_sync(kAllLanes, first, 1 << level),
                            __shfl_xor_sync(kAllLanes, second, 1 << level)};
    if ((1U << level) < blockDim.x) {
      first += others[0];
      second += others[1];
    }
  }
  if (TeamThreads() <= kWarp) return {first, second};
  return SumAndReduceWarps<Sum>(first, second, 0);
}

// The first part of TeamSum, within a warp. A thread with four packs adds in
// the order of two threads with two packs each, half a team apart. Their two
// totals go to the even and the odd lanes. A warp with six adds as four warps.
template <int kHeld>
TREADLE_DEVICE float SumOverLanes(const float (&of_pack)[kHeld]) {
  if constexpr (kHeld <= 2) {
    return ReduceLanes<Sum>(
        kHeld == 1 ? of_pack[0] : of_pack[0] + of_pack[kHeld - 1], blockDim.x);
  } else if constexpr (kHeld > 4) {
    float of_warp[4];
    TREADLE_UNROLLED (k, 4)
      of_warp[k] = of_pack[k] + (k + 4 < kHeld ? of_pack[k + 4] : 0.0F);
    return ReduceLanes<Sum>(ReduceOneEach<Sum, kWarp>(of_warp), 4);
  } else {
    const float first = of_pack[0] + of_pack[2];
    const float second = of_pack[1] + of_pack[3];
    if (blockDim.x == 1) return first + second;
    const bool odd = threadIdx.x % 2 == 1;
    float value = (odd ? second : first) +
                  __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
    TREADLE_UNROLLED (level, 4) {
      const float other = __shfl_xor_sync(kAllLanes, value, 2 << level);
      if ((2U << level) < blockDim.x) value += other;
    }
    return TeamThreads() <= kWarp ? value + __shfl_xor_sync(kAllLanes, value, 1)
                                  : value;
  }
}

// The sum over all packs of a team. If `most` is given, it becomes the team's
// maximum. That uses turn + 1, and adds little latency.
template <int kHeld>
TREADLE_DEVICE float TeamSum(const float (&of_pack)[kHeld], unsigned turn = 0,
                             float* most = nullptr) {
  if (most != nullptr) *most = ReduceLanes<Max>(*most, blockDim.x);
  const float sum = SumOverLanes(of_pack);
  if (TeamThreads() <= kWarp) return sum;
  constexpr unsigned kEach = kHeld == 4 ? 2 : 1;
  if (most == nullptr) return ReduceWarps<Sum>(sum, turn, kEach);
  const float2 both = SumAndReduceWarps<Max>(sum, *most, turn, kEach);
  *most = both.y;
  return both.x;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_REDUCE_CUH_
