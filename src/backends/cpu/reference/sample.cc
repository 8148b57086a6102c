#include "ops/sample.h"

#include <functional>

#include "backends/cpu/reference/reference.h"

namespace treadle::cpu::reference {
namespace {

// The row of DrawFrom. Its scratch holds a double for each logit.
class PlainRow {
 public:
  PlainRow(const Vector& logits, int width, float inverse_temperature,
           double* scratch)
      : logits_(logits),
        width_(width),
        inverse_temperature_(inverse_temperature),
        scratch_(scratch) {
    for (int i = 1; i < width && !std::isnan(largest()); ++i) {
      if (std::isnan(At(i)) || At(i) > largest()) argmax_ = i;
    }
  }

  float At(int index) const { return Get(logits_, index); }
  float largest() const { return At(argmax_); }
  int Argmax() const { return argmax_; }

  float KthLargest(int k) {
    for (int i = 0; i < width_; ++i) scratch_[i] = At(i);
    std::nth_element(scratch_, scratch_ + k - 1, scratch_ + width_,
                     std::greater());
    return static_cast<float>(scratch_[k - 1]);
  }

  double Weigh(float floor) {
    const double top = largest();
    double sum = 0;
    for (int i = 0; i < width_; ++i) {
      if (At(i) >= floor) sum += std::exp((At(i) - top) * inverse_temperature_);
      scratch_[i] = sum;
    }
    return sum;
  }

  int Pick(double uniform) const {
    const double* const sums = scratch_;
    return static_cast<int>(
        std::upper_bound(sums, sums + width_ - 1, uniform * sums[width_ - 1]) -
        sums);
  }

 private:
  Vector logits_;
  int width_, argmax_ = 0;
  float inverse_temperature_;
  double* scratch_;
};

struct Sample : Provider {
  static Answer Accepts(const Context& /*context*/, const SampleProblem& p) {
    return Plain(p.width);
  }

  static treadle_status Run(const Context& context, const SampleProblem& p) {
    for (int64_t i = 0; i < p.rows.count; ++i) {
      const SampleOptions options = p.OptionsOf(i);
      PlainRow row(p.rows.Row(p.logits, i), p.width,
                   options.InverseTemperature(),
                   static_cast<double*>(context.workspace));
      SetIndex(p.rows.Row(p.out, i), options.IsGreedy(row.largest())
                                         ? row.Argmax()
                                         : DrawFrom(row, options));
    }
    return TREADLE_OK;
  }
};
const Registration<Sample, SampleOps> kSample;

}  // namespace
}  // namespace treadle::cpu::reference
