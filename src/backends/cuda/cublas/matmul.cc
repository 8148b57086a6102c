#include "backends/cuda/cublas/matmul.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "backends/cuda/runtime.h"

namespace treadle::cuda::cublas {
namespace {

constexpr size_t kMostRemembered = 2048;
constexpr uint64_t kMostWorkspace = 32 << 20;  // NVIDIA's advice for Hopper.

cudaDataType_t CudaTypeOf(DataType dtype) {
  if (dtype == DataType::kFloat32) return CUDA_R_32F;
  if (dtype == DataType::kFloat8E4M3FN) return CUDA_R_8F_E4M3;
  return dtype == DataType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

// The descriptors live on the stack, so threads share none and none can leak.
struct Descriptors {
  Descriptors(const Matmul& m, const Operands& x) {
    Note(Lt().MatmulDescInit_internal(
        &operation, sizeof operation,
        m.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
        CUDA_R_32F));
    Set(CUBLASLT_MATMUL_DESC_TRANSA,
        m.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    Set(CUBLASLT_MATMUL_DESC_TRANSB,
        m.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (m.has_bias) {
      Set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, x.bias);
    }
    if (m.a.scaling != Scaling::kNone) SetScales(m, x);
    Describe(m.a, m.batch, &a);
    Describe(m.b, m.batch, &b);
    Describe(m.c, m.batch, &c);
    Describe(m.d, m.batch, &d);
  }

  void Note(cublasStatus_t result) {
    if (status == CUBLAS_STATUS_SUCCESS) status = result;
  }

  template <typename T>
  void Set(cublasLtMatmulDescAttributes_t attribute, T value) {
    Note(Lt().MatmulDescSetAttribute(
        &operation, attribute, static_cast<const void*>(&value), sizeof(T)));
  }

  void SetScales([[maybe_unused]] const Matmul& m, const Operands& x) {
    Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, x.a_scales);
    Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x.b_scales);
#if CUBLAS_VERSION >= 120900
    const auto mode = [](const Layout& factor) {
      return factor.scaling == Scaling::kRowBlocks
                 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                 : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    };
    Set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode(m.a));
    Set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode(m.b));
#else
    Note(CUBLAS_STATUS_NOT_SUPPORTED);
#endif
  }

  void Describe(const Layout& layout, int32_t batch,
                cublasLtMatrixLayout_t out) {
    Note(Lt().MatrixLayoutInit_internal(out, sizeof *out,
                                        CudaTypeOf(layout.dtype), layout.rows,
                                        layout.columns, layout.leading));
    if (batch == 1) return;
    Note(Lt().MatrixLayoutSetAttribute(out, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                       &batch, sizeof batch));
    Note(Lt().MatrixLayoutSetAttribute(
        out, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &layout.batch_stride,
        sizeof layout.batch_stride));
  }

  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a{}, b{}, c{}, d{};
};

std::optional<Algorithm> AskCublas(const Matmul& m, cublasLtHandle_t handle) {
  // Only the addresses' alignment matters here.
  const auto* aligned = reinterpret_cast<const void*>(uintptr_t{256});
  Descriptors d(m, {.bias = aligned, .a_scales = aligned, .b_scales = aligned});
  cublasLtMatmulPreferenceOpaque_t preference{};
  d.Note(Lt().MatmulPreferenceInit_internal(&preference, sizeof preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute,
                          auto value) {
    d.Note(Lt().MatmulPreferenceSetAttribute(&preference, attribute, &value,
                                             sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, m.a.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, m.b.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, m.c.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, m.d.alignment);
  cublasLtMatmulHeuristicResult_t result{};
  int found = 0;
  if (d.status == CUBLAS_STATUS_SUCCESS) {
    d.Note(Lt().MatmulAlgoGetHeuristic(handle, &d.operation, &d.a, &d.b, &d.c,
                                       &d.d, &preference, 1, &result, &found));
  }
  if (d.status != CUBLAS_STATUS_SUCCESS || found == 0) return std::nullopt;
  return Algorithm{handle, result.algo, result.workspaceSize};
}

}  // namespace

uint32_t AlignmentOf(const void* data, int64_t offsets) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | offsets | 256;
  const auto alignment = static_cast<uint32_t>(bits & -bits);
  return alignment == 256 ? alignment : std::min(alignment, 16U);
}

bool IsAligned(const Layout& x) {
  return x.alignment >= 16 && (x.leading | x.rows) * SizeOf(x.dtype) % 16 == 0;
}

bool HasShortOffsets(const Layout& x) {
  constexpr int64_t kMostLeading = 1 << 20;
  return std::max({x.leading, x.rows, x.columns}) <= INT32_MAX &&
         (x.leading <= kMostLeading ||
          x.leading * x.columns <= INT32_MAX / SizeOf(x.dtype));
}

std::optional<Algorithm> Choose(const Matmul& matmul) {
  static std::mutex mutex;
  static auto* const remembered =
      new std::map<Matmul, std::optional<Algorithm>>();
  const std::scoped_lock lock(mutex);
  if (const auto found = remembered->find(matmul); found != remembered->end())
    return found->second;
  const DeviceGuard guard(matmul.device_index);
  cublasLtHandle_t handle = nullptr;
  if (guard.status() != TREADLE_OK ||
      HandleOf(matmul.device_index, &handle) != TREADLE_OK)
    return std::nullopt;
  if (remembered->size() == kMostRemembered) remembered->clear();
  return (*remembered)[matmul] = AskCublas(matmul, handle);
}

treadle_status Run(const Context& context, const Matmul& matmul,
                   const Algorithm& algorithm, const Operands& x) {
  const DeviceGuard guard(matmul.device_index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  Descriptors d(matmul, x);
  TREADLE_RETURN_IF_ERROR(Check(d.status, "describing a product to cuBLAS"));
  return Check(
      Lt().Matmul(algorithm.handle, &d.operation, &x.alpha, x.a, &d.a, x.b,
                  &d.b, &x.beta, x.c, &d.c, x.d, &d.d, &algorithm.algo,
                  algorithm.workspace_size > 0 ? context.workspace : nullptr,
                  algorithm.workspace_size, StreamOf(context)),
      "cublasLtMatmul");
}

}  // namespace treadle::cuda::cublas
