// linear and gemm by cuBLASLt. A row-major result is the column-major product
// of the transposes, in the other order.
#include "ops/product.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "backends/cuda/cublas/matmul.h"
#include "backends/cuda/cublas/provider.h"
#include "backends/cuda/product_finish.h"

namespace treadle::cuda::cublas {
namespace {

constexpr DataType kF32 = DataType::kFloat32;
constexpr int64_t kMostBatch = 65535;  // The extent of a grid's third axis.

// Some of cuBLAS's kernels form offsets in 32 bits.
constexpr int64_t kMostBatchStride = 1 << 28;

// The transposes of `x`, which is [rows, columns], with the last batch axis.
std::optional<Layout> TransposeOf(const Matrices& x, int64_t rows,
                                  int64_t columns, const RowShape& batch) {
  Layout layout{.dtype = x.dtype,
                .batch_stride = batch.extents[batch.rank - 1] > 1
                                    ? x.strides[batch.rank - 1]
                                    : 0};
  layout.transposed = !((columns == 1 || x.step == 1) &&
                        (rows == 1 || x.row_stride >= columns));
  if (layout.transposed &&
      !((rows == 1 || x.row_stride == 1) && (columns == 1 || x.step >= rows)))
    return std::nullopt;
  layout.rows = layout.transposed ? rows : columns;
  layout.columns = layout.transposed ? columns : rows;
  layout.leading = layout.columns == 1 ? layout.rows
                   : layout.transposed ? x.step
                                       : x.row_stride;
  if (layout.batch_stride < 0 || !HasShortOffsets(layout)) return std::nullopt;
  int64_t offsets = 0;
  for (int axis = 0; axis < batch.rank && batch.count > 1; ++axis)
    offsets |= x.strides[axis] * SizeOf(x.dtype);
  layout.alignment = AlignmentOf(x.data, offsets);
  return layout;
}

// A problem that cuBLAS solves alone.
struct Direct {
  static std::optional<Direct> Of(const GemmProblem& given) {
    const GemmProblem p = WithDenseResultRows(given);
    const auto a = TransposeOf(p.a, p.m, p.k, p.batch);
    const auto b = TransposeOf(p.b, p.k, p.n, p.batch);
    const auto out = TransposeOf(p.out, p.m, p.n, p.batch);
    const auto c = p.c ? TransposeOf(p.c, p.m, p.n, p.batch) : out;
    if (!a || !b || !out || !c || out->transposed || c->transposed ||
        c->dtype != out->dtype)
      return std::nullopt;
    if (out->dtype != a->dtype && out->dtype != kF32) return std::nullopt;
    if (p.bias && (p.bias.dtype != out->dtype || out->dtype != a->dtype ||
                   p.bias.step != 1 ||
                   reinterpret_cast<uintptr_t>(p.bias.data) % 16 != 0))
      return std::nullopt;
    // Given c as well, or rows that are not aligned, cuBLAS may round before it
    // adds the bias.
    if (p.bias && out->dtype != kF32 &&
        (p.c || !IsAligned(*a) || !IsAligned(*b) || !IsAligned(*out)))
      return std::nullopt;
    const int64_t farthest = std::max(
        {a->batch_stride, b->batch_stride, c->batch_stride, out->batch_stride});
    const int64_t batch =
        farthest > kMostBatchStride ? 1 : p.batch.extents[p.batch.rank - 1];
    if (batch > kMostBatch) return std::nullopt;
    const Matmul matmul{p.device.index,
                        *b,
                        *a,
                        *c,
                        *out,
                        static_cast<int32_t>(batch),
                        static_cast<bool>(p.bias),
                        p.allow_tf32 && a->dtype == kF32};
    const auto algorithm = Choose(matmul);
    if (!algorithm) return std::nullopt;
    return Direct{p, matmul, *algorithm};
  }

  treadle_status Run(const Context& context) const {
    // Given exactly 1, cuBLAS rounds the product to 16 bits before it adds c.
    // The float next to it errs no more than an f32 multiplication does.
    const float beta = p.beta == 1 && p.out.dtype != kF32
                           ? std::nextafter(1.0F, 0.0F)
                           : p.beta;
    for (int64_t entry = 0; entry < p.batch.count; entry += matmul.batch) {
      const auto at = [&](const Matrices& x) {
        return p.batch.Row(x, entry).data;
      };
      TREADLE_RETURN_IF_ERROR(
          cublas::Run(context, matmul, algorithm,
                      {at(p.b), at(p.a), at(p.c ? p.c : p.out), p.bias.data,
                       at(p.out), p.alpha, beta}));
    }
    return TREADLE_OK;
  }

  GemmProblem p;
  Matmul matmul;
  Algorithm algorithm;
};

// The bare product, into dense f32 sums.
GemmProblem Bare(GemmProblem p, void* sums) {
  p.out = {{{sums}}, p.n};
  int64_t stride = p.m * p.n;
  for (int axis = p.batch.rank - 1; axis >= 0; --axis) {
    p.out.strides[axis] = stride;
    stride *= p.batch.extents[axis];
  }
  p.c = {};
  p.bias = {};
  p.alpha = 1;
  p.beta = 0;
  return p;
}

int64_t SumsBytes(const GemmProblem& p) {
  return RoundUp(p.batch.count * p.m * p.n * SizeOf(kF32), 256);
}

struct Product : CublasProvider {
  static Answer Accepts(const Context& /*context*/, const GemmProblem& p) {
    if (p.batch.count == 0 || p.m == 0 || p.n == 0 || p.k == 0)
      return Refuse("a factor is empty");
    if (p.a.dtype != p.b.dtype) return Refuse("the factors differ in dtype");
    // With an alpha of 0 it reads no factor, and so would hide their NaNs.
    if (const auto direct = p.alpha != 0 ? Direct::Of(p) : std::nullopt)
      return Tuned(direct->algorithm.workspace_size);
    if (const auto bare =
            Direct::Of(Bare(p, reinterpret_cast<void*>(uintptr_t{256}))))
      return Tuned(SumsBytes(p) + bare->algorithm.workspace_size);
    return Refuse(
        "cuBLAS has no kernel for factors with these strides and this "
        "alignment");
  }

  static treadle_status Run(const Context& context, const GemmProblem& p) {
    if (const auto direct = p.alpha != 0 ? Direct::Of(p) : std::nullopt)
      return direct->Run(context);
    const auto bare = Direct::Of(Bare(p, context.workspace));
    if (!bare) return FailForWithdrawnKernel();
    Context rest = context;
    rest.workspace = static_cast<char*>(context.workspace) + SumsBytes(p);
    TREADLE_RETURN_IF_ERROR(bare->Run(rest));
    return FinishProduct(context, p,
                         static_cast<const float*>(context.workspace));
  }
};
const Registration<Product, GemmOps> kProduct;

}  // namespace
}  // namespace treadle::cuda::cublas
