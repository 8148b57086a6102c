// Draws the next token from a model's logits.
#ifndef TREADLE_OPS_SAMPLE_ARGS_H_
#define TREADLE_OPS_SAMPLE_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// Draws an index from softmax(logits / temperature), among those that pass
// top_k, then top_p, then min_p. Equal logits pass or fail together. A draw
// depends only on its row's logits, options, seed and offset.
//
// The result is argmax's if the temperature is 0, or if that finds a NaN or an
// infinity.
typedef struct treadle_sample_args {
  TREADLE_SIZED(treadle_sample_args);
  TREADLE_TENSOR(logits);   // [B, V], or [V] with no B below.
  TREADLE_TENSOR(seeds);    // int64, [B].
  TREADLE_TENSOR(offsets);  // int64, [B]. Give each draw of a seed its own.
  // Optional, [B]: each row's value of an option below, which is then unused.
  TREADLE_TENSOR(temperatures);  // f32.
  TREADLE_TENSOR(top_ks);        // int32 or int64.
  TREADLE_TENSOR(top_ps);        // f32.
  TREADLE_TENSOR(min_ps);        // f32.
  TREADLE_TENSOR(out);           // int32 or int64, [B].
  TREADLE_REAL(temperature, 1.0);
  // Keeps what has fewer than this many larger logits. 0 keeps all.
  TREADLE_INTEGER(top_k, 0);
  // Keeps the largest, and what has less than this probability above it.
  TREADLE_REAL(top_p, 1.0);
  // Keeps what has at least this share of the largest probability.
  TREADLE_REAL(min_p, 0.0);
} treadle_sample_args;
TREADLE_DECLARE(Sample, sample);
#define TREADLE_INIT_treadle_sample_args \
  TREADLE_NONZERO(.temperature = 1.0, .top_p = 1.0)

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_SAMPLE_ARGS_H_
