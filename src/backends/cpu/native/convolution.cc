// The causal convolution and its gradient. A task takes a band of channels down
// a sequence, with the last rows in f32.
#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/activation.h"
#include "backends/cpu/native/tasks.h"
#include "backends/cpu/sequences.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

constexpr int64_t kBand = 256;
constexpr int kMostTaps = ConvolutionInputs::kMostTaps;

// The rows of the last kMostTaps tokens.
class RecentRows {
 public:
  float* operator[](int64_t token) { return rows_[token & (kMostTaps - 1)]; }

 private:
  alignas(64) float rows_[kMostTaps][kBand];
};

class ConvolvedBand {
 public:
  ConvolvedBand(const ConvolutionInputs& p, int64_t index)
      : p_(p),
        first_(index * kBand),
        width_(std::min(kBand, p.channels - first_)) {
    for (int tap = 0; tap < p.taps; ++tap)
      Load(p.weight.Row(0, tap, 0), weights_[tap]);
    Load(p.bias, bias_);
  }

  [[gnu::flatten, gnu::noinline]] void Forward(const ConvolutionProblem& p,
                                               const SequenceSpan& sequence) {
    LoadEarlierInputs(sequence);
    alignas(64) float row[kBand];
    for (int64_t token = sequence.begin; token < sequence.end; ++token) {
      Fetch(p.x, sequence, token, inputs_[token]);
      for (int64_t i = 0; i < width_; i += kPack) {
        const Pack sum = SumAt(token, i);
        WritePack(row + i, p.has_silu ? sum / InverseSigmoid(sum) : sum);
      }
      Store(row, p.out.Row(sequence.batch, token, 0));
    }
    for (int64_t token = sequence.end - p.taps + 1; token < sequence.end;
         ++token) {
      Store(inputs_[token],
            RowOfNewState(p.state_out, p.taps, sequence, token));
    }
  }

  [[gnu::flatten, gnu::noinline]] void Backward(
      const ConvolutionBackwardProblem& p) {
    // A row for each tap, and then the bias's.
    alignas(64) float totals[ColumnSums::Floats((kMostTaps + 1) * kBand)];
    ColumnSums sums(totals, (p.taps + 1) * kBand);
    RecentRows grad_sums;
    for (int64_t index = 0; index < p.sequences.count; ++index) {
      const SequenceSpan sequence = p.sequences[index];
      LoadEarlierInputs(sequence);
      for (int back = 1; back < p.taps; ++back)
        Load({}, grad_sums[sequence.begin - back]);
      // An input's gradient is whole once the last output that reads it has
      // passed.
      for (int64_t token = sequence.begin; token < sequence.end + p.taps - 1;
           ++token) {
        if (token < sequence.end) {
          Fetch(p.x, sequence, token, inputs_[token]);
          Fetch(p.grad_out, sequence, token, grad_sums[token]);
          DifferentiateOutput(token, grad_sums[token], sums);
        } else {
          Load({}, grad_sums[token]);
        }
        DifferentiateInput(p, sequence, token - p.taps + 1, grad_sums);
      }
    }
    sums.Flush();
    for (int tap = 0; p.grad_weight && tap < p.taps; ++tap)
      Store(totals + tap * kBand, p.grad_weight.Row(0, tap, 0));
    Store(totals + p.taps * kBand, p.grad_bias);
  }

 private:
  // An absent row is zeros.
  void Load(const Vector& row, float* to) const {
    if (row) return WidenRow<Format::kFloat32>(From(row, first_), width_, to);
    std::fill_n(to, kBand, 0.0F);
  }
  void Store(const float* from, const Vector& row) const {
    if (row) NarrowRow<Format::kFloat32>(from, From(row, first_), width_);
  }

  // A band's rows lie too far apart for the processor to foresee them.
  void Fetch(const Heads& x, const SequenceSpan& sequence, int64_t token,
             float* to) const {
    constexpr int64_t kLead = 8;
    const Vector row = x.Row(sequence.batch, token, 0);
    const int64_t size = SizeOf(x.dtype);
    for (int64_t i = 0; i < width_ * size; i += kCacheLine)
      PrefetchLine(row.data, (kLead * x.token_stride + first_) * size + i);
    Load(row, to);
  }

