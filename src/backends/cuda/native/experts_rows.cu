// The steps of experts that are no products.
#include "backends/cuda/native/experts.cuh"
#include "backends/cuda/native/reduce.cuh"

namespace treadle::cuda {
namespace {

constexpr int kRowWarps = 8;  // In a block.

// Calls launch(access), with packs if the rows allow them.
template <typename Launcher>
treadle_status WithAccess(bool is_aligned, DataType dtype, Launcher launch) {
  if (!is_aligned || dtype == kF32) return launch(GeneralAccess());
  return dtype == kBF16 ? launch(Access<kBF16, Layout::kPacks>())
                        : launch(Access<kF16, Layout::kPacks>());
}

template <typename A>
TREADLE_HOST_DEVICE int WarpsAcross(int64_t width) {
  // Rows with no column still have their slots to clear.
  return static_cast<int>(CeilDiv(A::PackCount(width > 0 ? width : 1), kWarp));
}

template <typename A>
__global__ void __launch_bounds__(kRowWarps* kWarp)
    CombineKernel(const __grid_constant__ StepParams<Combination> p,
                  Overlap overlap) {
  constexpr int kAtOnce = A::kPacked ? 8 : 2;
  const Choices& choices = p.sorted.choices;
  const int across = WarpsAcross<A>(p.width), width = static_cast<int>(p.width);
  const int64_t warp = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int token = static_cast<int>(warp / across);
  const int pack = static_cast<int>(warp % across * kWarp + threadIdx.x);
  WaitAndLaunchNext(overlap);
  if (token >= choices.tokens) return;
  Floats sums = {};
  for (int first = 0; first < choices.top_k; first += kAtOnce) {
    // A lane reads one choice for the warp.
    const int own = first + threadIdx.x % kAtOnce;
    const bool exists = own < choices.top_k;
    const float weight = exists ? WeightOf(p.weights, token, own) : 0;
    const unsigned counted =
        __ballot_sync(kAllLanes, exists && ExpertOf(choices, token, own) >= 0);
    typename A::Raw rows[kAtOnce];
    TREADLE_UNROLLED (j, kAtOnce) {
      const int64_t slot = token * choices.top_k + first + j;
      rows[j] = A::Load(A::At(p.rows, slot * p.rows.stride), pack,
                        counted >> j & 1 ? width : 0);
    }
    TREADLE_UNROLLED (j, kAtOnce) {
      const float factor = __shfl_sync(kAllLanes, weight, j);
      if ((counted >> j & 1) == 0) continue;
      const Floats row = A::Widen(rows[j], p.rows);
      TREADLE_UNROLLED (i, kPack) sums[i] = fmaf(factor, row[i], sums[i]);
    }
    if (!p.projected || counted == kAllLanes) continue;
    const int cleared = static_cast<int>(p.projected_width);
    for (int j = 0; j < min(kAtOnce, choices.top_k - first); ++j) {
      if (counted >> j & 1) continue;
      const Vector row = p.projected.At(token * choices.top_k + first + j);
      for (int at = pack; at < A::PackCount(cleared); at += across * kWarp)
        A::Write(row, at, cleared, Floats{});
    }
  }
  A::Write(p.out.At(token), pack, width, sums);
}

struct GateAndUp {
  Floats gate, up;
};

// Where gate and up alternate, a pack of each is two packs of the row.
template <typename A>
TREADLE_DEVICE GateAndUp ReadGateAndUp(const ExpertGate& form,
                                       const StridedRows& x, int slot,
                                       int pack) {
  const int inner = static_cast<int>(form.inner);
  if (A::kPacked && form.is_interleaved) {
    GateAndUp both;
    TREADLE_UNROLLED (half, 2) {
      const Floats pairs = A::Read(x.At(slot), 2 * pack + half, 2 * inner);
      TREADLE_UNROLLED (i, kPack / 2) {
        both.gate[half * kPack / 2 + i] = pairs[2 * i];
        both.up[half * kPack / 2 + i] = pairs[2 * i + 1];
      }
    }
    return both;
  }
  return {A::Read(form.Gate(x, slot), pack, inner),
          A::Read(form.Up(x, slot), pack, inner)};
}

template <typename A>
TREADLE_DEVICE void WriteGateAndUp(const ExpertGate& form, const StridedRows& x,
                                   int slot, int pack, const GateAndUp& both) {
  const int inner = static_cast<int>(form.inner);
  if (A::kPacked && form.is_interleaved) {
    TREADLE_UNROLLED (half, 2) {
      Floats pairs;
      TREADLE_UNROLLED (i, kPack / 2) {
        pairs[2 * i] = both.gate[half * kPack / 2 + i];
        pairs[2 * i + 1] = both.up[half * kPack / 2 + i];
      }
      A::Write(x.At(slot), 2 * pack + half, 2 * inner, pairs);
    }
    return;
  }
  A::Write(form.Gate(x, slot), pack, inner, both.gate);
  A::Write(form.Up(x, slot), pack, inner, both.up);
}

// A warp for each slot.
template <typename A>
__global__ void __launch_bounds__(kRowWarps* kWarp)
    GateGradientsKernel(const __grid_constant__ StepParams<GateGradients> p,
                        Overlap overlap) {
  const Choices& choices = p.sorted.choices;
  const int slot = blockIdx.x * kRowWarps + threadIdx.y;
  const int token = slot / choices.top_k, choice = slot % choices.top_k;
  const int inner = static_cast<int>(p.gate.inner);
  const int width = static_cast<int>(p.width);
  WaitAndLaunchNext(overlap);
  if (slot >= choices.slots()) return;
  const int expert = ExpertOf(choices, token, choice);
  const float weight = WeightOf(choices.weights, token, choice);
  const float limit = p.gate.options.limit;
  float sum = 0;
  for (int pack = threadIdx.x; expert >= 0 && pack < A::PackCount(inner);
       pack += kWarp) {
    const auto raw = A::Load(p.hidden.At(slot), pack, inner);
    const GateAndUp in = ReadGateAndUp<A>(p.gate, p.projected, slot, pack);
    const Floats unweighted = A::Widen(raw, p.hidden);
    GateAndUp grads;
    Floats hidden;
    TREADLE_UNROLLED (i, kPack) {
      const GatedValue x = Gated<A::kHalf>(p.gate, in.gate[i], in.up[i]);
      const float grad = weight * unweighted[i];
      sum = fmaf(unweighted[i], x.active * x.factor, sum);
      grads.gate[i] = in.gate[i] > limit ? 0 : grad * x.factor * x.slope;
      grads.up[i] = fabsf(in.up[i]) > limit ? 0 : grad * x.active;
      hidden[i] = weight * (x.active * x.factor);
    }
    WriteGateAndUp<A>(p.gate, p.grad_projected, slot, pack, grads);
    A::Write(p.hidden.At(slot), pack, inner, hidden);
  }
  if (!p.grad_weights) return;
  for (int pack = threadIdx.x;
       expert >= 0 && p.down_bias && pack < A::PackCount(width);
       pack += kWarp) {
    const Floats grad = A::Read(p.grad_out.At(token), pack, width);
    const Floats bias = A::Read(p.down_bias.At(expert), pack, width);
    TREADLE_UNROLLED (i, kPack) sum = fmaf(grad[i], bias[i], sum);
  }
  sum = Sum::OverWarp(sum);
  if (threadIdx.x == 0) StoreFloat(p.grad_weights.At(token, choice), 0, sum);
}

// A block takes a warp's width of one expert, and its warps share the rows.
template <typename A>
__global__ void __launch_bounds__(kRowWarps* kWarp)
    BiasGradientKernel(const __grid_constant__ StepParams<BiasGradient> p,
                       Overlap overlap) {
  __shared__ float of_warp[kRowWarps][kPack][kWarp];
  const int across = WarpsAcross<A>(p.width), width = static_cast<int>(p.width);
  const int expert = blockIdx.x / across, top_k = p.sorted.choices.top_k;
  const int pack = blockIdx.x % across * kWarp + threadIdx.x;
  WaitAndLaunchNext(overlap);
  Floats sums = {};
  const int end = p.sorted.starts[expert + 1];
#pragma unroll 4
  for (int at = p.sorted.starts[expert] + threadIdx.y; at < end;
       at += kRowWarps) {
    const int slot = p.sorted.slots[at], token = p.sorted.tokens[at];
    const float weight = WeightOf(p.weights, token, slot - token * top_k);
    const Floats row =
        A::Read(p.rows.At(p.rows.are_tokens ? token : slot), pack, width);
    TREADLE_UNROLLED (i, kPack) sums[i] = fmaf(weight, row[i], sums[i]);
  }
  TREADLE_UNROLLED (i, kPack) of_warp[threadIdx.y][i][threadIdx.x] = sums[i];
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int warp = 1; warp < kRowWarps; ++warp)
    TREADLE_UNROLLED (i, kPack) sums[i] += of_warp[warp][i][threadIdx.x];
  A::Write(p.out.At(expert), pack, width, sums);
}

}  // namespace

