// Copies within one device, for programs that have no framework.
#ifndef TREADLE_OPS_COPY_ARGS_H_
#define TREADLE_OPS_COPY_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// out = x, with any strides. It converts among f32, f16 and bf16, rounding to
// nearest even. Tensors of one dtype, which may be any, get the same bits.
typedef struct treadle_copy_args {
  TREADLE_SIZED(treadle_copy_args);
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(out);  // The shape of x.
} treadle_copy_args;
TREADLE_DECLARE(Copy, copy);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_COPY_ARGS_H_
