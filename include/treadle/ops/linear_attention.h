// The layers that carry a state from token to token: the gated delta rule, and
// the short convolution before it. There are N sequences: the B rows of a
// batch, or with `starts` those that are packed into its only row. A token
// outside the offsets gives zeros, and its inputs may hold anything.
#ifndef TREADLE_OPS_LINEAR_ATTENTION_ARGS_H_
#define TREADLE_OPS_LINEAR_ATTENTION_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// Each head has a state S, and for each token in turn:
//   S = exp(log_decay) * S
//   S = S + beta * key (value - S^T key)^T
//   out = scale * S^T query
// A key head serves heads / key_heads neighbouring heads. D and Dv are from 1
// to 512.
typedef struct treadle_gated_delta_rule_args {
  TREADLE_SIZED(treadle_gated_delta_rule_args);
  TREADLE_TENSOR(query);      // [B, S, key_heads, D].
  TREADLE_TENSOR(key);        // Likewise.
  TREADLE_TENSOR(value);      // [B, S, heads, Dv].
  TREADLE_TENSOR(log_decay);  // [B, S, heads].
  TREADLE_TENSOR(beta);       // Likewise.
  TREADLE_TENSOR(state);      // Optional, f32 [N, heads, D, Dv]; else zeros.
  // Optional, int32 [N + 1]: where each sequence starts, and the last one ends.
  TREADLE_TENSOR(starts);
  TREADLE_TENSOR(out);        // The shape of value.
  TREADLE_TENSOR(state_out);  // Optional. It may be `state`.
  TREADLE_REAL(scale, 0.0);   // 0 means 1 / sqrt(D).
  // Divides each query and key by sqrt(its sum of squares + 1e-6).
  TREADLE_FLAG(normalize_qk);
} treadle_gated_delta_rule_args;
TREADLE_DECLARE(GatedDeltaRule, gated_delta_rule);

// It computes the states again, so it needs only the forward's inputs.
typedef struct treadle_gated_delta_rule_backward_args {
  TREADLE_SIZED(treadle_gated_delta_rule_backward_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(grad_state_out);  // Optional, f32.
  TREADLE_TENSOR(query);
  TREADLE_TENSOR(key);
  TREADLE_TENSOR(value);
  TREADLE_TENSOR(log_decay);
  TREADLE_TENSOR(beta);
  TREADLE_TENSOR(state);
  TREADLE_TENSOR(starts);
  TREADLE_TENSOR(grad_query);
  TREADLE_TENSOR(grad_key);
  TREADLE_TENSOR(grad_value);
  TREADLE_TENSOR(grad_log_decay);
  TREADLE_TENSOR(grad_beta);
  TREADLE_TENSOR(grad_state);  // Optional, f32.
  TREADLE_REAL(scale, 0.0);
  TREADLE_FLAG(normalize_qk);
} treadle_gated_delta_rule_backward_args;
TREADLE_DECLARE(GatedDeltaRuleBackward, gated_delta_rule_backward);

// out[t, c] = bias[c] + the sum over i of weight[c, i] * x[t - taps + 1 + i, c]
// where the inputs before a sequence's first are its state.
typedef struct treadle_causal_conv1d_args {
  TREADLE_SIZED(treadle_causal_conv1d_args);
  TREADLE_TENSOR(x);       // [B, S, C].
  TREADLE_TENSOR(weight);  // [C, taps], with 1 to 8 taps.
  TREADLE_TENSOR(bias);    // Optional, [C].
  // Optional, [N, taps - 1, C], with the oldest input first; else zeros.
  TREADLE_TENSOR(state);
  TREADLE_TENSOR(starts);     // Optional, as above.
  TREADLE_TENSOR(out);        // The shape of x.
  TREADLE_TENSOR(state_out);  // Optional. It may be `state`.
  TREADLE_FLAG(silu);         // Applies SiLU to the sum.
} treadle_causal_conv1d_args;
TREADLE_DECLARE(CausalConv1d, causal_conv1d);

typedef struct treadle_causal_conv1d_backward_args {
  TREADLE_SIZED(treadle_causal_conv1d_backward_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(grad_state_out);  // Optional.
  TREADLE_TENSOR(x);
  TREADLE_TENSOR(weight);
  TREADLE_TENSOR(bias);
  TREADLE_TENSOR(state);
  TREADLE_TENSOR(starts);
  TREADLE_TENSOR(grad_x);
  TREADLE_TENSOR(grad_weight);  // Optional, as are the next two.
  TREADLE_TENSOR(grad_bias);
  TREADLE_TENSOR(grad_state);
  TREADLE_FLAG(silu);
} treadle_causal_conv1d_backward_args;
TREADLE_DECLARE(CausalConv1dBackward, causal_conv1d_backward);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_LINEAR_ATTENTION_ARGS_H_
