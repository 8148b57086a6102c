// The causal convolution.
#include <cstdint>

#include "backends/cuda/native/convolution.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda {
namespace {

template <typename A>
__global__ void __launch_bounds__(kBandWarps* kWarp)
    ConvolutionKernel(const __grid_constant__ ConvolutionProblem p,
                      Overlap overlap) {
  WaitAndLaunchNext(overlap);
  const ConvolvedPack<A> own(p);
  own.ForRuns([&](const SequenceSpan& sequence, const SequenceSpan& run,
                  bool is_first) {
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

struct Convolution : NativeProvider {
  static Answer Accepts(const Context& /*context*/,
                        const ConvolutionProblem& p) {
    return BandAnswer(BandProfile(p, {&p.x, &p.out}));
  }

  static treadle_status Run(const Context& context,
                            const ConvolutionProblem& p) {
    TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
    return BandProfile(p, {&p.x, &p.out}).Choose<kNoExtras>([&]<typename A>(A) {
      return Launch(ConvolutionKernel<A>, BandGrid(p, BlocksOfBand(p, 1 << 20)),
                    context, p.device, p);
    });
  }
};
const Registration<Convolution, OpList<CausalConv1dArgs>> kConvolution;

}  // namespace
}  // namespace treadle::cuda
