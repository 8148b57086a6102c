// argmax: warps search segments of a row, and a second kernel picks among their
// winners.
#include <algorithm>

#include "backends/cuda/native/teams.cuh"
#include "ops/decode.h"

namespace treadle::cuda {
namespace {

struct alignas(16) Candidate {
  int64_t index = INT64_MAX;
  int32_t rank = INT32_MIN;

  // An integer with the order of the floats, where NaN is the largest and -0
  // equals 0.
  static TREADLE_DEVICE int32_t RankOf(float value) {
    const int32_t magnitude = __float_as_int(fabsf(value));
    return isnan(value) ? INT32_MAX : value < 0 ? -magnitude : magnitude;
  }

  TREADLE_DEVICE void Consider(const Candidate& other) {
    if (other.rank > rank || (other.rank == rank && other.index < index))
      *this = other;
  }

  TREADLE_DEVICE void ConsiderWarp() {
    TREADLE_UNROLLED (level, 5)
      Consider({__shfl_xor_sync(kAllLanes, index, 1 << level),
                __shfl_xor_sync(kAllLanes, rank, 1 << level)});
  }
};

// Keeps a NaN, which fmaxf would drop.
TREADLE_DEVICE float Largest(const Floats& values) {
  float most = values[0];
  TREADLE_UNROLLED (j, kPack - 1) most = AtLeast(most, values[j + 1]);
  return most;
}

constexpr int kLoads = 4;
constexpr int kWarpsOfBlock = 4;

struct ArgmaxParams : ArgmaxProblem {
  Divider segments;
  Candidate* winners;
};

template <typename A>
__global__ void __launch_bounds__(kWarpsOfBlock* kWarp)
    ArgmaxKernel(const __grid_constant__ ArgmaxParams p, Overlap overlap) {
  int64_t row = TeamIndex();
  const int64_t segment = p.segments.Split(row);
  if (row >= p.rows.count) return;
  const auto [x_at, out_at] = RowOffsets(p.rows, row, p.x, p.out);
  const Vector x = A::At(p.x, x_at);
  WaitAndLaunchNext(overlap);
  const auto values_of = [&](const typename A::Raw& raw, int64_t pack) {
    Floats values = A::Widen(raw, x);
    TREADLE_UNROLLED (j, kPack) {
      if (!A::kPacked && A::Column(pack, j) >= p.width)
        values[j] = MinusInfinity();
    }
    return values;
  };
  // A lane first finds its best pack, and only then the column in it.
  Candidate best;
  typename A::Raw best_raw = {};
  for (int64_t first = segment * kLoads * kWarp + threadIdx.x;
       A::Column(first, 0) < p.width;
       first += p.segments.divisor() * kLoads * kWarp) {
    typename A::Raw raw[kLoads];
    TREADLE_UNROLLED (k, kLoads)
      raw[k] = A::Load(x, first + k * kWarp, p.width);
    TREADLE_UNROLLED (k, kLoads) {
      const int64_t pack = first + k * kWarp;
      const int32_t rank = Candidate::RankOf(Largest(values_of(raw[k], pack)));
      if (rank > best.rank && A::Column(pack, 0) < p.width) {
        best = {pack, rank};
        best_raw = raw[k];
      }
    }
  }
  if (best.rank != INT32_MIN) {
    const int64_t pack = best.index;
    const Floats values = values_of(best_raw, pack);
    TREADLE_UNROLLED (j, kPack) {
      if (Candidate::RankOf(values[kPack - 1 - j]) == best.rank)
        best.index = A::Column(pack, kPack - 1 - j);
    }
  }
  best.ConsiderWarp();
  if (threadIdx.x != 0) return;
  if (p.segments.divisor() == 1) {
    StoreIndex(p.out, out_at, best.index);
  } else {
    p.winners[TeamIndex()] = best;
  }
}

__global__ void __launch_bounds__(kWarp)
    PickWinnerKernel(const __grid_constant__ ArgmaxParams p, Overlap overlap) {
  const auto [out_at] = RowOffsets(p.rows, blockIdx.x, p.out);
  const int segments = static_cast<int>(p.segments.divisor());
  WaitAndLaunchNext(overlap);
  Candidate best;
#pragma unroll 8
  for (int segment = threadIdx.x; segment < segments; segment += kWarp)
    best.Consider(Candidate(p.winners[blockIdx.x * segments + segment]));
  best.ConsiderWarp();
  if (threadIdx.x == 0) StoreIndex(p.out, out_at, best.index);
}

struct Argmax : NativeProvider {
  static int64_t Segments(const ArgmaxProblem& p) {
    const int64_t wanted = InfoOf(p.device.index).sm_count * 32 /
                           std::max<int64_t>(p.rows.count, 1);
    return std::max<int64_t>(
        std::min(wanted, p.width / (kLoads * kWarp * kPack)), 1);
  }

  static Answer Accepts(const Context& /*context*/, const ArgmaxProblem& p) {
    return Tuned(
        Segments(p) > 1 ? sizeof(Candidate) * p.rows.count * Segments(p) : 0);
  }

  static treadle_status Run(const Context& context, const ArgmaxProblem& p) {
    const int64_t segments = Segments(p);
    const ArgmaxParams params{p, Divider(segments),
                              static_cast<Candidate*>(context.workspace)};
    const auto kernel =
        Profile(p.width, true)
            .Add(p.rows, {&p.x})
            .Choose<kNoExtras>([]<typename A>(A) { return ArgmaxKernel<A>; });
    TREADLE_RETURN_IF_ERROR(Launch(kernel,
                                   TeamGrid(p.rows.count * segments, kWarp,
                                            kWarpsOfBlock * kWarp, p.device),
                                   context, p.device, params));
    return Launch(PickWinnerKernel,
                  {segments > 1 ? p.rows.count : 0, dim3(kWarp)}, context,
                  p.device, params);
  }
};
const Registration<Argmax, ArgmaxOps> kArgmax;

}  // namespace
}  // namespace treadle::cuda
