// One call of cublasLtMatmul, and the choice of its algorithm.
#ifndef TREADLE_BACKENDS_CUDA_CUBLAS_MATMUL_H_
#define TREADLE_BACKENDS_CUDA_CUBLAS_MATMUL_H_

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cuda/cublas/api.h"

namespace treadle::cuda::cublas {

// Which float8 values share a scale: 128 along the inner axis, or 128 by 128.
enum class Scaling { kNone, kRowBlocks, kSquareBlocks };

// A batch of column-major matrices, as they lie in memory.
struct Layout {
  DataType dtype = DataType::kFloat32;
  int64_t rows = 0, columns = 0;
  int64_t leading = 0;
  int64_t batch_stride = 0;
  uint32_t alignment = 0;  // In bytes.
  bool transposed = false;
  Scaling scaling = Scaling::kNone;

  auto operator<=>(const Layout&) const = default;
};

// A Layout's alignment. `offsets` has the bits of those in bytes that are
// added.
uint32_t AlignmentOf(const void* data, int64_t offsets = 0);
// Whether each column is a whole number of aligned 16 bytes.
bool IsAligned(const Layout& x);
// Some of cuBLAS's kernels form the offsets within a tile in 32 bits.
bool HasShortOffsets(const Layout& x);

// d = alpha * op(a) * op(b) + beta * c + bias, where the bias is a column.
struct Matmul {
  int device_index = 0;
  Layout a, b, c, d;
  int32_t batch = 1;
  bool has_bias = false;
  bool allow_tf32 = false;

  auto operator<=>(const Matmul&) const = default;
};

struct Algorithm {
  cublasLtHandle_t handle;
  cublasLtMatmulAlgo_t algo;
  size_t workspace_size;
};

// Empty if cuBLAS has no algorithm that keeps partial sums in f32.
std::optional<Algorithm> Choose(const Matmul& matmul);

struct Operands {
  const void *a = nullptr, *b = nullptr, *c = nullptr, *bias = nullptr;
  void* d = nullptr;
  float alpha = 1, beta = 0;
  const void *a_scales = nullptr, *b_scales = nullptr;
};

treadle_status Run(const Context& context, const Matmul& matmul,
                   const Algorithm& algorithm, const Operands& operands);

}  // namespace treadle::cuda::cublas

#endif  // TREADLE_BACKENDS_CUDA_CUBLAS_MATMUL_H_
