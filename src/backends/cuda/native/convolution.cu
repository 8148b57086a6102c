// The causal convolution.
#include <cstdint>

#include "backends/cuda/native/convolution.cuh"
#include "backends/cuda/native/loaded_float.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda {
namespace {

template <typename A, int kRun>
__global__ void __launch_bounds__(kBandWarps* kWarp)
    ConvolutionKernel(const __grid_constant__ ConvolutionProblem p,
                      Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const ConvolvedPack<A> own(p);
  own.template ForRuns<kRun>([&](const SequenceSpan& sequence,
                                 const SequenceSpan& run, bool is_first) {
    auto inputs = own.InputsBefore(sequence, run.begin);
    // Only the first run reads the state, so it alone may overwrite it.
    if (is_first && p.state_out) {
      const auto last = own.InputsBefore(sequence, sequence.end);
      TREADLE_UNROLLED (i, kHeldTaps<A> - 1) {
        if (own.Uses(i)) {
          own.StoreState(p.state_out, sequence.index, own.TapOf(i),
                         last.packs[i + 1]);
        }
      }
    }
    RowCursor<A> from(p.x, run.batch, run.begin),
        to(p.out, run.batch, run.begin);
#pragma unroll 1
    for (auto left = static_cast<int>(run.size()); left > 0;
         left -= kTokensAtOnce<A>) {
      typename A::Raw x[kTokensAtOnce<A>];
      if (kRun == kLongRun) own.Prefetch(from, left);
      TREADLE_UNROLLED (i, kTokensAtOnce<A>) x[i] = own.Load(from, i < left);
      TREADLE_UNROLLED (i, kTokensAtOnce<A>) {
        inputs.Push(A::Widen(x[i], p.x));
        Floats y = own.Sum(inputs);
        if (p.has_silu) y = Silu<A::kHalf>(y);
        own.Store(to, i < left, y);
      }
    }
  });
}

constexpr int kStepThreads = 256;

// For one token in each row of the batch. A thread takes one channel, and has
// all its loads in flight at once. It rounds as the kernel above does.
template <typename A>
__global__ void __launch_bounds__(kStepThreads)
    ConvolutionStepKernel(const __grid_constant__ ConvolutionProblem p,
                          Overlap overlap) {
  constexpr int kTaps = kHeldTaps<A>;
  const auto of_row = static_cast<unsigned>(CeilDiv(p.channels, kStepThreads));
  const unsigned sequence = blockIdx.x / of_row;
  const int64_t channel =
      int64_t{blockIdx.x % of_row} * kStepThreads + threadIdx.x;
  const auto at = [&](const Heads& x, int row) {
    return x.Offset(sequence, row, 0) + channel * x.step;
  };
  const auto tap_of = [&](int held) { return held - kTaps + p.taps; };
  WaitAndLaunchNext(overlap);
  if (channel >= p.channels) return;
  const LoadedFloat token = StartLoad(p.x, at(p.x, 0));
  const LoadedFloat bias =
      StartLoad(p.bias, channel * p.bias.step, p.bias.data != nullptr);
  LoadedFloat weights[kTaps], earlier[kTaps] = {};
  TREADLE_UNROLLED (i, kTaps) {
    const int tap = tap_of(i);
    weights[i] = StartLoad(p.weight, at(p.weight, tap), tap >= 0);
    if (i < kTaps - 1)
      earlier[i] = StartLoad(p.state, at(p.state, tap), p.state && tap >= 0);
  }
  float sum = bias.Of(p.bias);
  TREADLE_UNROLLED (i, kTaps) {
    const int tap = tap_of(i);
    const float input = i < kTaps - 1 ? earlier[i].Of(p.state) : token.Of(p.x);
    if (tap >= 0) sum = fmaf(weights[i].Of(p.weight), input, sum);
    if (tap > 0 && p.state_out)
      StoreFloat(p.state_out, at(p.state_out, tap - 1), input);
  }
  StoreFloat(p.out, at(p.out, 0),
             p.has_silu ? TimesSigmoid<A::kHalf>(sum, sum) : sum);
}

template <typename A, int kRun>
treadle_status LaunchRuns(const Context& context, const ConvolutionProblem& p) {
  return Launch(ConvolutionKernel<A, kRun>,
                BandGrid(p, BlocksOfBand<kRun>(p, 1 << 20)), context, p.device,
                p);
}

struct Convolution : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const ConvolutionProblem& p) {
    return BandAnswer(BandProfile(p, {&p.x, &p.out}));
  }

  static treadle_status Run(const Context& context,
                            const ConvolutionProblem& p) {
    TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
    return BandProfile(p, {&p.x, &p.out}).Choose<kNoExtras>([&]<typename A>(A) {
      const Sequences& all = p.sequences;
      if (all.length == 1 && !all.starts) {
        return Launch(
            ConvolutionStepKernel<A>,
            {all.count * CeilDiv(p.channels, kStepThreads), kStepThreads},
            context, p.device, p);
      }
      const int64_t warps =
          all.tokens() / kLongRun * CeilDiv(p.channels, kBand);
      return A::kHalf && warps < 8 * InfoOf(p.device.index).sm_count
                 ? LaunchRuns<A, A::kHalf ? kShortRun : kLongRun>(context, p)
                 : LaunchRuns<A, kLongRun>(context, p);
    });
  }
};
const Registration<Convolution, OpList<CausalConv1dArgs>> kConvolution;

}  // namespace
}  // namespace treadle::cuda
