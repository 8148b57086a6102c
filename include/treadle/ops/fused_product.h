// Matrix products that are fused with what surrounds them in a layer. Each
// gives what its steps would give one after the other.
#ifndef TREADLE_OPS_FUSED_PRODUCT_ARGS_H_
#define TREADLE_OPS_FUSED_PRODUCT_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// out = act(gate) * up, where gate = x * transpose(gate_weight) and likewise
// up. Both are first rounded to the dtype of out. act is SiLU, or GELU if
// asked.
typedef struct treadle_gated_linear_args {
  TREADLE_SIZED(treadle_gated_linear_args);
  TREADLE_TENSOR(x);            // [..., K].
  TREADLE_TENSOR(gate_weight);  // [N, K].
  TREADLE_TENSOR(up_weight);    // [N, K].
  TREADLE_TENSOR(out);          // [..., N].
  // Optional, but both or neither. They have the shape and dtype of out.
  TREADLE_TENSOR(gate);
  TREADLE_TENSOR(up);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);  // GELU's erf form, not the tanh one.
  // Optional, but all or none: a low-rank term in each product. gate gains
  // lora_x * transpose(lora_gate_weight), as in linear_sum, and likewise up.
  TREADLE_TENSOR(lora_x);            // [..., R].
  TREADLE_TENSOR(lora_gate_weight);  // [N, R].
  TREADLE_TENSOR(lora_up_weight);    // [N, R].
  // Optional, [K]. x first goes through rms_norm, with round_before_weight.
  TREADLE_TENSOR(norm_weight);
  TREADLE_REAL(norm_eps, 0.0);
} treadle_gated_linear_args;
TREADLE_DECLARE(GatedLinear, gated_linear);

// The gradients of gate and up in (act(gate) * up) * transpose(weight). The
// product grad_out * weight is first rounded to the dtype of grad_up.
typedef struct treadle_gate_up_gradients_args {
  TREADLE_SIZED(treadle_gate_up_gradients_args);
  TREADLE_TENSOR(grad_out);  // [..., N].
  TREADLE_TENSOR(weight);    // [N, K].
  TREADLE_TENSOR(gate);      // [..., K], as are the rest.
  TREADLE_TENSOR(up);
  TREADLE_TENSOR(grad_gate);
  TREADLE_TENSOR(grad_up);
  // Optional. act(gate) * up, which the weight's gradient needs.
  TREADLE_TENSOR(hidden);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);
  // Optional, but both or neither: a low-rank term. The product gains
  // lora_grad * lora_weight, as in linear_sum.
  TREADLE_TENSOR(lora_grad);    // [..., R].
  TREADLE_TENSOR(lora_weight);  // [R, K].
} treadle_gate_up_gradients_args;
TREADLE_DECLARE(GateUpGradients, gate_up_gradients);

// out = bias + the sum of inputs[i] * transpose(weights[i]), over at least one
// term. A provider may round the sum to the dtype of out after each term.
typedef struct treadle_linear_sum_args {
  TREADLE_SIZED(treadle_linear_sum_args);
  TREADLE_INTEGER(count, 0);
  TREADLE_TENSOR_LIST(inputs);   // [..., K], where each term has its own K.
  TREADLE_TENSOR_LIST(weights);  // [N, K].
  TREADLE_TENSOR(out);           // [..., N].
  TREADLE_TENSOR(bias);          // Optional, [N].
} treadle_linear_sum_args;
TREADLE_DECLARE(LinearSum, linear_sum);

// outs[i] = inputs[i] * transpose(weights[i]) + biases[i], as for the query,
// the key and the value, or for the gradients of their weights. A provider may
// run them all in one launch.
typedef struct treadle_linear_list_args {
  TREADLE_SIZED(treadle_linear_list_args);
  TREADLE_INTEGER(count, 0);
  TREADLE_TENSOR_LIST(inputs);   // [..., K]. Each product has its own extents.
  TREADLE_TENSOR_LIST(weights);  // [N, K].
  TREADLE_TENSOR_LIST(outs);     // [..., N].
  TREADLE_TENSOR_LIST(biases);   // Optional, [N].
  // Optional, [K]. Each input first goes through rms_norm, with
  // round_before_weight.
  TREADLE_TENSOR(norm_weight);
  TREADLE_REAL(norm_eps, 0.0);
} treadle_linear_list_args;
TREADLE_DECLARE(LinearList, linear_list);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_FUSED_PRODUCT_ARGS_H_
