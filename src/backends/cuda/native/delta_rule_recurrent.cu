#include <algorithm>
#include <cstdint>

#include "backends/common/delta_rule_walk.h"
#include "backends/cuda/native/delta_rule_recurrent.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {
namespace {

// In the forward a block holds a slab of a state's columns in registers. Four
// lanes share a column, and take turns with four rows each.
constexpr int kSlabWarps = 4;
constexpr int kSlab = 8 * kSlabWarps;
constexpr int kStagedTokens = 8;

template <int kRows>
struct alignas(16) StagedTokens {
  float query[kStagedTokens][kRows], key[kStagedTokens][kRows];
  float value[kStagedTokens][kSlab];
  float decay[kStagedTokens], beta[kStagedTokens];
};

// A warp loads a query or a key, and pads it with zeros.
template <int kRows>
TREADLE_DEVICE void StageNormalized(const DeltaRuleProblem& p, const Heads& x,
                                    int64_t offset, float (&to)[kRows]) {
  constexpr int kPacks = CeilDiv(kRows, kWarp * kPack);
  Floats own[kPacks];
  float squares = 0;
  TREADLE_UNROLLED (i, kPacks) {
    own[i] = GeneralAccess::Read<int>(GeneralAccess::At(x, offset),
                                      i * kWarp + threadIdx.x, p.key_width);
    squares += SumOfSquares(own[i]);
  }
  const float factor =
      p.normalizes ? rsqrtf(Sum::OverWarp(squares) + p.kNormEps) : 1;
  TREADLE_UNROLLED (i, kRows / kWarp)
    to[i * kWarp + threadIdx.x] = factor * own[i / kPack][i % kPack];
}

template <int kRows>
class ColumnQuarter {
 public:
  // Calls visit(entry, row).
  template <typename Visit>
  TREADLE_DEVICE void ForEach(Visit visit) {
    TREADLE_UNROLLED (i, kRows / 4)
      visit(entries_[i], i / 4 * 16 + threadIdx.x / 8 * 4 + i % 4);
  }

  // The whole column's product with a vector.
  TREADLE_DEVICE float Dot(const float* x) {
    float sums[4] = {};
    TREADLE_UNROLLED (i, kRows / 16) {
      const float4 quad = QuadOf(x, i);
      const float own[] = {quad.x, quad.y, quad.z, quad.w};
      TREADLE_UNROLLED (j, 4)
        sums[j] = fmaf(own[j], entries_[4 * i + j], sums[j]);
    }
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    sum += __shfl_xor_sync(kAllLanes, sum, 8);
    return sum + __shfl_xor_sync(kAllLanes, sum, 16);
  }

  TREADLE_DEVICE void Update(float decay, const float* key, float update) {
    TREADLE_UNROLLED (i, kRows / 16) {
      const float4 quad = QuadOf(key, i);
      const float own[] = {quad.x, quad.y, quad.z, quad.w};
      TREADLE_UNROLLED (j, 4)
        entries_[4 * i + j] = fmaf(own[j], update, decay * entries_[4 * i + j]);
    }
  }

 private:
  static TREADLE_DEVICE float4 QuadOf(const float* x, int i) {
    return reinterpret_cast<const float4*>(x)[4 * i + threadIdx.x / 8];
  }

