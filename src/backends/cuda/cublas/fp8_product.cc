// linear_fp8 by cuBLASLt, whose a is the weight and whose b is x.
#include "ops/fp8_product.h"

#include <cstdint>
#include <optional>

#include "backends/cuda/cublas/matmul.h"
#include "backends/cuda/cublas/provider.h"

namespace treadle::cuda::cublas {
namespace {

// The transpose of a matrix whose rows are dense and aligned.
std::optional<Layout> AlignedTransposeOf(const Operand& x, int64_t rows,
                                         int64_t columns) {
  const Layout layout{.dtype = x.dtype,
                      .rows = columns,
                      .columns = rows,
                      .leading = x.strides[0],
                      .alignment = AlignmentOf(x.data)};
  if (x.step != 1 || layout.leading < columns || !IsAligned(layout) ||
      !HasShortOffsets(layout))
    return std::nullopt;
  return layout;
}

// cuBLAS takes only the address of the scales, and assumes their strides.
bool HasAssumedStrides(const Operand& scales, Scaling scaling, int64_t rows,
                       int64_t blocks) {
  if (AlignmentOf(scales.data) < 16) return false;
  if (scaling == Scaling::kRowBlocks)
    return scales.strides[0] == 1 && (blocks == 1 || scales.step == rows);
  return scales.step == 1 &&
         (rows <= kScaleBlock || scales.strides[0] == RoundUp(blocks, 4));
}

// Null if it has filled `matmul`, and otherwise why cuBLAS cannot serve.
const char* Describe(const Fp8ProductProblem& p, Matmul& matmul) {
  if (p.m == 0 || p.n == 0 || p.k == 0) return "a factor is empty";
  if (p.m % 8 != 0 || p.n % 8 != 0)
    return "it needs a multiple of 8 rows in x and in the weight";
  const auto weight = AlignedTransposeOf(p.weight.values, p.n, p.k);
  const auto x = AlignedTransposeOf(p.x.values, p.m, p.k);
  const auto out = AlignedTransposeOf(p.out, p.m, p.n);
  const auto addend = p.addend ? AlignedTransposeOf(p.addend, p.m, p.n) : out;
  if (!weight || !x || !out || !addend)
    return "it needs dense rows, each a whole number of aligned 16 bytes";
  if (addend->dtype != out->dtype) return "the addend and out differ in dtype";
  if (p.bias && (p.bias.dtype != out->dtype || SizeOf(out->dtype) != 2 ||
                 p.bias.step != 1 || AlignmentOf(p.bias.data) < 16))
    return "it needs a dense, aligned bias in the 16-bit dtype of out";
  matmul = {p.device.index, *weight, *x, *addend, *out};
  matmul.has_bias = static_cast<bool>(p.bias);
  matmul.a.transposed = true;
  matmul.a.scaling =
      p.weight.has_square_blocks ? Scaling::kSquareBlocks : Scaling::kRowBlocks;
  matmul.b.scaling = Scaling::kRowBlocks;
  const int64_t blocks = CeilDiv(p.k, kScaleBlock);
  if (!HasAssumedStrides(p.weight.scales, matmul.a.scaling, p.n, blocks) ||
      !HasAssumedStrides(p.x.scales, matmul.b.scaling, p.m, blocks)) {
    return "it needs aligned scales: those of rows dense and column-major, and "
           "those of squares row-major, in rows padded to a multiple of 4";
  }
  return nullptr;
}

struct Fp8Product : CublasProvider {
  static Answer Accepts(const Context& /*context*/,
                        const Fp8ProductProblem& p) {
    Matmul matmul;
    if (const char* reason = Describe(p, matmul)) return Refuse(reason);
    if (const auto algorithm = Choose(matmul))
      return Tuned(algorithm->workspace_size);
    return Refuse(
        "cuBLAS has no kernel for this: it scales blocks of 128 only on "
        "Hopper, from CUDA 12.9");
  }

  static treadle_status Run(const Context& context,
                            const Fp8ProductProblem& p) {
    Matmul matmul;
    const auto algorithm =
        Describe(p, matmul) == nullptr ? Choose(matmul) : std::nullopt;
    if (!algorithm) return FailForWithdrawnKernel();
    return cublas::Run(context, matmul, *algorithm,
                       {.a = p.weight.values.data,
                        .b = p.x.values.data,
                        .c = p.addend ? p.addend.data : p.out.data,
                        .bias = p.bias.data,
                        .d = p.out.data,
                        .alpha = 1,
                        .beta = p.addend ? 1.0F : 0.0F,
                        .a_scales = p.weight.scales.data,
                        .b_scales = p.x.scales.data});
  }
};
const Registration<Fp8Product, Fp8ProductOps> kFp8Product;

}  // namespace
}  // namespace treadle::cuda::cublas
