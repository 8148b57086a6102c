// The product of float8 matrices that have a scale for each block.
#ifndef TREADLE_OPS_FP8_PRODUCT_ARGS_H_
#define TREADLE_OPS_FP8_PRODUCT_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// out = x * transpose(weight) + bias + addend, where each stored value stands
// for itself times its scale. A scale covers 128 columns, so a row has
// L = ceil(K / 128) of them. Tensor cores may keep only 14 bits of the sum over
// those columns. A provider may round to the dtype of out before each addition.
typedef struct treadle_linear_fp8_args {
  TREADLE_SIZED(treadle_linear_fp8_args);
  TREADLE_TENSOR(x);        // float8_e4m3fn [M, K].
  TREADLE_TENSOR(x_scale);  // f32 [M, L].
  TREADLE_TENSOR(weight);   // float8_e4m3fn [N, K].
  // f32 [N, L], or [ceil(N / 128), L] where 128 rows share their scales.
  TREADLE_TENSOR(weight_scale);
  TREADLE_TENSOR(bias);    // Optional, [N].
  TREADLE_TENSOR(addend);  // Optional, [M, N].
  TREADLE_TENSOR(out);     // [M, N]. It may be the addend.
} treadle_linear_fp8_args;
TREADLE_DECLARE(LinearFp8, linear_fp8);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_FP8_PRODUCT_ARGS_H_
