// linear_fp8 for any layout on any GPU, without tensor cores. A thread computes
// one result.
#include "backends/cuda/native/float8.cuh"
#include "ops/fp8_product.h"

namespace treadle::cuda {
namespace {

TREADLE_DEVICE float StoredAt(const ScaledMatrix& matrix, int64_t row,
                              int64_t column) {
  const uint8_t bits = static_cast<const uint8_t*>(
      matrix.values.data)[OffsetAt(matrix.values, row, column)];
  return WidenHalf(Float8PairToF16(bits, false), false, kF16);
}

TREADLE_DEVICE float ScaleAt(const ScaledMatrix& matrix, int64_t row,
                             int64_t block) {
  return LoadFloat(matrix.scales, OffsetAt(matrix.scales, row, block));
}

__global__ void Fp8ProductKernel(const __grid_constant__ Fp8ProductProblem p,
                                 Overlap overlap) {
  const int64_t i = GlobalThread() / p.n, j = GlobalThread() % p.n;
  WaitAndLaunchNext(overlap);
  if (i >= p.m) return;
  float total = 0;
  for (int64_t block = 0; block * kScaleBlock < p.k; ++block) {
    const int64_t end = min((block + 1) * kScaleBlock, p.k);
    float sum = 0;
    for (int64_t inner = block * kScaleBlock; inner < end; ++inner)
      sum = fmaf(StoredAt(p.x, i, inner), StoredAt(p.weight, j, inner), sum);
    total = fmaf(sum * ScaleAt(p.x, i, block),
                 ScaleAt(p.weight, p.weight.ScaleRowOf(j), block), total);
  }
  if (p.bias) total += LoadFloat(p.bias, j * p.bias.step);
  if (p.addend) total += LoadFloat(p.addend, OffsetAt(p.addend, i, j));
  StoreFloat(p.out, OffsetAt(p.out, i, j), total);
}

struct Fp8Product : NativeProvider {
  static Answer Accepts(const Context& /*context*/) {
    return Slow("it uses no tensor cores");
  }

  static treadle_status Run(const Context& context,
                            const Fp8ProductProblem& p) {
    constexpr int kThreads = 256;
    return Launch(Fp8ProductKernel, {CeilDiv(p.m * p.n, kThreads), kThreads},
                  context, p.device, p);
  }
};
const Registration<Fp8Product, Fp8ProductOps> kFp8Product;

}  // namespace
}  // namespace treadle::cuda
