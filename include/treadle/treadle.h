// Treadle's C ABI. A call that fails returns a status other than TREADLE_OK and
// leaves a message in treadle_last_error().
#ifndef TREADLE_TREADLE_H_
#define TREADLE_TREADLE_H_

#include "treadle/base.h"
#include "treadle/device.h"
#include "treadle/operators.h"
#include "treadle/ops/adam.h"
#include "treadle/ops/attention.h"
#include "treadle/ops/copy.h"
#include "treadle/ops/decode.h"
#include "treadle/ops/experts.h"
#include "treadle/ops/fp8_attention.h"
#include "treadle/ops/fp8_product.h"
#include "treadle/ops/fp8_tiles.h"
#include "treadle/ops/fused_product.h"
#include "treadle/ops/gated.h"
#include "treadle/ops/gated_norm.h"
#include "treadle/ops/linear_attention.h"
#include "treadle/ops/loss.h"
#include "treadle/ops/norm.h"
#include "treadle/ops/paged.h"
#include "treadle/ops/product.h"
#include "treadle/ops/quantized.h"
#include "treadle/ops/quantized_experts.h"
#include "treadle/ops/quantized_weight.h"
#include "treadle/ops/rotary.h"
#include "treadle/ops/sample.h"
#include "treadle/ops/softmax.h"
#include "treadle/ops/stream_probe.h"
#include "treadle/plugin.h"
#include "treadle/policy.h"

#endif  // TREADLE_TREADLE_H_
