// The norms' gradients for few rows, where adding up the blocks' partial sums
// would move more bytes than the rows have. Some blocks take rows for grad_x,
// and the others columns for grad_weight.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/native/norm.h"
#include "backends/cuda/native/norm_backward.cuh"
#include "ops/norm.h"

namespace treadle::cuda {
namespace {

// Either 16-bit dtype has these teams.
using Packed = Access<kBF16, Layout::kPacks>;
constexpr int kHeld = kGradientPacks<Packed>;
// A strip of columns has this many packs, and a warp takes 32 of its rows.
constexpr int kStripPacks = 4;
constexpr int kRowsOfThread = 4;
constexpr int kRowLanes = kWarp / kStripPacks;
constexpr int kRowsOfWarp = kRowsOfThread * kRowLanes;
constexpr int kMostStripWarps = 4;

struct Params : NormBackwardProblem {
  float inverse_width;
  unsigned row_blocks;  // These come first.
  unsigned strips_of_block;
  Divider warps_of_strip;
};

template <typename A>
TREADLE_DEVICE Vector RowAt(const Operand& operand, int row) {
  return A::At(operand, row * operand.strides[0]);
}

TREADLE_DEVICE const float* RstdAt(const Params& p, int row) {
  return static_cast<const float*>(p.rstd.data) + row * p.rstd.strides[0];
}

template <typename A, bool kAdds>
TREADLE_DEVICE void TakeRows(const Params& p, Overlap overlap) {
  using Pack = NormGradientPack<A, kAdds>;
  const int row = static_cast<int>(TeamIndex());
  const int width = row < p.rows.count ? static_cast<int>(p.width) : 0;
  const auto row_of = [&](const Operand& operand) {
    return RowAt<A>(operand, row);
  };
  const auto first_of = [&](const Operand& operand) {
    return A::Address(row_of(operand), OwnPack<A>(0));
  };
  WaitAndLaunchNext(overlap, p.inverse_width + p.weight_offset, RstdAt(p, row),
                    first_of(p.x), first_of(p.grad_out), first_of(p.grad_x),
                    first_of(kAdds ? p.grad_sum : p.x),
                    first_of(kAdds ? p.grad_residual : p.x),
                    A::Address(p.weight, OwnPack<A>(0)), p.grad_weight.data);

  typename Pack::Loaded loaded[kHeld];
  typename A::Raw weight[kHeld];
  TREADLE_UNROLLED (k, kHeld) {
    loaded[k] = Pack::Load(p, row_of, OwnPack<A>(k), width);
    weight[k] = A::LoadWeight(p.weight, OwnPack<A>(k), width);
  }
  const float rstd = width > 0 ? *RstdAt(p, row) : 0.0F;
  float dot = 0;
  Pack held[kHeld];
  TREADLE_UNROLLED (k, kHeld) {
    Floats terms = {};
    held[k] = Pack(p, OwnPack<A>(k), loaded[k], rstd,
                   A::Scale(weight[k], p.weight, p.weight_offset), terms, dot);
    if (p.strips_of_block == 0 && p.grad_weight)
      A::Write(p.grad_weight, OwnPack<A>(k), width, terms);
  }
  const float mean = ReduceTeam<Sum>(dot) * p.inverse_width;
  TREADLE_UNROLLED (k, kHeld)
    held[k].Store(p, row_of, OwnPack<A>(k), width, mean, rstd);
}

template <typename A>
TREADLE_DEVICE void TakeStrips(const Params& p, Overlap overlap) {
  __shared__ float of_warp[kMostThreads / kWarp][kStripPacks * kPack];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned warp = thread / kWarp;
  const unsigned lane = thread % kWarp;
  const unsigned strip = p.warps_of_strip.Quotient(warp);
  const auto warps = static_cast<unsigned>(p.warps_of_strip.divisor());
  const unsigned warp_in_strip = warp - strip * warps;
  const auto first_pack = static_cast<int>(
      ((blockIdx.x - p.row_blocks) * p.strips_of_block + strip) * kStripPacks);
  const int pack = first_pack + static_cast<int>(lane % kStripPacks);
  const auto first_row =
      static_cast<int>(warp_in_strip * kRowsOfWarp + lane / kStripPacks);
  const int full_width =
      strip < p.strips_of_block ? static_cast<int>(p.width) : 0;
  WaitAndLaunchNext(overlap, A::Address(RowAt<A>(p.x, first_row), pack),
                    A::Address(RowAt<A>(p.grad_out, first_row), pack),
                    RstdAt(p, first_row), p.grad_weight.data);

  typename A::Raw x[kRowsOfThread];
  typename A::Raw grad[kRowsOfThread];
  float rstd[kRowsOfThread];
  TREADLE_UNROLLED (i, kRowsOfThread) {
    const int row = first_row + i * kRowLanes;
    const int width = row < p.rows.count ? full_width : 0;
    x[i] = A::Load(RowAt<A>(p.x, row), pack, width);
    grad[i] = A::Load(RowAt<A>(p.grad_out, row), pack, width);
    rstd[i] = width > 0 ? *RstdAt(p, row) : 0.0F;
  }
  // A barrier, so that the compiler starts all loads before it uses one.
  __syncthreads();
  Floats sums = {};
  TREADLE_UNROLLED (i, kRowsOfThread) {
    const Floats values = A::Widen(x[i], p.x);
    const Floats grads = A::Widen(grad[i], p.grad_out);
    TREADLE_UNROLLED (j, kPack)
      sums[j] = fmaf(grads[j], values[j] * rstd[i], sums[j]);
  }
  TREADLE_UNROLLED (j, kPack) {
    TREADLE_UNROLLED (level, 3)
      sums[j] += __shfl_xor_sync(kAllLanes, sums[j], kStripPacks << level);
    if (lane < kStripPacks) of_warp[warp][lane * kPack + j] = sums[j];
  }
  __syncthreads();
  const int column = first_pack * kPack + static_cast<int>(lane);
  if (warp_in_strip != 0 || column >= full_width) return;
  float total = 0;
  TREADLE_UNROLLED (i, kMostStripWarps) {
    if (i < warps) total += of_warp[warp + i][lane];
  }
  StoreFloat(p.grad_weight, column * p.grad_weight.step, total);
}

template <typename A, bool kAdds>
__global__ void __launch_bounds__(kMostThreads)
    FewRowsKernel(const __grid_constant__ Params p, Overlap overlap) {
  LaunchNextEarly(overlap);
  if (blockIdx.x < p.row_blocks) {
    TakeRows<A, kAdds>(p, overlap);
  } else {
    TakeStrips<A>(p, overlap);
  }
}

bool ArePacked16Bits(const Profile& profile) {
  return profile.packed() &&
         (profile.dtype() == kBF16 || profile.dtype() == kF16);
}

Profile ProfileOfAllRows(const NormBackwardProblem& p) {
  return Profile(p.width)
      .Add(p.rows,
           {&p.grad_out, &p.grad_sum, &p.x, &p.grad_x, &p.grad_residual})
      .Add(p.weight);
}

// As many as in the kernel for many rows, so that a row has the same bits.
int ThreadsOfRow(int64_t width) {
  const SpanningTeam team = GradientTeam<Packed>(width);
  return team.blocks * team.threads_of_block;
}

// Without `takes_rows`, it writes only grad_weight.
treadle_status LaunchFewRows(const Context& context,
                             const NormBackwardProblem& p, bool takes_rows) {
  const int64_t warps_of_strip =
      std::max<int64_t>(CeilDiv(p.rows.count, kRowsOfWarp), 1);
  const int team = takes_rows ? ThreadsOfRow(p.width) : kWarp;
  const int64_t teams = CeilDiv(warps_of_strip * kWarp, team);
  const int64_t row_blocks = takes_rows ? CeilDiv(p.rows.count, teams) : 0;
  // A single row's terms are grad_weight itself.
  const bool has_strips =
      p.grad_weight &&
      !(takes_rows && p.rows.count == 1 &&
        ArePacked16Bits(Profile(p.width).Add(p.x).Add(p.grad_weight)));
  const int64_t strips = has_strips ? team * teams / kWarp / warps_of_strip : 0;
  const int64_t strip_blocks =
      has_strips ? CeilDiv(p.width, strips * kStripPacks * kPack) : 0;
  const auto kernel_for = [&]<typename A>(A) {
    return p.grad_sum || p.grad_residual ? FewRowsKernel<A, true>
                                         : FewRowsKernel<A, false>;
  };
  return Launch(
      p.x.dtype == kBF16 ? kernel_for(Access<kBF16, Layout::kPacks>())
                         : kernel_for(Access<kF16, Layout::kPacks>()),
      {row_blocks + strip_blocks, dim3(team, static_cast<unsigned>(teams))},
      context, p.device,
      Params{p, InverseWidth(p.width), static_cast<unsigned>(row_blocks),
             static_cast<unsigned>(strips), Divider(warps_of_strip)});
}

}  // namespace

bool HasFewRows(const NormBackwardProblem& p) {
  return p.rows.rank == 1 && p.rows.count <= kRowsOfWarp * kMostStripWarps &&
         ArePacked16Bits(Profile(p.width).Add(p.rows, {&p.grad_out, &p.x})) &&
         (!p.grad_weight || p.grad_weight.data != p.weight.data);
}

treadle_status RunWeightGradientOfFewRows(const Context& context,
                                          const NormBackwardProblem& p) {
  return LaunchFewRows(context, p, /*takes_rows=*/false);
}

bool TakesOneKernelOfFewRows(const NormBackwardProblem& p) {
  const auto overwrites_input = [&](const Operand& output) {
    return output.data == p.x.data || output.data == p.grad_out.data;
  };
  // With no clusters, the kernel for many rows adds up wider ones otherwise.
  const int64_t most_threads =
      HasHopperKernels(p.device.index) ? kMostThreads : kGradientBlock<Packed>;
  return HasFewRows(p) && ArePacked16Bits(ProfileOfAllRows(p)) &&
         p.width <= most_threads * kHeld * kPack &&
         !(p.grad_weight &&
           (overwrites_input(p.grad_x) || overwrites_input(p.grad_residual)));
}

treadle_status RunKernelOfFewRows(const Context& context,
                                  const NormBackwardProblem& p) {
  return LaunchFewRows(context, p, /*takes_rows=*/true);
}

}  // namespace treadle::cuda
