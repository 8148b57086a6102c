// Attention whose result is the input of linear_fp8, for training. The members
// are those of treadle/ops/attention.h, and a pair of treadle/ops/fp8_tiles.h.
// Its y is `out` with a row for each token, so the strides of `out` must allow
// that view.
#ifndef TREADLE_OPS_FP8_ATTENTION_ARGS_H_
#define TREADLE_OPS_FP8_ATTENTION_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// attention, which also writes the first pair.
typedef struct treadle_attention_fp8_tiles_args {
  TREADLE_SIZED(treadle_attention_fp8_tiles_args);
  TREADLE_TENSOR(query);
  TREADLE_TENSOR(key);
  TREADLE_TENSOR(value);
  TREADLE_TENSOR(sinks);
  TREADLE_TENSOR(key_spans);
  TREADLE_TENSOR(query_starts);
  TREADLE_TENSOR(key_starts);
  TREADLE_TENSOR(out);
  TREADLE_TENSOR(lse);
  TREADLE_FLAG(causal);
  TREADLE_INTEGER(window, 0);
  TREADLE_REAL(scale, 0.0);
  TREADLE_REAL(softcap, 0.0);
  TREADLE_INTEGER(max_query, 0);
  TREADLE_INTEGER(max_key, 0);
  TREADLE_TENSOR(fp8_out);
  TREADLE_TENSOR(scale_out);
} treadle_attention_fp8_tiles_args;
TREADLE_DECLARE(AttentionFp8Tiles, attention_fp8_tiles);

// attention_backward, which also writes the second pair. The gradient of the
// next weight needs that.
typedef struct treadle_attention_fp8_tiles_backward_args {
  TREADLE_SIZED(treadle_attention_fp8_tiles_backward_args);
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
  TREADLE_TENSOR(grad_sinks);
  TREADLE_FLAG(causal);
  TREADLE_INTEGER(window, 0);
  TREADLE_REAL(scale, 0.0);
  TREADLE_REAL(softcap, 0.0);
  TREADLE_INTEGER(max_query, 0);
  TREADLE_INTEGER(max_key, 0);
  TREADLE_TENSOR(transposed);
  TREADLE_TENSOR(transposed_scale);
} treadle_attention_fp8_tiles_backward_args;
TREADLE_DECLARE(AttentionFp8TilesBackward, attention_fp8_tiles_backward);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_FP8_ATTENTION_ARGS_H_
