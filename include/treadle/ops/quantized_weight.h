// Linear layers whose weight is stored in float8, int8 or int4. It stands for
//
//   W[n, k] = (code[n, k] - zero_point[n, k / group]) * scale[n, k / group].
//
// Four members describe it:
//   weight      The codes: float8_e4m3fn or int8 [N, K], or int32 [N, K / 8].
//               An int32 holds eight int4 codes, each plus 8, the first in its
//               lowest four bits.
//   scale       [N, G], or [ceil(N / 128), G] where 128 rows share each row of
//               scales. G is ceil(K / group).
//   zero_point  Optional int8, with the shape of scale. Not with float8. For
//               int4 it must be from -8 to 8.
//   group       0 means a whole row, and G is then 1.
//
// Sums are in f32. A provider may round W to the dtype of x or grad_out.
#ifndef TREADLE_OPS_QUANTIZED_WEIGHT_ARGS_H_
#define TREADLE_OPS_QUANTIZED_WEIGHT_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// out = x * transpose(W) + bias.
typedef struct treadle_linear_quantized_args {
  TREADLE_SIZED(treadle_linear_quantized_args);
  TREADLE_TENSOR(x);  // [..., K].
  TREADLE_TENSOR(weight);
  TREADLE_TENSOR(scale);
  TREADLE_TENSOR(zero_point);
  TREADLE_TENSOR(bias);  // Optional. [N].
  TREADLE_TENSOR(out);   // [..., N].
  TREADLE_INTEGER(group, 0);
} treadle_linear_quantized_args;
TREADLE_DECLARE(LinearQuantized, linear_quantized);

// Computes the gradients that are given.
typedef struct treadle_linear_quantized_backward_args {
  TREADLE_SIZED(treadle_linear_quantized_backward_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(weight);
  TREADLE_TENSOR(scale);
  TREADLE_TENSOR(zero_point);
  TREADLE_TENSOR(grad_x);     // Optional.
  TREADLE_TENSOR(grad_bias);  // Optional.
  TREADLE_INTEGER(group, 0);
} treadle_linear_quantized_backward_args;
TREADLE_DECLARE(LinearQuantizedBackward, linear_quantized_backward);

// out = W.
typedef struct treadle_dequantize_args {
  TREADLE_SIZED(treadle_dequantize_args);
  TREADLE_TENSOR(weight);
  TREADLE_TENSOR(scale);
  TREADLE_TENSOR(zero_point);
  TREADLE_TENSOR(out);  // [N, K].
  TREADLE_INTEGER(group, 0);
} treadle_dequantize_args;
TREADLE_DECLARE(Dequantize, dequantize);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_QUANTIZED_WEIGHT_ARGS_H_
