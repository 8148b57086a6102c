// The gradient of qk_norm_rotary. Resident blocks each stride over the query's
// or the key's heads, and keep their partial sum of that weight's gradient in
// registers.
#include <algorithm>

#include "backends/cuda/native/loaded_float.cuh"
#include "backends/cuda/native/partials.cuh"
#include "backends/cuda/native/rotary.cuh"
#include "ops/rotary.h"

namespace treadle::cuda {
namespace {

using Problem = QkNormRotaryBackwardProblem;

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 2;

struct Side : RotarySide {
  Heads x;
  Divider heads_of_token;
  int64_t count;  // Of groups of heads, which a team takes together.
  int blocks;
  int64_t tokens_ahead;        // From one turn of a team to its next.
  int64_t prefetching_tokens;  // The first so many prefetch that far ahead.
};

struct Params {
  Side sides[2];
  Heads cos, sin;
  Divider tokens_of_batch;
  float* partials;  // A row for each block.
  int width;
  float inverse_width, eps, weight_offset;
  int rotary_dim;
  bool interleaved;
};

// Adds up the sums that the block's warps have stored, and stores them.
template <int kWarps, int kColumns>
TREADLE_DEVICE void AddWarps(const float (&of_warp)[kWarps][kColumns],
                             int width, float* partial) {
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < width;
       column += kThreads) {
    float sum = 0;
    TREADLE_UNROLLED (warp, kWarps) sum += of_warp[warp][column];
    partial[column] = sum;
  }
}

// Adds up the sums of the block's teams, column by column, and stores them.
TREADLE_DEVICE void WritePartial(Floats (&sums)[2], int width, float* partial) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ alignas(16) float of_warp[kWarps][kTwoPacks * kWarp];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (unsigned gap = blockDim.x; gap < kWarp; gap *= 2) {
    TREADLE_UNROLLED (j, kTwoPacks)
      sums[j / kPack][j % kPack] +=
          __shfl_xor_sync(kAllLanes, sums[j / kPack][j % kPack], gap);
  }
  const int slots = width / kTwoPacks;
  if (static_cast<int>(thread % kWarp) < slots) {
    TREADLE_UNROLLED (k, 2)
      Access<kF32, Layout::kPacks>::Write(
          {of_warp[thread / kWarp]}, static_cast<int>(threadIdx.x) + k * slots,
          width, sums[k]);
  }
  AddWarps(of_warp, width, partial);
}

