// linear and gemm by oneDNN, one entry of a batch at a time.
#include "ops/product.h"

#include <algorithm>
#include <cstdint>

#include "backends/common/provider.h"
#include "backends/cpu/onednn/matmul.h"
#include "backends/cpu/product_vendor.h"
#include "backends/cpu/threads.h"

namespace treadle::cpu::onednn {
namespace {

Layout LayoutOf(const Vector& x, int64_t row_stride, int64_t rows,
                int64_t columns) {
  if (!x) return {};
  Layout layout{rows, columns, row_stride, x.step, dnnl_f32};
  if (x.dtype == DataType::kFloat16) layout.dtype = dnnl_f16;
  if (x.dtype == DataType::kBFloat16) layout.dtype = dnnl_bf16;
  // The stride of an axis of one entry is ours to choose.
  if (columns == 1) layout.step = 1;
  if (rows == 1) layout.row_stride = layout.step == 1 ? columns : 1;
  return layout;
}

bool IsRowMajor(const Layout& x) {
  return x.step == 1 && x.row_stride >= x.columns;
}

bool IsPlain(const Layout& x) {
  return IsRowMajor(x) || (x.row_stride == 1 && x.step >= x.rows);
}

// Its kernels keep offsets in 32 bits.
bool IsSmall(const Layout& x) {
  constexpr double kMostBytes = INT32_MAX;
  const double size = x.dtype == dnnl_f32 ? 4 : 2;
  return size * std::max(static_cast<double>(x.rows) * x.row_stride,
                         static_cast<double>(x.columns) * x.step) <=
         kMostBytes;
}

MatmulKey KeyOf(const Context& context, const GemmProblem& p) {
  return {.a = LayoutOf(p.a, p.a.row_stride, p.m, p.k),
          .b = LayoutOf(p.b, p.b.row_stride, p.k, p.n),
          .bias = LayoutOf(p.bias, 0, 1, p.n),
          .out = LayoutOf(p.out, p.out.row_stride, p.m, p.n),
          .alpha = p.alpha,
          .beta = p.beta,
          .threads = static_cast<int>(
              std::min(WorkerLimit(context), WorkerLimit({})))};
}

const char* RefusalOf(const Context& context, const GemmProblem& p,
                      const MatmulKey& key) {
  if (context.parallel_for != nullptr) {
    return "oneDNN cannot run on the context's parallel_for";
  }
  if (p.m == 0 || p.n == 0 || p.k == 0) return "a matrix is empty";
  if (p.a.dtype != p.b.dtype) return "the operands differ in dtype";
  if (p.c && (p.c.data != p.out.data || p.c.dtype != p.out.dtype)) {
    return "oneDNN adds c only where it is out";
  }
  if (p.bias && p.alpha != 1) return "oneDNN cannot add a bias after alpha";
  if (!IsPlain(key.a) || !IsPlain(key.b) || !IsRowMajor(key.out) ||
      (p.bias && !IsRowMajor(key.bias))) {
    return "oneDNN needs contiguous rows or columns, and contiguous output "
           "rows";
  }
  if (!IsSmall(key.a) || !IsSmall(key.b) || !IsSmall(key.out)) {
    return "a matrix spans more than 2 GiB";
  }
  return nullptr;
}

struct Products : NativeProvider {
  static constexpr const char* kName = "onednn";
  static constexpr const char* kVendor = "intel";
  static constexpr treadle_provider_kind kKind = TREADLE_KIND_VENDOR;

  static const char* Unavailable() {
    if (IsaError() != nullptr) return IsaError();
    return Dnnl().error.empty() ? nullptr : Dnnl().error.c_str();
  }

  static Answer Accepts(const Context& context, const GemmProblem& p) {
    const MatmulKey key = KeyOf(context, p);
    if (const char* reason = RefusalOf(context, p, key)) return Refuse(reason);
    const auto matmul = Matmul::Find(key);
    if (matmul->refusal() != nullptr) return Refuse(matmul->refusal());
    if (VendorIsFaster(p.m, p.n, p.k, p.a.dtype))
      return Tuned(matmul->scratchpad_size());
    return Slow("the native kernels do as well at this size and dtype",
                matmul->scratchpad_size());
  }

  static treadle_status Run(const Context& context, const GemmProblem& p) {
    const auto matmul = Matmul::Find(KeyOf(context, p));
    // Other threads may have pushed it out of the cache since it was accepted.
    if (matmul->refusal() != nullptr) {
      return treadle_fail(TREADLE_DEVICE_ERROR, "%s", matmul->refusal());
    }
    for (int64_t entry = 0; entry < p.batch.count; ++entry) {
      const auto of = [&](const Operand& x) {
        return p.batch.Row(x, entry).data;
      };
      const dnnl_status_t status = matmul->Run(
          {of(p.a), of(p.b), p.bias.data, of(p.out), context.workspace});
      if (status != dnnl_success) {
        return treadle_fail(status == dnnl_out_of_memory ? TREADLE_OUT_OF_MEMORY
                                                         : TREADLE_DEVICE_ERROR,
                            "oneDNN's matmul failed with status %d", status);
      }
    }
    return TREADLE_OK;
  }
};

const Registration<Products, GemmOps> kProducts;

}  // namespace
}  // namespace treadle::cpu::onednn
