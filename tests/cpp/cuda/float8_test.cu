// Runs on the host the rounding that GPUs before Ada use, beside the toolkit's.
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>

#include "backends/cuda/native/float8.cuh"

int main() {
  int failures = 0;
  // Every bf16, which includes every tie, and the floats beside each.
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0, 1, 0x8000, 0xffff}) {
      const auto x = std::bit_cast<float>(high << 16 | low);
      const uint32_t found = treadle::cuda::RoundToFloat8(x);
      const uint32_t expected =
          std::isnan(x) ? 0x7f
                        : __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
      if (found != expected && ++failures <= 10)
        std::printf("%a gives %#x, expected %#x\n", x, found, expected);
    }
  }
  return failures == 0 ? 0 : 1;
}
