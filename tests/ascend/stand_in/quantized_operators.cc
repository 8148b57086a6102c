// The product with a quantised weight, and the operators that unpack codes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ascend/stand_in/plan.h"

namespace treadle::stand_in {
namespace {

int PlanBitwise(Plan& p, Handle self, Handle other, Handle result,
                const std::function<int32_t(int32_t, int32_t)>& function) {
  const View a = p.In(self), b = p.In(other), out = p.Out(result);
  p.Require(a.type == kI32 && b.type == kI32 && out.type == kI32,
            "int32, as no other dtype is imitated");
  p.Require(Broadcast(a.shape, b.shape) == out.shape, "shapes that broadcast");
  return p.Finish([=] {
    Values values = a.LoadAs(out.shape);
    std::ranges::transform(values, b.LoadAs(out.shape), values.begin(),
                           [&](double left, double right) {
                             return function(static_cast<int32_t>(left),
                                             static_cast<int32_t>(right));
                           });
    out.Store(values);
  });
}

// In the order of its memory. An int32 holds eight codes in two's complement,
// the first in its lowest bits.
Values StoredCodes(View weight) {
  weight.shape = {weight.count()};
  weight.strides = {1};
  if (weight.type == kI8) return weight.Load();
  Values codes;
  for (const double word : weight.Load()) {
    for (int shift = 28; shift >= 0; shift -= 4) {
      codes.push_back((static_cast<int32_t>(word) << shift) >> 28);
    }
  }
  return codes;
}

Values RoundedTo(int type, const Values& values) {
  std::vector<char> memory(values.size() * BytesOf(type));
  const View view{memory.data(), type, {std::ssize(values)}, {1}};
  view.Store(values);
  return view.Load();
}

// Rounds each row to a sum of integer digits, in units of its largest value:
// two digits of int8, or three of int4.
void RoundToDigits(Values& rows, int64_t width, bool of_int4) {
  const double steps = of_int4 ? 7.49 * 14.98 * 14.98 : 127.499 * 254.998;
  for (int64_t first = 0; first < std::ssize(rows); first += width) {
    const std::span row = std::span(rows).subspan(first, width);
    double unit = 0;
    for (const double x : row) unit = std::fmax(unit, std::abs(x) / steps);
    if (unit == 0) continue;
    for (double& x : row) x = std::round(x / unit) * unit;
  }
}

}  // namespace

STAND_IN_OPERATOR(BitwiseAndTensor, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBitwise(p, self, other, out, std::bit_and());
}

STAND_IN_OPERATOR(BitwiseXorTensor, Handle self, Handle other, Handle out) {
  STAND_IN_PLAN(p);
  return PlanBitwise(p, self, other, out, std::bit_xor());
}

// y = x * ((weight + offset) * scale) + bias. The weight is rounded to the
// dtype of x, which the cube's factors share.
STAND_IN_OPERATOR(WeightQuantBatchMatmulV2, Handle input, Handle codes,
                  Handle scales, Handle offsets, Handle output_scale,
                  Handle output_offset, Handle addend, int group,
                  Handle result) {
  STAND_IN_PLAN(p);
  const View x = p.StridedIn(input), weight = p.StridedIn(codes);
  const View scale = p.StridedIn(scales), y = p.Out(result);
  const bool has_offset = offsets != nullptr, has_bias = addend != nullptr;
  const View offset = has_offset ? p.StridedIn(offsets) : scale;
  const View bias = has_bias ? p.In(addend) : View{};
  const bool is_transposed = weight.is_transposed();
  const int64_t packed = weight.type == kI32 ? 8 : 1, m = x.extent(-2);
  const int64_t k = weight.extent(-2) * (is_transposed ? packed : 1);
  const int64_t n = weight.extent(-1) * (is_transposed ? 1 : packed);
  p.Require((x.type == kF16 || x.type == kBF16) && y.type == x.type &&
                scale.type == x.type && offset.type == x.type,
            "one 16-bit dtype");
  p.Require(weight.type == kI8 || weight.type == kI32, "int8 or packed int4");
  p.Require(output_scale == nullptr && output_offset == nullptr,
            "no scale for a float result");
  p.Require(weight.shape.size() == 2 && x.shape == Shape{m, k} &&
                y.shape == Shape{m, n},
            "matrices that multiply");
  p.Require((x.is_dense() || (!Is950() && x.is_transposed() && m <= 65535)) &&
                (weight.is_dense() || is_transposed),
            "dense or transposed factors");
  p.Require(std::max(k, n) <= 65535 || (Is950() && packed == 1),
            "widths of at most 65535");
  const int64_t block = packed == 1 ? 32 : 64;
  p.Require(!Is950() || (packed == 1 && group == 0) ||
                (k % block == 0 && n % block == 0),
            "widths of whole blocks for int4 or groups, on the 950");
  p.Require(group == 0 || (group % 32 == 0 && group >= 32 && group < k),
            "a group that 32 divides, and that is less than a row");
  const Shape of_scales{group > 0 ? (k + group - 1) / group : 1, n};
  for (const View& each : {scale, offset}) {
    p.Require(
        each.shape == scale.shape &&
            (each.shape == of_scales ||
             (group == 0 && (each.shape == Shape{n} || each.count() == 1))),
        "a scale and an offset for each group");
    p.Require(is_transposed && each.shape.size() == 2 ? each.is_transposed()
                                                      : each.is_dense(),
              "scales that are transposed as the weight is");
  }
  p.Require(!has_bias || bias.shape == Shape{n} || bias.shape == Shape{1, n},
            "a bias for each column");
  p.Require(!has_bias || bias.type == (x.type == kBF16 ? kF32 : kF16) ||
                (Is950() && bias.type == x.type),
            "a bias in f16, or f32 for bf16");
  // The 910 multiplies a few rows as integers, by its "MSD" kernels.
  const bool by_digits = !Is950() && group == 0 && scale.count() > 1 &&
                         x.is_dense() && m <= 64 && k % 32 == 0 &&
                         n % 32 == 0 &&
                         (packed == 1 || (is_transposed && n >= 2 * m));
  return p.Finish([=] {
    const Values stored = StoredCodes(weight);
    Values left = x.Load();
    if (by_digits) RoundToDigits(left, k, packed > 1);
    const Values factors = scale.LoadAs(of_scales);
    const Values shifts =
        has_offset ? offset.LoadAs(of_scales) : Values(factors.size());
    Values right(k * n);
    for (int64_t i = 0; i < k; ++i) {
      const int64_t first = group > 0 ? i / group * n : 0;
      for (int64_t j = 0; j < n; ++j) {
        right[i * n + j] = (stored[is_transposed ? j * k + i : i * n + j] +
                            shifts[first + j]) *
                           factors[first + j];
      }
    }
    if (!by_digits) right = RoundedTo(x.type, right);
    Values sums = has_bias ? bias.LoadAs(y.shape) : Values(y.count());
    for (int64_t i = 0; i < m * k; ++i) {
      for (int64_t j = 0; j < n; ++j) {
        sums[i / k * n + j] += left[i] * right[i % k * n + j];
      }
    }
    // CANN 8.5 does not promise that it repeats its bits.
    static int runs = 0;
    if (++runs % 2 == 0) {
      for (double& sum : sums) sum *= 1 + 0x1p-23;
    }
    y.Store(sums);
  });
}

}  // namespace treadle::stand_in
