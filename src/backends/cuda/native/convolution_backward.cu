// The causal convolution's gradient. Each warp sums the weight's gradient over
// its runs, and a second kernel adds those sums in order.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/native/convolution.cuh"
#include "backends/cuda/native/silu.cuh"

namespace treadle::cuda {
namespace {

struct GradientParams : ConvolutionBackwardProblem {
  // For each warp of a band, a row for each tap and then the bias's.
  TREADLE_DEVICE float& Partial(int64_t warp, int row, int64_t channel) const {
    return partials[(warp * (taps + 1) + row) * channels + channel];
  }

  float* partials;
  int64_t warps;
};

template <bool kFast>
TREADLE_DEVICE void MultiplyBySiluSlope(const Floats& x, Floats& gradient) {
  TREADLE_UNROLLED (j, kPack) {
    const float sigmoid = TimesSigmoid<kFast>(1, x[j]);
    gradient[j] *= fmaf(x[j] * sigmoid, 1 - sigmoid, sigmoid);
  }
}

template <typename A>
__global__ void __launch_bounds__(kBandWarps* kWarp)
    ConvolutionGradientKernel(const __grid_constant__ GradientParams p,
                              Overlap overlap) {
  constexpr int kTaps = kHeldTaps<A>;
  WaitAndLaunchNext(overlap);
  const ConvolvedPack<A> own(p);
  Floats grad_weight[kTaps] = {}, grad_bias = {};
  own.template ForRuns<kLongRun>([&](const SequenceSpan& sequence,
                                     const SequenceSpan& run, bool is_first) {
    auto inputs = own.InputsBefore(sequence, run.begin);
    RecentPacks<kTaps> grad_sums;
    // Tokens count from the run's first. Its last inputs are read by the next
    // run's first outputs.
    const auto count = static_cast<int>(run.size());
    const auto outputs = static_cast<int>(
        std::min<int64_t>(sequence.end - run.begin, count + p.taps - 1));
    RowCursor<A> x_rows(p.x, run.batch, run.begin);
    RowCursor<A> upstream_rows(p.grad_out, run.batch, run.begin);
    RowCursor<A> grad_x_rows(p.grad_x, run.batch, run.begin - kTaps + 1);
#pragma unroll 1
    for (int first = 0; first < count + kTaps - 1; first += kTokensAtOnce<A>) {
      typename A::Raw x[kTokensAtOnce<A>], upstream[kTokensAtOnce<A>];
      own.Prefetch(x_rows, outputs - first);
      own.Prefetch(upstream_rows, outputs - first);
      TREADLE_UNROLLED (i, kTokensAtOnce<A>) {
        x[i] = own.Load(x_rows, first + i < outputs);
        upstream[i] = own.Load(upstream_rows, first + i < outputs);
      }
      TREADLE_UNROLLED (i, kTokensAtOnce<A>) {
        const int token = first + i;
        inputs.Push(A::Widen(x[i], p.x));
        Floats gradient = A::Widen(upstream[i], p.grad_out);
        if (p.has_silu && token < outputs)
          MultiplyBySiluSlope<A::kHalf>(own.Sum(inputs), gradient);
        grad_sums.Push(gradient);
        if (token < count) {
          TREADLE_UNROLLED (held, kTaps)
            AddProducts(gradient, inputs.packs[held], grad_weight[held]);
          TREADLE_UNROLLED (j, kPack) grad_bias[j] += gradient[j];
        }

        // This is the last output that reads that input.
        const int input = token - kTaps + 1;
        Floats grad_x = {};
        if constexpr (A::kGeneral) {
          const int64_t row = run.begin + input - sequence.end + p.taps - 1;
          if (row >= 0 && input < count)
            grad_x = own.LoadState(p.grad_state_out, sequence.index, row);
        }
        TREADLE_UNROLLED (held, kTaps) {
          if (own.Uses(held)) {
            AddProducts(own.weight(held), grad_sums.packs[kTaps - 1 - held],
                        grad_x);
          }
        }
        own.Store(grad_x_rows, input >= 0 && input < count, grad_x);
        if (A::kGeneral && is_first && input < 0 && input > -p.taps) {
          own.StoreState(p.grad_state, sequence.index, input + p.taps - 1,
                         grad_x);
        }
      }
    }
  });
  TREADLE_UNROLLED (j, kPack) {
    if (p.partials == nullptr || own.Channel(j) >= p.channels) continue;
    TREADLE_UNROLLED (held, kTaps) {
      if (own.Uses(held)) {
        p.Partial(own.warp(), own.TapOf(held), own.Channel(j)) =
            grad_weight[held][j];
      }
    }
    p.Partial(own.warp(), p.taps, own.Channel(j)) = grad_bias[j];
  }
}

__global__ void AddTapPartialsKernel(const __grid_constant__ GradientParams p,
                                     Overlap overlap) {
  WaitAndLaunchNext(overlap);
  if (GlobalThread() >= (p.taps + 1) * p.channels) return;
  const int row = static_cast<int>(GlobalThread() / p.channels);
  const int64_t channel = GlobalThread() % p.channels;
  float sum = 0;
#pragma unroll 16
  for (int64_t warp = 0; warp < p.warps; ++warp)
    sum += p.Partial(warp, row, channel);
  if (row < p.taps && p.grad_weight) {
    StoreFloat(p.grad_weight,
               p.grad_weight.Offset(0, row, 0) + channel * p.grad_weight.step,
               sum);
  }
  if (row == p.taps && p.grad_bias)
    StoreFloat(p.grad_bias, channel * p.grad_bias.step, sum);
}

struct ConvolutionGradient : NativeProvider {
  static int64_t Blocks(const ConvolutionBackwardProblem& p) {
    // As many as are resident at once.
    return BlocksOfBand<kLongRun>(p, 2 * InfoOf(p.device.index).sm_count);
  }
  // The states' gradients are rare, and would double the loop's instructions.
  static Profile ProfileOf(const ConvolutionBackwardProblem& p) {
    return BandProfile(p, {&p.x, &p.grad_out, &p.grad_x})
        .RequireForPacks(!p.grad_state_out && !p.grad_state);
  }
  static bool HasSums(const ConvolutionBackwardProblem& p) {
    return p.grad_weight || p.grad_bias;
  }

  static Answer Accepts(const Context& /*context*/,
                        const ConvolutionBackwardProblem& p) {
    const int64_t rows = HasSums(p) ? Blocks(p) * kBandWarps * (p.taps + 1) : 0;
    return BandAnswer(ProfileOf(p), rows * p.channels * sizeof(float));
  }

  static treadle_status Run(const Context& context,
                            const ConvolutionBackwardProblem& p) {
    const GradientParams params{
        p, HasSums(p) ? static_cast<float*>(context.workspace) : nullptr,
        Blocks(p) * kBandWarps};
    TREADLE_RETURN_IF_ERROR(ClearOutsideSequences(context, p));
    TREADLE_RETURN_IF_ERROR(ProfileOf(p).Choose<kNoExtras>([&]<typename A>(A) {
      return Launch(ConvolutionGradientKernel<A>, BandGrid(p, Blocks(p)),
                    context, p.device, params);
    }));
    if (!HasSums(p)) return TREADLE_OK;
    constexpr int kThreads = 128;
    return Launch(AddTapPartialsKernel,
                  {CeilDiv((p.taps + 1) * p.channels, kThreads), kThreads},
                  context, p.device, params);
  }
};
const Registration<ConvolutionGradient, OpList<CausalConv1dBackwardArgs>>
    kConvolutionGradient;

}  // namespace
}  // namespace treadle::cuda