template <typename A, bool kInterleaved>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    QkNormRotaryBackwardKernel(const __grid_constant__ Params p,
                               Overlap overlap) {
  using Raw = typename A::Raw;
  const bool is_key = static_cast<int>(blockIdx.x) >= p.sides[0].blocks;
  const Side& side = p.sides[is_key ? 1 : 0];
  const int64_t block = blockIdx.x - (is_key ? p.sides[0].blocks : 0);
  const int lanes = blockDim.x;
  const int slots = p.width / kTwoPacks;
  const auto own_pack = [&](int k) {
    return static_cast<int>(threadIdx.x) + k * slots;
  };
  // A thread's part of one head, loaded an iteration before its use.
  struct Loaded {
    Raw x[2], grad[2], cos, sin;
    Vector out;
    int width;
  };
  const auto load = [&](int64_t first) {
    int64_t batch = first + threadIdx.y;
    Loaded in;
    in.width = batch < side.count && own_pack(0) < slots ? p.width : 0;
    const int64_t head = side.heads_of_token.Split(batch);
    const int64_t token = p.tokens_of_batch.Split(batch);
    const auto row = [&](const Heads& heads) {
      return A::At(heads, heads.Offset(batch, token, head));
    };
    TREADLE_UNROLLED (k, 2) {
      in.x[k] = A::Load(row(side.x), own_pack(k), in.width);
      in.grad[k] = A::Load(row(side.in), own_pack(k), in.width);
    }
    if constexpr (kInterleaved) {
      in.cos =
          LoadForNeighbours<A>(row(p.cos), own_pack(0), own_pack(1), in.width);
      in.sin =
          LoadForNeighbours<A>(row(p.sin), own_pack(0), own_pack(1), in.width);
    } else {
      in.cos = A::Load(row(p.cos), own_pack(0), in.width);
      in.sin = A::Load(row(p.sin), own_pack(0), in.width);
    }
    // Each thread takes another cache line of the turn after this one.
    const int column = static_cast<int>(threadIdx.x) * 64;
    const bool prefetches =
        A::kHalf && column < in.width && token < side.prefetching_tokens;
    for (const Heads* heads : {&side.x, &side.in}) {
      PrefetchToL2If(
          prefetches,
          A::At(row(*heads), side.tokens_ahead * heads->token_stride + column)
              .data);
    }
    in.out = row(side.out);
    return in;
  };
  WaitAndLaunchNext(overlap);

  const int64_t step = side.blocks * blockDim.y;
  Loaded next = load(block * blockDim.y);
  Floats scales[2];
  TREADLE_UNROLLED (k, 2)
    scales[k] = A::Scale(A::LoadWeight(side.weight, own_pack(k), p.width),
                         side.weight, p.weight_offset);
  Floats sums[2] = {};
#pragma unroll 1
  for (int64_t first = block * blockDim.y; first < side.count; first += step) {
    const Vector out = next.out;
    const int width = next.width;
    Floats x[2] = {A::Widen(next.x[0], side.x), A::Widen(next.x[1], side.x)};
    Floats grad[2] = {A::Widen(next.grad[0], side.in),
                      A::Widen(next.grad[1], side.in)};
    const Floats cos = A::Widen(next.cos, p.cos);
    Floats sin = A::Widen(next.sin, p.sin);
    if constexpr (kInterleaved) {
      TREADLE_UNROLLED (j, kPack) sin[j] = -sin[j];
      RotateNeighbours(grad[0], grad[1], cos, sin);
    } else {
      TREADLE_UNROLLED (j, kPack)
        RotatePair(grad[0][j], grad[1][j], cos[j], -sin[j]);
    }
    next = load(first + step);

    const float squares =
        ReduceLanes<Sum>(SumOfSquares(x[0]) + SumOfSquares(x[1]), lanes);
    const float rstd = width > 0 ? Rstd(squares, p.inverse_width, p.eps) : 0.0F;
    float dot = 0;
    TREADLE_UNROLLED (k, 2) {
      TREADLE_UNROLLED (j, kPack) {
        x[k][j] *= rstd;
        sums[k][j] = fmaf(grad[k][j], x[k][j], sums[k][j]);
        grad[k][j] *= scales[k][j];
        dot = fmaf(grad[k][j], x[k][j], dot);
      }
    }
    const float mean =
        ReduceLanes<Sum>(width > 0 ? dot : 0.0F, lanes) * p.inverse_width;
    TREADLE_UNROLLED (k, 2) {
      TREADLE_UNROLLED (j, kPack)
        grad[k][j] = rstd * fmaf(-mean, x[k][j], grad[k][j]);
      A::Write(out, own_pack(k), width, grad[k]);
    }
  }
  WritePartial(sums, p.width, p.partials + blockIdx.x * p.width);
}