treadle_status ExpertSteps::Run(const Combination& p) const {
  const bool is_aligned = HasAlignedRows(p.out, p.width) &&
                          HasAlignedRows(p.projected, p.projected_width);
  return WithAccess(is_aligned, dtype_, [&]<typename A>(A) {
    const int64_t warps =
        int64_t{sorted_.choices.tokens} * WarpsAcross<A>(p.width);
    return Launch(CombineKernel<A>,
                  {CeilDiv(warps, kRowWarps), dim3(kWarp, kRowWarps)}, context_,
                  device_, StepParams<Combination>{p, sorted_});
  });
}

treadle_status ExpertSteps::Run(const GateGradients& p) const {
  const bool is_aligned = HasAlignedRows(p.projected, p.gate.inner) &&
                          HasAlignedRows(p.grad_out, p.width) &&
                          HasAlignedRows(p.down_bias, p.width);
  return WithAccess(is_aligned, dtype_, [&]<typename A>(A) {
    return Launch(
        GateGradientsKernel<A>,
        {CeilDiv(sorted_.choices.slots(), kRowWarps), dim3(kWarp, kRowWarps)},
        context_, device_, StepParams<GateGradients>{p, sorted_});
  });
}

treadle_status ExpertSteps::Run(const BiasGradient& p) const {
  const bool is_aligned =
      HasAlignedRows(p.rows, p.width) && HasAlignedRows(p.out, p.width);
  return WithAccess(is_aligned, dtype_, [&]<typename A>(A) {
    return Launch(BiasGradientKernel<A>,
                  {int64_t{sorted_.choices.experts} * WarpsAcross<A>(p.width),
                   dim3(kWarp, kRowWarps)},
                  context_, device_, StepParams<BiasGradient>{p, sorted_});
  });
}

}  // namespace treadle::cuda
