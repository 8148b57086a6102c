// Attention over whole sequences, batched or packed, and its gradient.
#ifndef TREADLE_OPS_ATTENTION_ARGS_H_
#define TREADLE_OPS_ATTENTION_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// out = softmax(mask(cap(scale * query . key))) value, for each head. A query
// that sees no key, or lies in no sequence, gives zeros.
typedef struct treadle_attention_args {
  TREADLE_SIZED(treadle_attention_args);
  TREADLE_TENSOR(query);  // [B, S, heads, D], or packed as [T, heads, D].
  TREADLE_TENSOR(key);    // [B, L, kv_heads, D], or packed.
  TREADLE_TENSOR(value);  // [B, L, kv_heads, Dv], or packed.
  // Optional, [heads]. Adds exp(sink) to the softmax's denominator.
  TREADLE_TENSOR(sinks);
  // Optional, int32 [B, 2]: a padded row's first key, and the one past its
  // last. Not for packed tensors.
  TREADLE_TENSOR(key_spans);
  // int32 [B + 1]: where each packed sequence starts, and the last one ends.
  TREADLE_TENSOR(query_starts);
  TREADLE_TENSOR(key_starts);  // Optional; by default query_starts.
  TREADLE_TENSOR(out);         // The shape of query, with Dv for D.
  // Optional, f32, the shape of out less its last axis: the logarithm of the
  // denominator.
  TREADLE_TENSOR(lse);
  TREADLE_FLAG(causal);  // The last query is at the last key's position.
  // With causal: the most keys that a query sees. 0 means all.
  TREADLE_INTEGER(window, 0);
  TREADLE_REAL(scale, 0.0);  // 0 means 1 / sqrt(D).
  TREADLE_REAL(softcap,
               0.0);  // cap(s) = softcap * tanh(s / softcap), if not 0.
  // Bounds on a packed sequence's length, or 0. They only guide the kernels.
  TREADLE_INTEGER(max_query, 0);
  TREADLE_INTEGER(max_key, 0);
  // Optional, on the CPU: the same values as query_starts and key_starts.
  // Ascend needs a copy of each of those that is given.
  TREADLE_TENSOR(host_query_starts);
  TREADLE_TENSOR(host_key_starts);
} treadle_attention_args;
TREADLE_DECLARE(Attention, attention);

// Takes the forward's arguments and results.
typedef struct treadle_attention_backward_args {
  TREADLE_SIZED(treadle_attention_backward_args);
  TREADLE_TENSOR(grad_out);
  TREADLE_TENSOR(query);
  TREADLE_TENSOR(key);
  TREADLE_TENSOR(value);
  TREADLE_TENSOR(sinks);
  TREADLE_TENSOR(key_spans);
  TREADLE_TENSOR(query_starts);
  TREADLE_TENSOR(key_starts);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(lse);
  TREADLE_TENSOR(grad_query);
  TREADLE_TENSOR(grad_key);
  TREADLE_TENSOR(grad_value);
  TREADLE_TENSOR(grad_sinks);  // Optional.
  TREADLE_FLAG(causal);
  TREADLE_INTEGER(window, 0);
  TREADLE_REAL(scale, 0.0);
  TREADLE_REAL(softcap, 0.0);
  TREADLE_INTEGER(max_query, 0);
  TREADLE_INTEGER(max_key, 0);
  TREADLE_TENSOR(host_query_starts);
  TREADLE_TENSOR(host_key_starts);
} treadle_attention_backward_args;
TREADLE_DECLARE(AttentionBackward, attention_backward);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_ATTENTION_ARGS_H_
