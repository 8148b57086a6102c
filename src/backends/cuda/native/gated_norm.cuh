// Chooses the teams of the gated norm and its gradient.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_GATED_NORM_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_GATED_NORM_CUH_

#include <cstdint>

#include "backends/cuda/native/normalize.cuh"
#include "ops/gated_norm.h"

namespace treadle::cuda::gated_norm {

// Unaligned rows need fewer registers, and gain from staying in one block.
template <typename A>
inline constexpr int kBlock = A::kHalf && A::kSingles ? 640 : 512;

template <typename A>
inline constexpr int kHeld = A::kHalf && A::kPacked ? 2 : 1;

// For a weight whose dtype is read at run time, so that an f32 weight leaves
// 16-bit rows their own kernel.
template <typename A>
using AnyDtype = Access<kAnyFloat, A::kLayout>;

// Whether the rows' own Access serves the weight or its gradient. A kernel that
// knows the weight's dtype takes up to a fifth fewer instructions.
inline bool IsLikeRows(const GatedNormInputs& p, const Vector& weight) {
  return !weight || (weight.dtype == p.x.dtype && weight.step == 1);
}

// Calls body(access, team). A kernel for one 16-bit dtype needs the whole row
// in registers. The others read what does not fit again. A thread holds
// `unaligned_packs` of an unaligned 16-bit row.
template <typename Body>
auto ChooseTeam(const GatedNormInputs& p, Profile profile, int unaligned_packs,
                Body body) {
  const auto team_of = [&]<typename A>(A) {
    const int held = A::kHalf && A::kSingles ? unaligned_packs : kHeld<A>;
    return SpanningTeamOf<A>(p.width, held, kBlock<A>);
  };
  const int largest_cluster = HasHopperKernels(p.device.index) ? 4 : 1;
  profile.RequireForPacks(Profile(p.width).Add(p.weight).packed());
  return profile.Choose<kUnaligned>([&]<typename A>(A access) {
    const SpanningTeam team = team_of(access);
    return team.blocks <= largest_cluster
               ? body(access, team)
               : body(AnyDtype<A>(), team_of(AnyDtype<A>()));
  });
}

// Where rows are few, a call takes as long as one thread does. So a team of
// twice the size gives each thread one pack instead of two. That pays until the
// usual teams would give each multiprocessor `most_threads`.
inline bool DoublesTeam(const GatedNormInputs& p, const SpanningTeam& team,
                        int64_t most_threads) {
  return team.blocks == 1 && p.rows.count > 0 &&
         p.rows.count <= most_threads * InfoOf(p.device.index).sm_count /
                             team.threads_of_block;
}

}  // namespace treadle::cuda::gated_norm

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_GATED_NORM_CUH_
