// The native products, and a plain tiled kernel for any layout and dtypes.
#include "backends/cuda/native/product.cuh"
#include "backends/cuda/product_finish.h"
#include "ops/product.h"

namespace treadle::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 64;
constexpr int kDepth = 16;
constexpr int kSide = 16;  // Threads along each side of a tile.
constexpr int kEach = kTile / kSide;

struct Params : GemmProblem {
  Divider columns, rows;  // Of tiles, or in FinishKernel of elements.
  const float* sums;
};

using Panel = float[kDepth][kTile + 1];

// Neighbouring threads read along whichever axis is the denser.
TREADLE_DEVICE void LoadPanel(const Vector& matrix, int64_t at,
                              int64_t outer_stride, int64_t outer_left,
                              int64_t inner_stride, int64_t inner_left,
                              Panel& panel) {
  const bool along_inner = llabs(inner_stride) < llabs(outer_stride);
  for (int i = threadIdx.x; i < kTile * kDepth; i += kThreads) {
    const int outer = along_inner ? i / kDepth : i % kTile;
    const int inner = along_inner ? i % kDepth : i / kTile;
    panel[inner][outer] = outer < outer_left && inner < inner_left
                              ? LoadFloat(matrix, at + outer * outer_stride +
                                                      inner * inner_stride)
                              : 0.0F;
  }
}

__global__ void __launch_bounds__(kThreads)
    TiledKernel(const __grid_constant__ Params p, Overlap overlap) {
  __shared__ Panel a;
  __shared__ Panel b;
  int64_t entry = blockIdx.x;
  const int64_t column = p.columns.Split(entry) * kTile;
  const int64_t row = p.rows.Split(entry) * kTile;
  const auto [a_at, b_at, c_at, out_at] =
      RowOffsets(p.batch, entry, p.a, p.b, p.c, p.out);
  const int x = threadIdx.x % kSide;
  const int y = threadIdx.x / kSide;
  WaitAndLaunchNext(overlap);

  float sums[kEach][kEach] = {};
  for (int64_t k = 0; k < p.k; k += kDepth) {
    LoadPanel(p.a, a_at + row * p.a.row_stride + k * p.a.step, p.a.row_stride,
              p.m - row, p.a.step, p.k - k, a);
    LoadPanel(p.b, b_at + column * p.b.step + k * p.b.row_stride, p.b.step,
              p.n - column, p.b.row_stride, p.k - k, b);
    __syncthreads();
    // Summing each panel apart keeps the rounding errors of a long axis small.
    float parts[kEach][kEach] = {};
    TREADLE_UNROLLED (inner, kDepth) {
      TREADLE_UNROLLED (i, kEach) {
        TREADLE_UNROLLED (j, kEach)
          parts[i][j] = fmaf(a[inner][y + i * kSide], b[inner][x + j * kSide],
                             parts[i][j]);
      }
    }
    TREADLE_UNROLLED (i, kEach) {
      TREADLE_UNROLLED (j, kEach) sums[i][j] += parts[i][j];
    }
    __syncthreads();
  }
  TREADLE_UNROLLED (i, kEach) {
    TREADLE_UNROLLED (j, kEach) {
      const int64_t own_row = row + y + i * kSide;
      const int64_t own_column = column + x + j * kSide;
      if (own_row < p.m && own_column < p.n)
        FinishElement(p, c_at, out_at, own_row, own_column, sums[i][j]);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    FinishKernel(const __grid_constant__ Params p, Overlap overlap) {
  int64_t entry = GlobalThread();
  const int64_t column = p.columns.Split(entry);
  const int64_t row = p.rows.Split(entry);
  if (entry >= p.batch.count) return;
  const auto [c_at, out_at] = RowOffsets(p.batch, entry, p.c, p.out);
  WaitAndLaunchNext(overlap);
  FinishElement(p, c_at, out_at, row, column, p.sums[GlobalThread()]);
}

const char* WhyNotTuned(const GemmProblem& p) {
  if (p.batch.count != 1 || p.m * p.n * p.k == 0 || p.n >= (1 << 30) ||
      (p.m > kFewRows && !IsSmallProduct(p))) {
    return "it is tuned for one product of 1 to 8 rows, or of up to 64 with a "
           "small weight";
  }
  if (p.a.dtype != p.b.dtype || p.a.dtype == kF32)
    return "it is tuned for factors that are both f16 or both bf16";
  if (!HasPackedFactors(p)) {
    return "it is tuned for factors whose inner axis is dense, in aligned "
           "pieces of 16 bytes";
  }
  return nullptr;
}

struct Product : NativeProvider {
  static Answer Accepts(const Context& context, const GemmProblem& p) {
    if (IsBatchInvariant(context)) {
      // `hopper` would take each alone, and sum in another order.
      if (p.batch.count > 1 && p.a.dtype != kF32 &&
          HasHopperKernels(p.device.index)) {
        return Refuse(
            "for the same bits in any batch, it needs evenly spaced rows and "
            "one right factor");
      }
      return Slow("for the same bits in any batch, it uses no tensor cores");
    }
    const char* reason = WhyNotTuned(p);
    return reason == nullptr ? Tuned() : Slow(reason);
  }

  static treadle_status Run(const Context& context, const GemmProblem& p) {
    if (WhyNotTuned(p) == nullptr && !IsBatchInvariant(context)) {
      return p.m <= kFewRows ? RunFewRows(context, {&p, 1})
                             : RunSmallProduct(context, p);
    }
    const int64_t columns = CeilDiv(p.n, kTile);
    const int64_t rows = CeilDiv(p.m, kTile);
    return Launch(TiledKernel, {p.batch.count * rows * columns, dim3(kThreads)},
                  context, p.device,
                  Params{p, Divider(columns), Divider(rows), nullptr});
  }
};
const Registration<Product, GemmOps> kProduct;

}  // namespace

treadle_status FinishProduct(const Context& context, const GemmProblem& p,
                             const float* sums) {
  return Launch(FinishKernel,
                {CeilDiv(p.batch.count * p.m * p.n, kThreads), dim3(kThreads)},
                context, p.device, Params{p, Divider(p.n), Divider(p.m), sums});
}

}  // namespace treadle::cuda
