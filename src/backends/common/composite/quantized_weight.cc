#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "backends/common/composite/quantized_weight_steps.h"
#include "treadle/ops/product.h"

namespace treadle {
namespace {

// How many of `count` lines of this length to dequantise at once: a multiple of
// `unit`, in parts of about one size. A CPU's part should stay in its cache,
// and a GPU's should fill it with work.
int64_t LinesAtOnce(Device device, int64_t count, int64_t length,
                    int64_t unit) {
  const int64_t most = device.type == DeviceType::kCpu ? 1 << 20 : 1 << 26;
  const int64_t lines = std::max(most / std::max<int64_t>(length, 1), unit);
  const int64_t parts = std::max<int64_t>(CeilDiv(count, lines), 1);
  return RoundUp(CeilDiv(count, parts), unit);
}

// A rectangle of W, which starts where its scales do.
struct WeightPart {
  template <typename Args>
  explicit WeightPart(const Args& a)
      : weight(*a.weight),
        scale(*a.scale),
        zero_point(a.zero_point != nullptr ? *a.zero_point : *a.scale),
        has_zero_point(a.zero_point != nullptr),
        group(a.group) {}

  // `per_scale` entries of that axis of W share a scale.
  void Narrow(int axis, int64_t first, int64_t count, int64_t per_scale) {
    const int64_t codes = axis == 1 ? CodesPerElement(TypeOf(weight)) : 1;
    weight = weight.Slice(axis, first / codes, count / codes);
    for (Tensor* each : {&scale, &zero_point})
      *each = each->Slice(axis, first / per_scale, CeilDiv(count, per_scale));
  }

  // Replaces the last part in the workspace.
  treadle_status Dequantize(Sequence& sequence, DataType dtype,
                            Tensor* out) const {
    sequence.ReleaseAll();
    const std::array shape = {
        weight.shape[0], weight.shape[1] * CodesPerElement(TypeOf(weight))};
    *out = sequence.Take(dtype, shape, DeviceOf(weight));
    return sequence.Run(
        DequantizeArgs{.weight = &weight,
                       .scale = &scale,
                       .zero_point = has_zero_point ? &zero_point : nullptr,
                       .out = out,
                       .group = group});
  }

  Tensor weight, scale, zero_point;
  bool has_zero_point;
  int64_t group;
};

Tensor ColumnsOf(const treadle_tensor& rows, int64_t first, int64_t count) {
  return Tensor(rows).Slice(rows.rank - 1, first, count);
}

// Takes W by its columns, so that each part completes some of grad_x.
treadle_status LinearQuantizedBackwardSteps(
    Sequence& sequence, const LinearQuantizedBackwardArgs& a) {
  const QuantizedWeight w = QuantizedWeightOf(a);
  const int64_t columns =
      LinesAtOnce(DeviceOf(*a.weight), w.k, w.n,
                  std::lcm(w.groups > 1 ? w.group : 1, int64_t{128}));
  for (int64_t first = 0; a.grad_x != nullptr && first < w.k;
       first += columns) {
    const int64_t count = std::min(columns, w.k - first);
    WeightPart part(a);
    part.Narrow(1, first, count, w.group);
    Tensor weight;
    TREADLE_RETURN_IF_ERROR(
        part.Dequantize(sequence, TypeOf(*a.grad_out), &weight));
    weight = weight.Transpose(0, 1);
    const Tensor grad_x = ColumnsOf(*a.grad_x, first, count);
    TREADLE_RETURN_IF_ERROR(sequence.RunGradient(
        LinearArgs{.x = a.grad_out, .weight = &weight, .out = &grad_x}));
  }
  if (a.grad_bias == nullptr) return TREADLE_OK;
  return sequence.Do(
      ScaledSum{.x = Tensor(*a.grad_out),
                .out = WithRank(*a.grad_bias, a.grad_out->rank)});
}

const CompositeRegistration<LinearQuantizedBackwardArgs,
                            LinearQuantizedBackwardSteps>
    kLinearQuantizedBackward;

}  // namespace

treadle_status LinearQuantizedSteps(Sequence& sequence,
                                    const LinearQuantizedArgs& a) {
  const QuantizedWeight w = QuantizedWeightOf(a);
  const int64_t rows = LinesAtOnce(DeviceOf(*a.weight), w.n, w.k, kScaledRows);
  for (int64_t first = 0; first < w.n; first += rows) {
    const int64_t count = std::min(rows, w.n - first);
    WeightPart part(a);
    part.Narrow(0, first, count, w.has_block_scales ? kScaledRows : 1);
    Tensor weight;
    TREADLE_RETURN_IF_ERROR(part.Dequantize(sequence, TypeOf(*a.x), &weight));
    const Tensor out = ColumnsOf(*a.out, first, count);
    const Tensor bias =
        a.bias != nullptr ? ColumnsOf(*a.bias, first, count) : Tensor();
    TREADLE_RETURN_IF_ERROR(
        sequence.Run(LinearArgs{.x = a.x,
                                .weight = &weight,
                                .bias = a.bias != nullptr ? &bias : nullptr,
                                .out = &out}));
  }
  return TREADLE_OK;
}

}  // namespace treadle
