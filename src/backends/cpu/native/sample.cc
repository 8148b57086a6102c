// sample. A row is copied to f32 in chunks, whose maxima spare most of them any
// further reading.
#include "ops/sample.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>

#include "backends/cpu/native/tasks.h"
#include "backends/cpu/native/transcendental.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

constexpr int64_t kChunk = 128;

// Returns the largest of these logits, or NaN, and pads their copy to a chunk.
template <Format F>
[[gnu::flatten]] float CopyChunk(const Vector& row, int64_t first,
                                 int64_t count, float* to) {
  const Rows<F> from(row, 0, first + count, {.runs = 1});
  Pack tops = -INFINITY;
  Pack nans = 0.0F;
  ForPacks(count, [&](auto at) {
    const Pack value = Padded<F>(at, from.Fetch(Shifted(at, first)), -INFINITY);
    Write(to + at.index, InOrder<F>(value));
    tops = Max(value, tops);
    nans = IfNan(value, 1.0F, nans);
  });
  std::fill(to + count, to + kChunk, -INFINITY);
  return MaxOf(nans) > 0 ? NAN : MaxOf(tops);
}

// The row of DrawFrom.
class ChunkedRow {
 public:
  static int64_t ScratchFloats(int width) {
    return 2 * (kChunk + 1) * CeilDiv(width, kChunk);
  }

  ChunkedRow(const Vector& row, int width, float inverse_temperature,
             float* scratch)
      : chunks_(CeilDiv(width, kChunk)),
        inverse_temperature_(inverse_temperature),
        logits_(scratch),
        candidates_(logits_ + chunks_ * kChunk),
        maxima_(candidates_ + chunks_ * kChunk),
        masses_(maxima_ + chunks_) {
    const Format format = FormatOf(row);
    const auto copy = TREADLE_INSTANCE(CopyChunk, format);
    for (int64_t i = 0; i < chunks_ && !std::isnan(largest()); ++i) {
      const int64_t first = i * kChunk;
      maxima_[i] =
          copy(row, first, std::min(kChunk, width - first), logits_ + first);
      if (!(maxima_[i] <= largest_)) {
        largest_ = maxima_[i];
        top_chunk_ = i;
      }
    }
  }

  float largest() const { return largest_; }
  float At(int index) const { return logits_[index]; }

  int Argmax() const {
    int64_t index = top_chunk_ * kChunk;
    while (logits_[index] != largest_ && !std::isnan(logits_[index])) ++index;
    return static_cast<int>(index);
  }

  // The k-th largest of the chunks' maxima is a floor with few logits above it.
  float KthLargest(int k) {
    std::copy_n(maxima_, chunks_, candidates_);
    const float floor = k <= chunks_ ? KthOfCandidates(k, chunks_) : -INFINITY;
    int64_t count = 0;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      for (int64_t i = 0; i < kChunk && maxima_[chunk] >= floor; ++i) {
        candidates_[count] = logits_[chunk * kChunk + i];
        count += candidates_[count] >= floor ? 1 : 0;
      }
    }
    return KthOfCandidates(k, count);
  }

  double Weigh(float floor) {
    floor_ = floor;
    total_ = 0;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      masses_[chunk] = maxima_[chunk] >= floor ? WeighChunk(chunk) : 0;
      total_ += masses_[chunk];
    }
    return total_;
  }

  int Pick(double uniform) {
    double rest = uniform * total_;
    const int64_t chunk = PickItem(masses_, chunks_, rest);
    WeighChunk(chunk);
    return static_cast<int>(chunk * kChunk +
                            PickItem(candidates_, kChunk, rest));
  }

 private:
  float KthOfCandidates(int k, int64_t count) {
    std::nth_element(candidates_, candidates_ + k - 1, candidates_ + count,
                     std::greater());
    return candidates_[k - 1];
  }

  // Leaves the weights in the candidates' place, and returns their sum.
  float WeighChunk(int64_t chunk) {
    Pack sums = 0.0F;
    for (int64_t i = 0; i < kChunk; i += kPack) {
      const auto logits = Read<Pack>(logits_ + chunk * kChunk + i);
      const Pack weights =
          IfLess(logits, floor_, 0.0F,
                 ExpOfBounded((logits - largest_) * inverse_temperature_));
      Write(candidates_ + i, weights);
      sums = sums + weights;
    }
    return SumOf(sums);
  }

  // The first at which the weights pass `rest`, from which it takes those
  // before. Rounding may leave that at the very end, which gives the last.
  static int64_t PickItem(const float* weights, int64_t count, double& rest) {
    int64_t last = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (weights[i] > rest) return i;
      if (weights[i] > 0) last = i;
      rest -= weights[i];
    }
    rest = INFINITY;
    return last;
  }

  int64_t chunks_, top_chunk_ = 0;
  float inverse_temperature_, largest_ = -INFINITY, floor_ = 0;
  double total_ = 0;
  float *logits_, *candidates_, *maxima_, *masses_;
};

struct Sample : Provider {
  static int64_t Tasks(const Context& context, const SampleProblem& p) {
    return TaskCount(context, p.rows.count, p.rows.count * p.width);
  }

  static Answer Accepts(const Context& context, const SampleProblem& p) {
    return Tuned(
        TaskBytes(Tasks(context, p), ChunkedRow::ScratchFloats(p.width)));
  }

  static treadle_status Run(const Context& context, const SampleProblem& p) {
    ParallelFor(
        context, p.rows.count, Tasks(context, p),
        [&](int64_t task, Range rows) {
          float* const scratch =
              TaskFloats(context, task, ChunkedRow::ScratchFloats(p.width));
          for (int64_t i = rows.begin; i < rows.end; ++i) {
            const SampleOptions options = p.OptionsOf(i);
            ChunkedRow row(p.rows.Row(p.logits, i), p.width,
                           options.InverseTemperature(), scratch);
            SetIndex(p.rows.Row(p.out, i), options.IsGreedy(row.largest())
                                               ? row.Argmax()
                                               : DrawFrom(row, options));
          }
        });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<Sample, SampleOps> kSample;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