  float entries_[kRows / 4];
};

template <int kRows>
__global__ void __launch_bounds__(kSlabWarps* kWarp)
    RecurrentKernel(const __grid_constant__ DeltaRuleProblem p,
                    Overlap overlap) {
  __shared__ StagedTokens<kRows> staged;
  const auto slabs = static_cast<unsigned>(CeilDiv(p.value_width, kSlab));
  const auto heads = static_cast<unsigned>(p.heads);
  const int first_column = blockIdx.x % slabs * kSlab;
  const unsigned head = blockIdx.x / slabs % heads;
  const unsigned key_head = head / (heads / static_cast<unsigned>(p.key_heads));
  const int own = threadIdx.y * 8 + threadIdx.x % 8,
            column = first_column + own;
  const bool has_column = column < p.value_width;
  WaitAndLaunchNext(overlap);
  const SequenceSpan sequence = p.sequences[blockIdx.x / slabs / heads];
  const auto entry_of = [&](const Heads& x, int row) {
    return static_cast<float*>(x.data) + x.Offset(sequence.index, head, row) +
           column * x.step;
  };

  ColumnQuarter<kRows> state;
  state.ForEach([&](float& entry, int row) {
    entry = p.state && has_column && row < p.key_width ? *entry_of(p.state, row)
                                                       : 0;
  });
  for (int64_t first = sequence.begin; first < sequence.end;
       first += kStagedTokens) {
    const auto count = static_cast<int>(
        std::min<int64_t>(sequence.end - first, kStagedTokens));
    const auto at = [&](const Heads& x, int t, int64_t which) {
      return x.Offset(sequence.batch, first + t, which);
    };
    // Each token has three jobs, so that one token's loads overlap too.
    for (int job = threadIdx.y; job < 3 * count; job += kSlabWarps) {
      const int t = job / 3;
      if (job % 3 < 2) {
        const Heads& x = job % 3 == 0 ? p.query : p.key;
        StageNormalized(p, x, at(x, t, key_head),
                        job % 3 == 0 ? staged.query[t] : staged.key[t]);
        continue;
      }
      const int loaded = first_column + threadIdx.x;
      const float log_decay = LoadFloat(p.log_decay, at(p.log_decay, t, head));
      const float beta = LoadFloat(p.beta, at(p.beta, t, head));
      staged.value[t][threadIdx.x] =
          loaded < p.value_width
              ? LoadFloat(p.value, at(p.value, t, head) + loaded * p.value.step)
              : 0;
      if (threadIdx.x == 0) {
        staged.decay[t] = expf(log_decay);
        staged.beta[t] = beta;
      }
    }
    __syncthreads();
    // One copy of the loop's body gives a token the same bits at any place.
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      const float decay = staged.decay[t];
      const float residual =
          fmaf(-decay, state.Dot(staged.key[t]), staged.value[t][own]);
      state.Update(decay, staged.key[t], staged.beta[t] * residual);
      const float out = p.scale * state.Dot(staged.query[t]);
      if (threadIdx.x < 8 && has_column)
        StoreFloat(p.out, at(p.out, t, head) + column * p.out.step, out);
    }
    __syncthreads();
  }
  state.ForEach([&](float& entry, int row) {
    if (p.state_out && has_column && row < p.key_width)
      *entry_of(p.state_out, row) = entry;
  });
}

struct BlockWalker {
  template <typename Body>
  static TREADLE_DEVICE void Share(int64_t count, const Body& body) {
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) body(i);
    __syncthreads();
  }
  static TREADLE_DEVICE float Load(const Vector& x, int64_t offset) {
    return LoadFloat(x, offset);
  }
  static TREADLE_DEVICE void Store(const Vector& x, int64_t offset,
                                   float value) {
    StoreFloat(x, offset, value);
  }
};

struct WalkParams : DeltaRuleBackwardProblem {
  float* scratch;
};

constexpr int kWalkThreads = 256;

__global__ void __launch_bounds__(kWalkThreads)
    WalkKernel(const __grid_constant__ WalkParams p, Overlap overlap) {
  WaitAndLaunchNext(overlap);
  for (int64_t task = blockIdx.x; task < p.sequences.count * p.key_heads;
       task += gridDim.x) {
    DeltaRuleWalk<BlockWalker, DeltaRuleBackwardProblem>(
        p, task, p.scratch + blockIdx.x * WalkFloats(p))
        .Run();
  }
}

int64_t WalkBlocks(const DeltaRuleBackwardProblem& p) {
  constexpr int64_t kMostFloats = int64_t{1} << 28;
  return std::min({p.sequences.count * p.key_heads,
                   int64_t{InfoOf(p.device.index).sm_count},
                   CeilDiv(kMostFloats, WalkFloats(p))});
}

}  // namespace

treadle_status RunRecurrent(const Context& context, const DeltaRuleProblem& p) {
  return Launch(p.key_width <= 128
                    ? RecurrentKernel<128>
                    : RecurrentKernel<DeltaRuleInputs::kMostWidth>,
                {p.sequences.count * p.heads * CeilDiv(p.value_width, kSlab),
                 dim3(kWarp, kSlabWarps)},
                context, p.device, p);
}

size_t RecurrentWorkspaceSize(const DeltaRuleBackwardProblem& p) {
  return WalkBlocks(p) * WalkFloats(p) * sizeof(float);
}

treadle_status RunRecurrent(const Context& context,
                            const DeltaRuleBackwardProblem& p) {
  return Launch(WalkKernel, {WalkBlocks(p), kWalkThreads}, context, p.device,
                WalkParams{p, static_cast<float*>(context.workspace)});
}

}  // namespace treadle::cuda
