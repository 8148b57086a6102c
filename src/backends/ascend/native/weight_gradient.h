// A weight's gradient without atomics or waiting between cores: each core
// leaves its share in the workspace, and a second launch adds the shares in
// order.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_WEIGHT_GRADIENT_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_WEIGHT_GRADIENT_H_

#include <cstddef>
#include <cstdint>

#include "backends/ascend/native/launch.h"
#include "backends/ascend/native/plan.h"

namespace treadle::ascend::native {

class WeightGradient {
 public:
  // `out` may be absent. `offset` is where its part of the workspace starts.
  WeightGradient(const Vector& out, int64_t width, int cores, size_t offset = 0)
      : out_(out), width_(width), cores_(cores), offset_(offset) {}

  // The workspace that this gradient and those before it need.
  size_t workspace_size() const {
    if (!out_ || cores_ == 0) return offset_;
    return offset_ + kAlignment + cores_ * stride() * sizeof(float);
  }

  Strip Shares(const Context& context) const {
    if (!out_) return {};
    const uint64_t start = AddressOf(context.workspace) + offset_;
    return {(start + kAlignment - 1) / kAlignment * kAlignment, stride(),
            TREADLE_FLOAT32};
  }

  treadle_status Sum(const Context& context, Device device) const {
    if (!out_) return TREADLE_OK;
    Plan plan(device, SumRowsArgs::kFootprint, width_);
    const Tiling tiling = plan.AddColumns(cores_, width_);
    return Launch(
        context, device,
        SumRowsArgs{plan.layout(), tiling, Shares(context), StripOf(out_)});
  }

 private:
  static constexpr size_t kAlignment = 32;

  int64_t stride() const { return RoundUp(width_, kAlignment / sizeof(float)); }

  Vector out_;
  int64_t width_;
  int cores_;
  size_t offset_;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_WEIGHT_GRADIENT_H_
