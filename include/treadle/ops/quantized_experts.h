// The experts of treadle/ops/experts.h, with weights that are stored as in
// treadle/ops/quantized_weight.h. The codes, scales and zero points have a
// first axis of experts. The two weights may differ in format and group.
#ifndef TREADLE_OPS_QUANTIZED_EXPERTS_ARGS_H_
#define TREADLE_OPS_QUANTIZED_EXPERTS_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct treadle_experts_quantized_args {
  TREADLE_SIZED(treadle_experts_quantized_args);
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(weights);
  TREADLE_TENSOR(ids);
  TREADLE_TENSOR(gate_up);  // The codes of [E, 2 I, H].
  TREADLE_TENSOR(gate_up_scale);
  TREADLE_TENSOR(gate_up_zero_point);  // Optional.
  TREADLE_TENSOR(down);                // The codes of [E, H, I].
  TREADLE_TENSOR(down_scale);
  TREADLE_TENSOR(down_zero_point);  // Optional.
  TREADLE_TENSOR(gate_up_bias);
  TREADLE_TENSOR(down_bias);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(projected);
  TREADLE_INTEGER(gate_up_group, 0);
  TREADLE_INTEGER(down_group, 0);
  TREADLE_FLAG(interleaved);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);
  TREADLE_REAL(limit, 0.0);
  TREADLE_REAL(alpha_minus_one, 0.0);
  TREADLE_REAL(up_offset, 0.0);
} treadle_experts_quantized_args;
TREADLE_DECLARE(ExpertsQuantized, experts_quantized);

// Every gradient is optional.
typedef struct treadle_experts_quantized_backward_args {
  TREADLE_SIZED(treadle_experts_quantized_backward_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(weights);
  TREADLE_TENSOR(ids);
  TREADLE_TENSOR(gate_up);
  TREADLE_TENSOR(gate_up_scale);
  TREADLE_TENSOR(gate_up_zero_point);
  TREADLE_TENSOR(down);
  TREADLE_TENSOR(down_scale);
  TREADLE_TENSOR(down_zero_point);
  TREADLE_TENSOR(down_bias);
  TREADLE_TENSOR(projected);
  TREADLE_TENSOR(grad_x);
  TREADLE_TENSOR(grad_weights);
  TREADLE_TENSOR(grad_gate_up_bias);
  TREADLE_TENSOR(grad_down_bias);
  TREADLE_INTEGER(gate_up_group, 0);
  TREADLE_INTEGER(down_group, 0);
  TREADLE_FLAG(interleaved);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);
  TREADLE_REAL(limit, 0.0);
  TREADLE_REAL(alpha_minus_one, 0.0);
  TREADLE_REAL(up_offset, 0.0);
} treadle_experts_quantized_backward_args;
TREADLE_DECLARE(ExpertsQuantizedBackward, experts_quantized_backward);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_QUANTIZED_EXPERTS_ARGS_H_