// For any layout or rotary_dim: a warp takes a few heads of a token, and a
// lane has kPairs pairs of channels in each.
template <typename A, int kPairs>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    QkNormRotaryPairBackwardKernel(const __grid_constant__ Params p,
                                   Overlap overlap) {
  constexpr int kHeads = kHeadsOfWarp<kPairs>, kChannels = 2 * kPairs;
  const bool is_key = static_cast<int>(blockIdx.x) >= p.sides[0].blocks;
  const Side& side = p.sides[is_key ? 1 : 0];
  const int64_t block = blockIdx.x - (is_key ? p.sides[0].blocks : 0);
  const auto pair_of = [&](int i) {
    return static_cast<int>(threadIdx.x) + i * kWarp;
  };
  const auto rotates = [&](int i) { return pair_of(i) < p.rotary_dim / 2; };
  const auto [columns, exists] = LaneChannels<kPairs>(p, pair_of(0), p.width);
  WaitAndLaunchNext(overlap);

  float scales[kChannels], sums[kChannels] = {};
  TREADLE_UNROLLED (c, kChannels) {
    scales[c] =
        p.weight_offset +
        (side.weight ? LoadFloat(side.weight, columns[c] * side.weight.step)
                     : 1.0F);
  }
#pragma unroll 1
  for (int64_t item = block * blockDim.y + threadIdx.y; item < side.count;
       item += side.blocks * blockDim.y) {
    int64_t batch = item;
    const int64_t first_head = side.heads_of_token.Split(batch) * kHeads;
    const int64_t token = p.tokens_of_batch.Split(batch);
    const auto count =
        static_cast<int>(min(side.heads - first_head, int64_t{kHeads}));
    const auto first_of = [&](const Heads& heads) {
      return A::At(heads, heads.Offset(batch, token, first_head));
    };
    Vector x_row = first_of(side.x), grad_row = first_of(side.in),
           out = first_of(side.out);
    if (token < side.prefetching_tokens) {
      // A lane for each cache line.
      const int head = threadIdx.x / kPairs,
                column = threadIdx.x % kPairs * 2 * kWarp;
      if (!A::kGeneral && head < count && column < p.width) {
        PrefetchToL2(A::At(x_row, side.tokens_ahead * side.x.token_stride +
                                      head * side.x.head_stride + column)
                         .data);
        PrefetchToL2(A::At(grad_row, side.tokens_ahead * side.in.token_stride +
                                         head * side.in.head_stride + column)
                         .data);
      }
    }
    LoadedFloat loaded_x[kHeads][kChannels], loaded_grad[kHeads][kChannels];
    TREADLE_UNROLLED (h, kHeads) {
      TREADLE_UNROLLED (c, kChannels) {
        loaded_x[h][c] = StartLoad(x_row, columns[c] * x_row.step);
        loaded_grad[h][c] = StartLoad(grad_row, columns[c] * grad_row.step);
      }
      // The last head stands in for those that the group lacks.
      x_row = A::At(x_row, h + 1 < count ? side.x.head_stride : 0);
      grad_row = A::At(grad_row, h + 1 < count ? side.in.head_stride : 0);
    }
    const Vector cosines = A::At(p.cos, p.cos.Offset(batch, token, 0));
    const Vector sines = A::At(p.sin, p.sin.Offset(batch, token, 0));
    LoadedFloat cos[kPairs], sin[kPairs];
    TREADLE_UNROLLED (i, kPairs) {
      cos[i] = StartLoad(cosines, pair_of(i) * cosines.step, rotates(i));
      sin[i] = StartLoad(sines, pair_of(i) * sines.step, rotates(i));
    }
    float x[kHeads][kChannels], grad[kHeads][kChannels];
    TREADLE_UNROLLED (h, kHeads) {
      TREADLE_UNROLLED (c, kChannels) {
        x[h][c] = exists[c] ? loaded_x[h][c].Of(x_row) : 0.0F;
        grad[h][c] = exists[c] ? loaded_grad[h][c].Of(grad_row) : 0.0F;
      }
      TREADLE_UNROLLED (i, kPairs) {
        if (!rotates(i)) continue;
        RotatePair(grad[h][2 * i], grad[h][2 * i + 1], cos[i].Of(cosines),
                   -sin[i].Of(sines));
      }
    }
    float rstd[kHeads], mean[kHeads];
    TREADLE_UNROLLED (h, kHeads) {
      float squares = 0, dot = 0;
      TREADLE_UNROLLED (c, kChannels) squares = fmaf(x[h][c], x[h][c], squares);
      rstd[h] = Rstd(Sum::OverWarp(squares), p.inverse_width, p.eps);
      TREADLE_UNROLLED (c, kChannels) {
        x[h][c] *= rstd[h];
        if (h < count) sums[c] = fmaf(grad[h][c], x[h][c], sums[c]);
        grad[h][c] *= scales[c];
        dot = fmaf(grad[h][c], x[h][c], dot);
      }
      mean[h] = Sum::OverWarp(dot) * p.inverse_width;
    }
    TREADLE_UNROLLED (h, kHeads) {
      if (h >= count) break;
      TREADLE_UNROLLED (c, kChannels) {
        const float result = rstd[h] * fmaf(-mean[h], x[h][c], grad[h][c]);
        if (exists[c]) StoreFloat(out, columns[c] * out.step, result);
      }
      out = A::At(out, side.out.head_stride);
    }
  }
  __shared__ float of_warp[kThreads / kWarp][kChannels * kWarp];
  TREADLE_UNROLLED (c, kChannels) {
    if (exists[c]) of_warp[threadIdx.y][columns[c]] = sums[c];
  }
  AddWarps(of_warp, p.width, p.partials + blockIdx.x * PartialStride(p.width));
}

// How a kernel shares out the heads.
struct Plan {
  Kernel<Params> kernel = nullptr;  // Null if no one kernel serves the call.
  int lanes = kWarp, heads_of_group = 1;
};