  void LoadEarlierInputs(const SequenceSpan& sequence) {
    for (int64_t token = sequence.begin - p_.taps + 1; token < sequence.begin;
         ++token) {
      Load(RowOrState(p_.x, p_.state, p_.taps, sequence, token),
           inputs_[token]);
    }
  }

  Pack InputAt(int64_t token, int tap, int64_t i) {
    return ReadPack(inputs_[token - p_.taps + 1 + tap] + i);
  }
  Pack SumAt(int64_t token, int64_t i) {
    Pack sum = ReadPack(bias_ + i);
    for (int tap = 0; tap < p_.taps; ++tap)
      sum = Fma(ReadPack(weights_[tap] + i), InputAt(token, tap, i), sum);
    return sum;
  }

  // Turns the output's gradient into that of its sum.
  void DifferentiateOutput(int64_t token, float* gradient, ColumnSums& sums) {
    for (int64_t i = 0; i < width_; i += kPack) {
      Pack own = ReadPack(gradient + i);
      if (p_.has_silu) {
        const Pack sum = SumAt(token, i), gating = InverseSigmoid(sum);
        own = own * SlopeOf(Activation::kSilu, sum, gating, sum / gating);
        WritePack(gradient + i, own);
      }
      for (int tap = 0; tap < p_.taps; ++tap)
        sums.Add(tap * kBand + i, own, InputAt(token, tap, i));
      sums.Add(p_.taps * kBand + i, own, 1.0F);
    }
    sums.EndRows(1);
  }

  void DifferentiateInput(const ConvolutionBackwardProblem& p,
                          const SequenceSpan& sequence, int64_t token,
                          RecentRows& grad_sums) const {
    alignas(64) float row[kBand];
    const Vector kept =
        RowOfNewState(p.grad_state_out, p.taps, sequence, token);
    if (kept) Load(kept, row);
    for (int64_t i = 0; i < width_; i += kPack) {
      Pack sum = kept ? ReadPack(row + i) : Pack(0.0F);
      for (int tap = 0; tap < p.taps; ++tap) {
        sum = Fma(ReadPack(weights_[tap] + i),
                  ReadPack(grad_sums[token + p.taps - 1 - tap] + i), sum);
      }
      WritePack(row + i, sum);
    }
    Store(row, RowOrState(p.grad_x, p.grad_state, p.taps, sequence, token));
  }

  const ConvolutionInputs& p_;
  int64_t first_, width_;
  alignas(64) float weights_[kMostTaps][kBand];
  alignas(64) float bias_[kBand];
  RecentRows inputs_;
};

struct Convolution : Provider {
  template <typename Problem, typename Body>
  static treadle_status Share(const Context& context, const Problem& p,
                              int64_t items, const Body& body) {
    ClearOutsideSequences(p);
    const int64_t rows = p.sequences.tokens() + 4 * p.taps * p.sequences.count;
    ParallelFor(context, items, TaskCount(context, items, rows * p.channels),
                body);
    return TREADLE_OK;
  }

  static treadle_status Run(const Context& context,
                            const ConvolutionProblem& p) {
    const int64_t count = p.sequences.count;
    return Share(context, p, CeilDiv(p.channels, kBand) * count,
                 [&](int64_t /*task*/, Range own) {
                   for (int64_t i = own.begin; i < own.end;) {
                     ConvolvedBand band(p, i / count);
                     do {
                       band.Forward(p, p.sequences[i++ % count]);
                     } while (i < own.end && i % count != 0);
                   }
                 });
  }

  static treadle_status Run(const Context& context,
                            const ConvolutionBackwardProblem& p) {
    return Share(context, p, CeilDiv(p.channels, kBand),
                 [&](int64_t /*task*/, Range own) {
                   for (int64_t i = own.begin; i < own.end; ++i)
                     ConvolvedBand(p, i).Backward(p);
                 });
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Convolution, ConvolutionOps> kConvolution;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
