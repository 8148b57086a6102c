// Which products go to the vendor's library by default.
#ifndef TREADLE_BACKENDS_CPU_PRODUCT_VENDOR_H_
#define TREADLE_BACKENDS_CPU_PRODUCT_VENDOR_H_

#include <algorithm>

#include "backends/cpu/isa.h"
#include "ops/product.h"

namespace treadle::cpu {

// Only where it has instructions for bf16 that the native kernels do not use.
inline bool VendorIsFaster(const GemmProblem& p) {
  const bool large = std::min({p.m, p.n, p.k}) > 16 &&
                     static_cast<double>(p.m) * p.n * p.k >= 0x1p22;
  return large && p.a.dtype == DataType::kBFloat16 && MultipliesBFloat16() &&
         !PrefersPairs();
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_PRODUCT_VENDOR_H_
