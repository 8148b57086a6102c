// Products with int8 and int4 weights. What WeightQuantBatchMatmulV2 cannot
// take is dequantised into the workspace, and multiplied plainly.
#include "ops/quantized_weight.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "backends/ascend/aclnn/arithmetic.h"
#include "backends/ascend/aclnn/product.h"
#include "backends/ascend/aclnn/provider.h"
#include "backends/ascend/chip.h"
#include "treadle/ops/product.h"

namespace treadle::ascend {

namespace aclnn {
// The bitwise operators that take a scalar would widen int32 to int64.
TREADLE_ACLNN_OPERATOR(BitwiseAndTensor, T, T, T);
TREADLE_ACLNN_OPERATOR(BitwiseXorTensor, T, T, T);
TREADLE_ACLNN_OPERATOR(WeightQuantBatchMatmulV2, T, T, T, T, T, T, T, int, T);
}  // namespace aclnn

namespace {

constexpr int64_t kMostDequantizedAtOnce = 1 << 23;

Tensor PairOf(Sequence& s, int64_t first, int64_t second, DataType dtype) {
  const Tensor pair = s.Temporary({2}, dtype);
  s.Call(aclnn::kArange, first, second + 1, second - first, pair);
  return pair;
}

// The codes of some rows, in f32.
Tensor CodesOf(Sequence& s, const Tensor& rows) {
  if (TypeOf(rows) == DataType::kInt8) return s.Clone(rows, kF32);
  const int64_t count = rows.shape[0], pairs = 4 * rows.shape[1];
  const Tensor bytes(s.Input(rows, DataType::kInt32).data, DataType::kInt8,
                     {count, pairs, 1}, DeviceOf(rows));
  const Tensor masked = s.Temporary({count, pairs, 2}, DataType::kInt32);
  const Tensor wide = s.Clone(bytes, DataType::kInt32);
  s.Call(aclnn::kBitwiseAndTensor, wide,
         PairOf(s, 0x0f, 0xf0, DataType::kInt32), masked);
  const Tensor nibbles =
      Apply(s, aclnn::kDiv, s.Clone(masked, kF32), PairOf(s, 1, 16, kF32));
  return Reshape(Shifted(s, nibbles, -kInt4Offset), {count, 2 * pairs});
}

// Writes W to `out`, which may have any layout.
template <typename Args>
void DequantizeInto(Sequence& s, const Args& a, const Tensor& out) {
  const QuantizedWeight w = QuantizedWeightOf(a);
  if (w.k == 0) return;
  const int64_t at_once =
      w.has_block_scales ? kScaledRows
                         : std::max<int64_t>(kMostDequantizedAtOnce / w.k, 1);
  const int64_t padded = w.groups * w.group;
  for (int64_t first = 0; first < w.n && s.ok(); first += at_once) {
    const Sequence::Scope scope(s);
    const int64_t count = std::min(at_once, w.n - first);
    const auto of_groups = [&](const treadle_tensor& all) {
      const Tensor rows = Tensor(all).Slice(0, w.ScaleRowOf(first),
                                            w.has_block_scales ? 1 : count);
      return Reshape(s.Input(rows, kF32), {rows.shape[0], w.groups, 1});
    };
    Tensor values = CodesOf(s, Tensor(*a.weight).Slice(0, first, count));
    if (padded > w.k) {
      const Tensor whole_groups = s.Temporary({count, padded}, kF32);
      s.Copy(whole_groups.Slice(1, 0, w.k), values);
      values = whole_groups;
    }
    values = Reshape(values, {count, w.groups, w.group});
    if (a.zero_point != nullptr) {
      s.Call(aclnn::kInplaceAdd, values, of_groups(*a.zero_point), -1.0F);
    }
    values = Times(s, values, of_groups(*a.scale));
    s.Copy(out.Slice(0, first, count),
           Reshape(values, {count, padded}).Slice(1, 0, w.k));
  }
}

template <typename Args>
Tensor Dequantized(Sequence& s, const Args& a, DataType dtype) {
  const QuantizedWeight w = QuantizedWeightOf(a);
  const Tensor weight = s.Temporary({w.n, w.k}, dtype);
  DequantizeInto(s, a, weight);
  return weight;
}

// Why the whole weight must be dequantised first, or null.
const char* CodesObstacle(const LinearQuantizedArgs& a) {
  const QuantizedWeight w = QuantizedWeightOf(a);
  const DataType dtype = SharedType({a.x, a.scale, a.out});
  if (dtype == kF32 || (a.bias != nullptr && TypeOf(*a.bias) != dtype &&
                        TypeOf(*a.bias) != BiasTypeFor(dtype))) {
    return "CANN multiplies by codes only if x, the scales, the bias and the "
           "result have one 16-bit dtype";
  }
  if (w.has_block_scales || (w.groups > 1 && w.group % 32 != 0)) {
    return "CANN multiplies by codes only if each row has its own scales, for "
           "all of it or for groups that 32 divides";
  }
  if (w.k == 0 || std::max(w.n, w.k) > kLongestInnerAxis) {
    return "CANN multiplies by codes only with widths from 1 to 65535";
  }
  const bool is_int4 = w.format == WeightFormat::kInt4;
  const int64_t block = is_int4 ? 2 * kBlockBytes : kBlockBytes;
  if (kCodesNeedWholeBlocks && (is_int4 || w.groups > 1) &&
      (w.n % block != 0 || w.k % block != 0)) {
    return "on this chip, CANN 8.5 multiplies by int4 only with widths that 64 "
           "divides, and by groups of int8 only with widths that 32 divides";
  }
  // CANN then rounds x to about 12 bits of its row's largest value. For int8 it
  // keeps 16, so that is let through.
  if (is_int4 && w.groups == 1 &&
      ElementCount(*a.x) / w.k <= kMostRowsMultipliedAsIntegers) {
    return "on this chip, CANN would quantise up to 64 rows of x to multiply "
           "them by int4 that has no groups";
  }
  return nullptr;
}

// CANN packs int4 in our order, but in two's complement. Flipping a nibble's
// top bit takes our offset away.
Tensor SignedCodes(Sequence& s, const treadle_tensor& weight) {
  const Tensor codes = s.Input(weight, TypeOf(weight));
  if (TypeOf(weight) == DataType::kInt8) return codes;
  const Tensor top_bits = Full(s, {1}, DataType::kInt32,
                               int64_t{std::bit_cast<int32_t>(0x88888888U)});
  return Apply(s, aclnn::kBitwiseXorTensor, codes, top_bits);
}

void MultiplyByCodes(Sequence& s, const LinearQuantizedArgs& a) {
  const QuantizedWeight w = QuantizedWeightOf(a);
  const DataType dtype = TypeOf(*a.x);
  const Tensor x = AsRows(s.Input(*a.x, dtype));
  const Tensor codes = SignedCodes(s, *a.weight);
  const Tensor scale = s.Input(*a.scale, dtype);
  std::optional<Tensor> offset, bias;
  // CANN adds its offset.
  if (a.zero_point != nullptr) {
    offset = Scaled(s, s.Clone(*a.zero_point, dtype), -1);
  }
  if (a.bias != nullptr) bias = s.Input(*a.bias, BiasTypeFor(dtype));
  const Tensor out = AsRows(s.Output(*a.out, dtype));
  const auto multiply = [&](const auto& arrange, int64_t group) {
    s.Call(aclnn::kWeightQuantBatchMatmulV2, x, TransposeOf{codes},
           arrange(scale),
           offset ? std::optional(arrange(*offset)) : std::nullopt, nullptr,
           nullptr, bias, group, out);
  };
  if (w.groups > 1) {
    multiply([](const Tensor& each) { return TransposeOf{each}; }, w.group);
  } else {
    multiply([&](const Tensor& each) { return Reshape(each, {w.n}); }, 0);
  }
}

struct QuantizedProduct : AclnnProvider<QuantizedProduct> {
  template <typename Args>
  static Answer Accepts(const Context& context, const Args& a) {
    if (QuantizedWeightOf(a).format == WeightFormat::kFloat8) {
      return Refuse("the codes are float8, and only int8 and int4 are served");
    }
    const Answer answer = AclnnProvider::Accepts(context, a);
    if constexpr (std::is_same_v<Args, LinearQuantizedArgs>) {
      const char* obstacle = CodesObstacle(a);
      if (obstacle != nullptr && answer.fit == TREADLE_FIT_TUNED) {
        return Slow(obstacle, answer.workspace_size);
      }
    }
    return answer;
  }

  static void Describe(Sequence& s, const DequantizeArgs& a) {
    DequantizeInto(s, a, Tensor(*a.out));
  }

  static void Describe(Sequence& s, const LinearQuantizedArgs& a) {
    if (ElementCount(*a.out) == 0) return;
    if (CodesObstacle(a) == nullptr) return MultiplyByCodes(s, a);
    const Tensor weight = Dequantized(s, a, TypeOf(*a.x));
    DescribeLinear(s,
                   {.x = a.x, .weight = &weight, .bias = a.bias, .out = a.out});
  }

  static void Describe(Sequence& s, const LinearQuantizedBackwardArgs& a) {
    if (a.grad_x != nullptr) {
      const Tensor weight = Transposed(Dequantized(s, a, TypeOf(*a.grad_out)));
      DescribeLinear(s, {.x = a.grad_out, .weight = &weight, .out = a.grad_x});
    }
    if (a.grad_bias != nullptr) DeliverSum(s, *a.grad_bias, *a.grad_out);
  }
};

const Registration<QuantizedProduct, OpList<DequantizeArgs, LinearQuantizedArgs,
                                            LinearQuantizedBackwardArgs>>
    kQuantizedProduct;

}  // namespace
}  // namespace treadle::ascend
