// A cache of keys and values in pages, and attention over it.
//
// A cache is [pages, page_size, kv_heads, D], in a float dtype or FP8. A stored
// value times the cache's scale is the value. A scale is optional, f32, and
// has one element.
#ifndef TREADLE_OPS_PAGED_ARGS_H_
#define TREADLE_OPS_PAGED_ARGS_H_

#include "treadle/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

// Stores token t in slot slots[t], which is page * page_size + offset.
typedef struct treadle_write_cache_args {
  TREADLE_SIZED(treadle_write_cache_args);
  TREADLE_TENSOR(key);    // [T, kv_heads, D].
  TREADLE_TENSOR(value);  // [T, kv_heads, Dv].
  TREADLE_TENSOR(key_cache);
  TREADLE_TENSOR(value_cache);
  TREADLE_TENSOR(slots);  // int32 or int64 [T]. A negative one is skipped.
  TREADLE_TENSOR(key_scale);
  TREADLE_TENSOR(value_scale);
} treadle_write_cache_args;
TREADLE_DECLARE(WriteCache, write_cache);

// Causal attention of each sequence's new tokens, which are already in the
// caches. The options are those of treadle_attention_args.
typedef struct treadle_paged_attention_args {
  TREADLE_SIZED(treadle_paged_attention_args);
  TREADLE_TENSOR(query);  // [T, heads, D].
  TREADLE_TENSOR(key_cache);
  TREADLE_TENSOR(value_cache);
  TREADLE_TENSOR(block_table);  // int32 [B, most pages of a sequence].
  TREADLE_TENSOR(lengths);      // int32 [B], the new tokens included.
  // Optional, int32 [B + 1]. Without it each sequence has one query.
  TREADLE_TENSOR(query_starts);
  TREADLE_TENSOR(sinks);
  TREADLE_TENSOR(key_scale);
  TREADLE_TENSOR(value_scale);
  TREADLE_TENSOR(out);  // [T, heads, Dv].
  TREADLE_INTEGER(window, 0);
  TREADLE_REAL(scale, 0.0);
  TREADLE_REAL(softcap, 0.0);
  TREADLE_INTEGER(max_query, 0);
  // Optional, on the CPU: the same values as lengths and query_starts. Ascend
  // needs a copy of each of those that is given.
  TREADLE_TENSOR(host_lengths);
  TREADLE_TENSOR(host_query_starts);
} treadle_paged_attention_args;
TREADLE_DECLARE(PagedAttention, paged_attention);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_PAGED_ARGS_H_
