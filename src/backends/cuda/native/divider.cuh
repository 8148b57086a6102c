// Integer division by a value that the host knows at launch.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_DIVIDER_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_DIVIDER_CUH_

#include <cstdint>

#include "backends/cuda/native/intrinsics.cuh"
#include "core/tensor.h"

namespace treadle::cuda {

// Divides by a constant with one multiplication, where both fit in 31 bits.
class Divider {
 public:
  Divider() = default;
  explicit Divider(int64_t divisor) : divisor_(divisor) {
    if (divisor > INT32_MAX || divisor < 1) return;
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    magic_ = static_cast<uint32_t>(
        (((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  TREADLE_HOST_DEVICE int64_t divisor() const { return divisor_; }

  // For a value and a divisor below 2^31.
  TREADLE_DEVICE uint32_t Quotient(uint32_t value) const {
    return (__umulhi(value, magic_) + value) >> shift_;
  }

  // Returns the remainder, and leaves the quotient in `value`.
  TREADLE_DEVICE int64_t Split(int64_t& value) const {
    const int64_t whole = value;
    if (((whole | divisor_) >> 31) == 0) {
      const auto low = static_cast<uint32_t>(whole);
      const uint32_t quotient = Quotient(low);
      value = quotient;
      return low - quotient * static_cast<uint32_t>(divisor_);
    }
    value = whole / divisor_;
    return whole - value * divisor_;
  }

 private:
  int64_t divisor_ = 1;
  uint32_t magic_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_DIVIDER_CUH_
