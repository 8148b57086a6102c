// A mixture of experts: choosing each token's experts, and running them. There
// are T tokens of width H, and from 1 to 4096 experts (E), of which each token
// takes K. An expert is a gated MLP that is I wide inside.
#ifndef TREADLE_OPS_EXPERTS_ARGS_H_
#define TREADLE_OPS_EXPERTS_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// The scores are the softmax of a token's logits, or their sigmoids. Experts
// rank by score + bias, or with no bias by their logits. NaN ranks as infinity,
// and the lower id wins among equals. A weight is scale * score.
typedef struct treadle_route_args {
  TREADLE_SIZED(treadle_route_args);
  TREADLE_TENSOR(logits);   // [T, E].
  TREADLE_TENSOR(bias);     // Optional, [E]. It affects only the choice.
  TREADLE_TENSOR(weights);  // f32, [T, K].
  TREADLE_TENSOR(ids);      // int32 or int64, [T, K]. The best comes first.
  TREADLE_INTEGER(top_k, 1);
  TREADLE_FLAG(sigmoid);
  // Divides the chosen scores by their sum, to which sigmoids add 1e-20.
  TREADLE_INTEGER(renormalize, 1);
  // The experts form equal groups, and only those of the best top_groups can be
  // chosen. A group ranks by its best, or with a bias by the sum of two.
  TREADLE_INTEGER(groups, 1);
  TREADLE_INTEGER(top_groups, 1);
  TREADLE_REAL(scale, 1.0);
} treadle_route_args;
TREADLE_DECLARE(Route, route);
#define TREADLE_INIT_treadle_route_args                                       \
  TREADLE_NONZERO(.top_k = 1, .renormalize = 1, .groups = 1, .top_groups = 1, \
                  .scale = 1.0)

typedef struct treadle_route_backward_args {
  TREADLE_SIZED(treadle_route_backward_args);
  TREADLE_TENSOR(grad_weights);
  TREADLE_TENSOR(logits);
  TREADLE_TENSOR(ids);
  TREADLE_TENSOR(grad_logits);
  TREADLE_FLAG(sigmoid);
  TREADLE_INTEGER(renormalize, 1);
  TREADLE_REAL(scale, 1.0);
} treadle_route_backward_args;
TREADLE_DECLARE(RouteBackward, route_backward);
#define TREADLE_INIT_treadle_route_backward_args \
  TREADLE_NONZERO(.renormalize = 1, .scale = 1.0)

// out[t] = the sum over j of weights[t, j] * expert(ids[t, j], x[t]), where
// expert(e, x) = down[e] * (act(gate) * up) + down_bias[e], and gate and up are
// the halves of gate_up[e] * x + gate_up_bias[e]. An id of -1 or E adds
// nothing.
//
// All float tensors but `weights` have one dtype. The result of each
// product, and of the activation, is rounded to it.
typedef struct treadle_experts_args {
  TREADLE_SIZED(treadle_experts_args);
  TREADLE_TENSOR(x);             // [T, H].
  TREADLE_TENSOR(weights);       // [T, K].
  TREADLE_TENSOR(ids);           // int32 or int64, [T, K].
  TREADLE_TENSOR(gate_up);       // [E, 2 I, H].
  TREADLE_TENSOR(down);          // [E, H, I].
  TREADLE_TENSOR(gate_up_bias);  // Optional, [E, 2 I].
  TREADLE_TENSOR(down_bias);     // Optional, [E, H].
  TREADLE_TENSOR(out);           // [T, H].
  // Optional, [T * K, 2 I]: gate and up, for the backward. Rows of an id that
  // adds nothing are zeros.
  TREADLE_TENSOR(projected);
  TREADLE_FLAG(interleaved);  // Gate and up alternate, gate first.
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);  // GELU's erf form, not the tanh one.
  // The options of swiglu, which GELU does not take.
  TREADLE_REAL(limit, 0.0);
  TREADLE_REAL(alpha_minus_one, 0.0);
  TREADLE_REAL(up_offset, 0.0);
} treadle_experts_args;
TREADLE_DECLARE(Experts, experts);

// Every gradient is optional. That of an expert with no token is zero.
typedef struct treadle_experts_backward_args {
  TREADLE_SIZED(treadle_experts_backward_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(weights);
  TREADLE_TENSOR(ids);
  TREADLE_TENSOR(gate_up);
  TREADLE_TENSOR(down);
  TREADLE_TENSOR(down_bias);  // If the forward had one.
  TREADLE_TENSOR(projected);
  TREADLE_TENSOR(grad_x);
  TREADLE_TENSOR(grad_weights);
  TREADLE_TENSOR(grad_gate_up);
  TREADLE_TENSOR(grad_down);
  TREADLE_TENSOR(grad_gate_up_bias);
  TREADLE_TENSOR(grad_down_bias);
  TREADLE_FLAG(interleaved);
  TREADLE_FLAG(gelu);
  TREADLE_FLAG(exact);
  TREADLE_REAL(limit, 0.0);
  TREADLE_REAL(alpha_minus_one, 0.0);
  TREADLE_REAL(up_offset, 0.0);
} treadle_experts_backward_args;
TREADLE_DECLARE(ExpertsBackward, experts_backward);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_EXPERTS_ARGS_H_
