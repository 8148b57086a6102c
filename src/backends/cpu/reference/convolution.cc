#include "backends/cpu/reference/activate.h"
#include "backends/cpu/sequences.h"

namespace treadle::cpu::reference {
namespace {

// One channel of one sequence.
struct ConvolvedChannel {
  float Input(int64_t token) const {
    const Vector row = RowOrState(p.x, p.state, p.taps, sequence, token);
    return row ? Get(row, channel) : 0;
  }
  float Weight(int tap) const { return Get(p.weight.Row(0, tap, 0), channel); }

  Activated Output(int64_t token) const {
    float sum = p.bias ? Get(p.bias, channel) : 0;
    for (int tap = 0; tap < p.taps; ++tap)
      sum += Weight(tap) * Input(token - p.taps + 1 + tap);
    return p.has_silu ? Activate(Activation::kSilu, sum) : Activated{sum, 1};
  }

  const ConvolutionInputs& p;
  SequenceSpan sequence;
  int64_t channel;
};

// Adds to the sums of the taps' gradients, and after them the bias's.
void DifferentiateChannel(const ConvolutionBackwardProblem& p,
                          const ConvolvedChannel& own, double* sums) {
  const SequenceSpan& sequence = own.sequence;
  const auto grad_of_sum = [&](int64_t token) {
    if (token < sequence.begin || token >= sequence.end) return 0.0F;
    return Get(p.grad_out.Row(sequence.batch, token, 0), own.channel) *
           own.Output(token).slope;
  };
  for (int64_t token = sequence.begin - p.taps + 1; token < sequence.end;
       ++token) {
    const Vector kept =
        RowOfNewState(p.grad_state_out, p.taps, sequence, token);
    float grad = kept ? Get(kept, own.channel) : 0;
    for (int tap = 0; tap < p.taps; ++tap)
      grad += own.Weight(tap) * grad_of_sum(token + p.taps - 1 - tap);
    if (const Vector to =
            RowOrState(p.grad_x, p.grad_state, p.taps, sequence, token))
      Set(to, own.channel, grad);
    if (token < sequence.begin) continue;
    const double upstream = grad_of_sum(token);
    for (int tap = 0; tap < p.taps; ++tap)
      sums[tap] += upstream * own.Input(token - p.taps + 1 + tap);
    sums[p.taps] += upstream;
  }
}

struct ConvolutionLoops : Provider {
  static treadle_status Run(const Context& /*context*/,
                            const ConvolutionProblem& p) {
    ClearOutsideSequences(p);
    for (int64_t i = 0; i < p.sequences.count * p.channels; ++i) {
      const SequenceSpan sequence = p.sequences[i / p.channels];
      const ConvolvedChannel own{p, sequence, i % p.channels};
      for (int64_t token = sequence.begin; token < sequence.end; ++token) {
        Set(p.out.Row(sequence.batch, token, 0), own.channel,
            own.Output(token).value);
      }
      for (int row = 0; p.state_out && row < p.taps - 1; ++row) {
        Set(p.state_out.Row(sequence.index, row, 0), own.channel,
            own.Input(sequence.end - p.taps + 1 + row));
      }
    }
    return TREADLE_OK;
  }

  static treadle_status Run(const Context& /*context*/,
                            const ConvolutionBackwardProblem& p) {
    ClearOutsideSequences(p);
    for (int64_t channel = 0; channel < p.channels; ++channel) {
      double sums[ConvolutionInputs::kMostTaps + 1] = {};
      for (int64_t i = 0; i < p.sequences.count; ++i)
        DifferentiateChannel(p, {p, p.sequences[i], channel}, sums);
      for (int tap = 0; p.grad_weight && tap < p.taps; ++tap) {
        Set(p.grad_weight.Row(0, tap, 0), channel,
            static_cast<float>(sums[tap]));
      }
      if (p.grad_bias)
        Set(p.grad_bias, channel, static_cast<float>(sums[p.taps]));
    }
    return TREADLE_OK;
  }
};
const Registration<ConvolutionLoops, ConvolutionOps> kConvolution;

}  // namespace
}  // namespace treadle::cpu::reference