Plan PlanOf(const Problem& problem) {
  const RotaryProblem& p = problem.rotation;
  const Profile profile = ProfileOf(p, {&problem.query, &problem.key});
  if (NormFuses(p, profile) && p.rotary_dim == p.head_size) {
    return {profile.ChoosePacked<kNoExtras>([&]<typename A>(A) {
              return p.interleaved ? QkNormRotaryBackwardKernel<A, true>
                                   : QkNormRotaryBackwardKernel<A, false>;
            }),
            LanesOfHead(p.head_size)};
  }
  if (p.head_size == 0 || p.head_size > 2 * kMostPairs * kWarp) return {};
  return Profile(p.head_size)
      .AddHeads({&p.query.in, &p.query.out, &p.key.in, &p.key.out,
                 &problem.query, &problem.key, &p.cos, &p.sin})
      .RequireForPacks(false)
      .Choose<kUnaligned>([&]<typename A>(A) -> Plan {
        if constexpr (A::kSingles) {
          if constexpr (A::kHalf) {
            if (p.head_size <= kMostPairs * kWarp) {
              return {QkNormRotaryPairBackwardKernel<A, 2>, kWarp,
                      kHeadsOfWarp<2>};
            }
          }
          return {QkNormRotaryPairBackwardKernel<A, kMostPairs>, kWarp,
                  kHeadsOfWarp<kMostPairs>};
        }
        return {};
      });
}

Params FusedParams(const Problem& problem, const Plan& plan, void* workspace) {
  const RotaryProblem& p = problem.rotation;
  const int64_t teams = kThreads / plan.lanes;
  const int64_t resident = InfoOf(p.device.index).sm_count * kResidentBlocks;
  const auto side = [&](const RotarySide& given, const Heads& x) {
    const int64_t groups = CeilDiv(given.heads, plan.heads_of_group);
    const int64_t count = p.batch * p.tokens * groups;
    const int64_t share =
        count > 0
            ? std::max<int64_t>(
                  resident * given.heads / (p.query.heads + p.key.heads), 1)
            : 0;
    const int64_t ahead = CeilDiv(share * teams, std::max<int64_t>(groups, 1));
    // Prefetching loses where the turns are few.
    const bool prefetches = p.batch * p.tokens >= 8 * ahead;
    return Side{given,
                x,
                Divider(groups),
                count,
                static_cast<int>(std::min(share, CeilDiv(count, teams))),
                ahead,
                prefetches ? p.tokens - ahead : 0};
  };
  return {{side(p.query, problem.query), side(p.key, problem.key)},
          p.cos,
          p.sin,
          Divider(p.tokens),
          static_cast<float*>(workspace),
          static_cast<int>(p.head_size),
          InverseWidth(p.head_size),
          p.eps,
          p.weight_offset,
          static_cast<int>(p.rotary_dim),
          p.interleaved};
}

treadle_status RunFused(const Context& context, const Problem& problem,
                        const Plan& plan) {
  const Params p = FusedParams(problem, plan, context.workspace);
  const Device device = problem.rotation.device;
  TREADLE_RETURN_IF_ERROR(Launch(plan.kernel,
                                 {p.sides[0].blocks + p.sides[1].blocks,
                                  dim3(plan.lanes, kThreads / plan.lanes)},
                                 context, device, p));
  return AddPartials(context, device, p.width,
                     {p.partials, p.sides[0].blocks, problem.grad_q_weight},
                     {p.partials + p.sides[0].blocks * PartialStride(p.width),
                      p.sides[1].blocks, problem.grad_k_weight});
}

struct QkNormRotaryBackward : NativeProvider {
  static Answer Accepts(const Context& /*context*/, const Problem& p) {
    const Plan plan = PlanOf(p);
    if (plan.kernel == nullptr) return Tuned(UnfusedBackwardWorkspace(p));
    const Params params = FusedParams(p, plan, nullptr);
    return Tuned(sizeof(float) * PartialStride(params.width) *
                 (params.sides[0].blocks + params.sides[1].blocks));
  }

  static treadle_status Run(const Context& context, const Problem& p) {
    const Plan plan = PlanOf(p);
    return plan.kernel != nullptr ? RunFused(context, p, plan)
                                  : RunUnfusedBackward(context, p);
  }
};
const Registration<QkNormRotaryBackward, QkNormRotaryBackwardOps> kBackward;

}  // namespace
}  // namespace treadle::cuda
