#include "backends/cuda/hopper/product_operands.h"

#include <algorithm>
#include <cstdint>

#include "backends/cuda/hopper/provider.h"

namespace treadle::cuda::hopper {
namespace {

// The kernels count rows, columns, steps and tiles in 32 bits.
constexpr int64_t kMostExtent = int64_t{1} << 28;
constexpr int64_t kMostResultElements = int64_t{1} << 40;

bool IsAligned(const Vector& x, int64_t stride) {
  return reinterpret_cast<uintptr_t>(x.data) % kUnitBytes == 0 &&
         stride % kUnitElements == 0 && stride >= 0 && stride <= INT32_MAX;
}

// A factor as lines along one of its axes.
struct Lines {
  Lines Across() const { return {matrix, count, length, stride, step}; }

  // A lone line has no stride of its own, and a map needs one.
  int64_t MapStride() const {
    return count > 1 ? stride : RoundUp(length, kUnitElements);
  }
  bool AreDense() const {
    return (step == 1 || length == 1) && MapStride() >= length &&
           IsAligned(matrix, MapStride());
  }

  treadle_status Map(CUtensorMap* map, int box_lines = kStepDepth) const {
    const MapAxis axes[] = {
        {static_cast<cuuint64_t>(length), 2, kPanelColumns},
        {static_cast<cuuint64_t>(count),
         static_cast<cuuint64_t>(2 * MapStride()), box_lines}};
    return EncodeMap(matrix.data, axes, map);
  }

  Vector matrix;
  int64_t length, count, step, stride;
};

// These two run along the inner axis.
Lines LeftOf(const GemmProblem& p) {
  return {p.a, p.k, p.m, p.a.step, p.a.row_stride};
}
Lines RightOf(const GemmProblem& p) {
  return {p.b, p.k, p.n, p.b.row_stride, p.b.step};
}

const char* WhyNotOne(const GemmProblem& p, DataType dtype) {
  if (p.batch.count != 1 || std::min({p.m, p.n, p.k}) == 0)
    return "it needs one product that is not empty";
  if (std::max({p.m, p.n, p.k}) > kMostExtent ||
      p.m * p.n > kMostResultElements)
    return "it needs extents of 2^28 at most, and 2^40 results";
  const auto has_dtype = [&](const Vector& x) {
    return !x || x.dtype == dtype;
  };
  if (!has_dtype(p.a) || !has_dtype(p.b) || !has_dtype(p.c) ||
      !has_dtype(p.bias) || !has_dtype(p.out))
    return "it needs one dtype for all tensors";
  const auto has_dense_rows = [&](const Vector& x, int64_t stride) {
    return !x || (x.step == 1 && IsAligned(x, p.m > 1 ? stride : 0));
  };
  if (p.n % kUnitElements != 0 || !has_dense_rows(p.out, p.out.row_stride) ||
      !has_dense_rows(p.c, p.c.row_stride) || !has_dense_rows(p.bias, 0)) {
    return "it needs results and addends whose rows are dense, in aligned "
           "pieces of 16 bytes";
  }
  if (DenseAxesOf(p)) return nullptr;
  return "it needs factors with a dense axis and aligned to 16 bytes, and not "
         "both transposed";
}

}  // namespace

std::optional<DenseAxes> DenseAxesOf(const GemmProblem& p) {
  const Lines left = LeftOf(p), right = RightOf(p);
  if (left.AreDense() && right.AreDense()) return DenseAxes::kInnerInner;
  if (!right.Across().AreDense()) return std::nullopt;
  if (left.AreDense()) return DenseAxes::kInnerOuter;
  if (left.Across().AreDense()) return DenseAxes::kOuterOuter;
  return std::nullopt;
}

const char* WhyNotMultiplied(Terms problems) {
  const GemmProblem& first = problems[0];
  if (const char* reason = WhyNoKernel(first.device, first.out.dtype))
    return reason;
  for (const GemmProblem& p : problems) {
    if (const char* reason = WhyNotOne(p, first.out.dtype)) return reason;
    if (DenseAxesOf(p) != DenseAxesOf(first))
      return "it needs products whose factors are laid out alike";
  }
  return nullptr;
}

treadle_status MapProduct(Terms terms, const ProductPlan& plan,
                          Product* product, int left_box_rows,
                          int right_box_rows) {
  product->plan = plan;
  product->device = terms[0].device;
  product->dtype = terms[0].out.dtype;
  const DenseAxes axes = DenseAxesOf(terms[0]).value_or(DenseAxes{});
  product->axes = axes;
  const DeviceGuard guard(product->device.index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  for (size_t i = 0; i < terms.size(); ++i) {
    Lines left = LeftOf(terms[i]), right = RightOf(terms[i]);
    if (axes == DenseAxes::kOuterOuter) left = left.Across();
    if (axes != DenseAxes::kInnerInner) right = right.Across();
    TREADLE_RETURN_IF_ERROR(left.Map(&product->terms[i].left, left_box_rows));
    TREADLE_RETURN_IF_ERROR(
        right.Map(&product->terms[i].right, right_box_rows));
  }
  return TREADLE_OK;
}

treadle_status MapResult(const GemmProblem& p, CUtensorMap* map) {
  const DeviceGuard guard(p.device.index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  return Lines{p.out, p.n, p.m, 1, p.out.row_stride}.Map(map, kWarpRows);
}

ProductPlan PlanLinear(const Context& context, Terms terms) {
  ProductPlan plan(terms, kTileColumns);
  if (!IsBatchInvariant(context)) plan.SplitLastWave();
  return plan;
}

LinearResults ResultsOf(const GemmProblem& p) {
  const DenseRows bias{static_cast<uint16_t*>(p.bias.data)};
  // An addend is loaded while the products run, so a bias goes there if it can.
  if (!p.c) return {DenseRowsOf(p.out), bias, {}, p.alpha, 1};
  return {DenseRowsOf(p.out), DenseRowsOf(p.c), bias, p.alpha, p.beta};
}

treadle_status RunLinear(const Context& context, Terms terms,
                         const ProductPlan& plan) {
  Product product;
  TREADLE_RETURN_IF_ERROR(MapProduct(terms, plan, &product));
  product.plan.part_sums = static_cast<float*>(context.workspace);
  ListResults results;
  for (int i = 0; i < plan.member_count; ++i)
    results.of[i] = ResultsOf(terms[i]);
  return LaunchLinear(context, product, results);
}

}  // namespace treadle::cuda::hopper
