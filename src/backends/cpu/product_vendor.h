// Which products go to the vendor's library by default.
#ifndef TREADLE_BACKENDS_CPU_PRODUCT_VENDOR_H_
#define TREADLE_BACKENDS_CPU_PRODUCT_VENDOR_H_

#include <algorithm>
#include <cstdint>

#include "backends/cpu/isa.h"
#include "core/tensor.h"

namespace treadle::cpu {

// Only where it has instructions for bf16 that the native kernels do not use.
inline bool VendorIsFaster(int64_t m, int64_t n, int64_t k, DataType dtype) {
  const bool large =
      std::min({m, n, k}) > 16 && static_cast<double>(m) * n * k >= 0x1p22;
  return large && dtype == DataType::kBFloat16 && MultipliesBFloat16() &&
         !PrefersPairs();
}

}  // namespace treadle::cpu

#endif  // TREADLE_BACKENDS_CPU_PRODUCT_VENDOR_H_
