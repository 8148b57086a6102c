// One Adam or AdamW step over any number of tensors.
#ifndef TREADLE_OPS_ADAM_ARGS_H_
#define TREADLE_OPS_ADAM_ARGS_H_

#include "treadle/base.h"

#ifdef __cplusplus
extern "C" {
#endif

// Each list points to `count` tensors, and the i-th of each has one shape. An
// optional list may be null, and masters may also hold null entries.
typedef struct treadle_multi_tensor_adam_args {
  TREADLE_SIZED(treadle_multi_tensor_adam_args);
  TREADLE_INTEGER(count, 0);
  TREADLE_TENSOR_LIST(grads);
  TREADLE_TENSOR_LIST(params);
  TREADLE_TENSOR_LIST(exp_avgs);
  TREADLE_TENSOR_LIST(exp_avg_sqs);
  // Optional. f32 copies, of which params become the rounding.
  TREADLE_TENSOR_LIST(masters);
  // Optional. One f32 each: the steps taken so far. Advanced here.
  TREADLE_TENSOR_LIST(steps);
  TREADLE_TENSOR(lr_tensor);  // Optional. One f32, which replaces lr.
  // Optional. One f32, which divides the gradients.
  TREADLE_TENSOR(grad_scale);
  // Optional. One f32 or int32. If it is not 0, nothing changes.
  TREADLE_TENSOR(skip);
  // The number of this step, from 1, where steps is null.
  TREADLE_INTEGER(step, 1);
  TREADLE_REAL(lr, 1e-3);
  TREADLE_REAL(beta1, 0.9);
  TREADLE_REAL(beta2, 0.999);
  TREADLE_REAL(eps, 1e-8);
  TREADLE_REAL(weight_decay, 0.0);
  TREADLE_FLAG(l2_decay);  // Adam's decay, not AdamW's.
  TREADLE_FLAG(no_bias_correction);
} treadle_multi_tensor_adam_args;
TREADLE_DECLARE_OPERATOR(multi_tensor_adam);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TREADLE_OPS_ADAM_ARGS_H_
