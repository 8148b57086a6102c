// What decoding a token needs besides the layers' operators.
#ifndef TREADLE_OPS_DECODE_ARGS_H_
#define TREADLE_OPS_DECODE_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// Writes key and value into the caches at index lengths[b], and attends to the
// entries up to and including it.
typedef struct treadle_decode_attention_args {
  TREADLE_SIZED(treadle_decode_attention_args);
  TREADLE_TENSOR(query);  // [B, heads, D].
  TREADLE_TENSOR(key);    // [B, kv_heads, D].
  TREADLE_TENSOR(value);
  TREADLE_TENSOR(key_cache);  // [B, kv_heads, capacity, D].
  TREADLE_TENSOR(value_cache);
  TREADLE_TENSOR(lengths);  // int32 [B]. Not changed.
  TREADLE_TENSOR(out);
  TREADLE_REAL(scale, 0.0);  // 0 means 1 / sqrt(D).
  // Optional, on the CPU: the same values as lengths. Ascend needs it.
  TREADLE_TENSOR(host_lengths);
} treadle_decode_attention_args;
TREADLE_DECLARE(DecodeAttention, decode_attention);

// out[..., :] = table[ids[...], :].
typedef struct treadle_embedding_args {
  TREADLE_SIZED(treadle_embedding_args);
  TREADLE_TENSOR(ids);  // int32 or int64.
  TREADLE_TENSOR(table);
  TREADLE_TENSOR(out);
} treadle_embedding_args;
TREADLE_DECLARE(Embedding, embedding);

// The index of the first largest value on the last axis. NaN is the largest.
typedef struct treadle_argmax_args {
  TREADLE_SIZED(treadle_argmax_args);
  TREADLE_TENSOR(x);
  // int64 or int32, the shape of x less its last axis.
  TREADLE_TENSOR(out);
} treadle_argmax_args;
TREADLE_DECLARE(Argmax, argmax);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_DECODE_ARGS_H_
