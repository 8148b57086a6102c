#include "ops/fp8_product.h"

#include <numeric>

#include "backends/cpu/reference/reference.h"

namespace treadle::cpu::reference {
namespace {

void Widen(const Operand& matrix, int64_t row, int64_t width, double* to) {
  for (int64_t i = 0; i < width; ++i) to[i] = At(matrix, row, i);
}

// Of row i of x and row j of the weight, which have been widened.
double ScaledDot(const Fp8ProductProblem& p, int64_t i, const double* x,
                 int64_t j, const double* weight) {
  double sum = 0;
  for (int64_t first = 0; first < p.k; first += kScaleBlock) {
    const int64_t block = first / kScaleBlock;
    const int64_t end = std::min(first + kScaleBlock, p.k);
    sum += std::inner_product(x + first, x + end, weight + first, 0.0) *
           At(p.x.scales, i, block) *
           At(p.weight.scales, p.weight.ScaleRowOf(j), block);
  }
  return sum;
}

// The workspace holds a row of the weight and a few of x.
struct Fp8Product : Provider {
  static constexpr int64_t kHeldRows = 128;

  static Answer Accepts(const Context& /*context*/,
                        const Fp8ProductProblem& p) {
    return Plain((1 + std::min(p.m, kHeldRows)) * p.k);
  }

  static treadle_status Run(const Context& context,
                            const Fp8ProductProblem& p) {
    auto* const weight = static_cast<double*>(context.workspace);
    const auto x = [&](int64_t i) {
      return weight + (1 + i % kHeldRows) * p.k;
    };
    for (int64_t first = 0; first < p.m; first += kHeldRows) {
      const int64_t end = std::min(first + kHeldRows, p.m);
      for (int64_t i = first; i < end; ++i) Widen(p.x.values, i, p.k, x(i));
      for (int64_t j = 0; j < p.n; ++j) {
        Widen(p.weight.values, j, p.k, weight);
        for (int64_t i = first; i < end; ++i) {
          double sum = ScaledDot(p, i, x(i), j, weight);
          if (p.bias) sum += Get(p.bias, j);
          if (p.addend) sum += At(p.addend, i, j);
          Set(RowOf(p.out, i), j, static_cast<float>(sum));
        }
      }
    }
    return TREADLE_OK;
  }
};

const Registration<Fp8Product, Fp8ProductOps> kFp8Product;

}  // namespace
}  // namespace treadle::cpu::reference
