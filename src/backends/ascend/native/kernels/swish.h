// x * sigmoid(z) and its slope, where z is a function of x. SiLU has z = x.
#ifndef TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_SWISH_H_
#define TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_SWISH_H_

#include "backends/ascend/native/kernels/region.h"

namespace treadle::ascend::native {

class Swish {
 public:
  // Leaves the value in `out`, which may be x. `scratch` may be z. Both must
  // stay as they are until the slope has been found.
  AICORE Swish(const Region& tile, Buffer out, Buffer x, Buffer z,
               Buffer scratch)
      : tile_(tile), value_(out), scratch_(scratch) {
    tile.Scale(scratch, z, -1);
    tile.Exp(scratch, scratch);
    tile.Shift(scratch, scratch, 1);
    tile.Div(out, x, scratch);
  }

  // With p = sigmoid(z), the slope is p + x * p * (1 - p) * z'. The first form
  // is for z' = 1. Only one of them may be called, and once.
  AICORE void FindSlope(Buffer out) const {
    FindTerms(out);
    tile_.Add(out, out, scratch_);
  }
  AICORE void FindSlope(Buffer out, Buffer z_slope) const {
    FindTerms(out);
    tile_.Mul(scratch_, scratch_, z_slope);
    tile_.Add(out, out, scratch_);
  }

 private:
  AICORE void FindTerms(Buffer p) const {
    tile_.Invert(p, scratch_);
    tile_.Affine(scratch_, p, -1, 1);
    tile_.Mul(scratch_, scratch_, value_);
  }

  Region tile_;
  Buffer value_, scratch_;
};

}  // namespace treadle::ascend::native

#endif  // TREADLE_BACKENDS_ASCEND_NATIVE_KERNELS_SWISH_H_
