#include <algorithm>
#include <cstdint>

#include "backends/common/delta_rule_walk.h"
#include "backends/cuda/native/delta_rule_recurrent.cuh"
#include "backends/cuda/native/loaded_float.cuh"
#include "backends/cuda/native/profile.cuh"
#include "backends/cuda/native/reduce.cuh"
#include "backends/cuda/native/shared_tile.cuh"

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
  constexpr int kCount = kRows / kWarp;
  LoadedFloat loaded[kCount];
  TREADLE_UNROLLED (i, kCount) {
    const int row = i * kWarp + threadIdx.x;
    loaded[i] = StartLoad(x, offset + row * x.step, row < p.key_width);
  }
  float squares = 0;
  TREADLE_UNROLLED (i, kCount)
    squares = fmaf(loaded[i].Of(x), loaded[i].Of(x), squares);
  const float factor =
      p.normalizes ? rsqrtf(Sum::OverWarp(squares) + p.kNormEps) : 1;
  TREADLE_UNROLLED (i, kCount)
    to[i * kWarp + threadIdx.x] = factor * loaded[i].Of(x);
}

// A warp's own columns are a quarter of a line, so aligned states move in whole
// lines through shared memory.
class StagedSlab {
 public:
  static constexpr int kRows = 128;

  static bool Serves(const DeltaRuleProblem& p) {
    return p.key_width == kRows && p.value_width % kSlab == 0 &&
           Profile(p.value_width).AddHeads({&p.state, &p.state_out}).packed();
  }

  // It is zeros if there is no state.
  TREADLE_DEVICE void StartLoading(const Heads& x, int64_t offset) {
    ForQuads(x, offset, [&](float4& own, const float4* stored) {
      StartCopy<16>(SharedAddress(&own), stored, x.data != nullptr);
    });
  }
  TREADLE_DEVICE void Store(const Heads& x, int64_t offset) {
    ForQuads(x, offset, [](float4& own, float4* stored) { *stored = own; });
  }

  // For a row of the thread's ColumnQuarter.
  TREADLE_DEVICE float& Own(int row) {
    return At(row, threadIdx.x / 8, threadIdx.y * 8 + threadIdx.x % 8);
  }

 private:
  // The row's `quarter` permutes it, so that a warp's four lie in other banks.
  TREADLE_DEVICE float& At(int row, int quarter, int column) {
    return entries_[row][column ^ quarter * 8];
  }

  template <typename Visit>
  TREADLE_DEVICE void ForQuads(const Heads& x, int64_t offset, Visit visit) {
    const int row = threadIdx.y * 4 + threadIdx.x / 8;
    const int column = threadIdx.x % 8 * 4;
    float* stored =
        static_cast<float*>(x.data) + offset + row * x.head_stride + column;
    TREADLE_UNROLLED (i, kRows / 16) {
      visit(reinterpret_cast<float4&>(At(16 * i + row, threadIdx.y, column)),
            reinterpret_cast<float4*>(stored));
      stored += 16 * x.head_stride;
    }
  }

  alignas(16) float entries_[kRows][kSlab];
};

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

template <int kRows, bool kIsStaged = false>
__global__ void __launch_bounds__(kSlabWarps* kWarp, kIsStaged ? 6 : 1)
    RecurrentKernel(const __grid_constant__ DeltaRuleProblem p,
                    Overlap overlap) {
  __shared__ StagedTokens<kRows> staged;
  [[maybe_unused]] __shared__ StagedSlab slab;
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
  const auto slab_in = [&](const Heads& x) {
    return x.Offset(sequence.index, head, 0) + first_column * x.step;
  };
  const auto column_in = [&](const Heads& x) {
    return static_cast<float*>(x.data) + slab_in(x) + own * x.step;
  };

  ColumnQuarter<kRows> state;
  if constexpr (kIsStaged) {
    slab.StartLoading(p.state, slab_in(p.state));
  } else {
    const float* const from = column_in(p.state);
    const int rows = p.state && has_column ? p.key_width : 0;
    state.ForEach([&](float& entry, int row) {
      entry = row < rows ? from[row * p.state.head_stride] : 0;
    });
  }
  // An empty sequence has one turn, which only takes the state.
  for (int64_t first = sequence.begin;
       first < sequence.end || first == sequence.begin;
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
      const LoadedFloat log_decay =
          StartLoad(p.log_decay, at(p.log_decay, t, head));
      const LoadedFloat beta = StartLoad(p.beta, at(p.beta, t, head));
      const LoadedFloat value =
          StartLoad(p.value, at(p.value, t, head) + loaded * p.value.step,
                    loaded < p.value_width);
      staged.value[t][threadIdx.x] = value.Of(p.value);
      if (threadIdx.x == 0) {
        staged.decay[t] = expf(log_decay.Of(p.log_decay));
        staged.beta[t] = beta.Of(p.beta);
      }
    }
    WaitForCopies();
    __syncthreads();
    if (kIsStaged && first == sequence.begin)
      state.ForEach([&](float& entry, int row) { entry = slab.Own(row); });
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
  if (!p.state_out) return;
  if constexpr (kIsStaged) {
    state.ForEach([&](float entry, int row) { slab.Own(row) = entry; });
    __syncthreads();
    slab.Store(p.state_out, slab_in(p.state_out));
  } else {
    float* const to = column_in(p.state_out);
    state.ForEach([&](float entry, int row) {
      if (has_column && row < p.key_width)
        to[row * p.state_out.head_stride] = entry;
    });
  }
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
  return Launch(StagedSlab::Serves(p) ? RecurrentKernel<StagedSlab::kRows, true>
                : p.key_width <= 128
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
