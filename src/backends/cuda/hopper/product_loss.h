// The loss of a chunk of rows, with no pass over its logits.
//
// The product's epilogue stores exp(logit - reference), which is the softmax
// but for a factor of each row. The gradients' products take that as it is, and
// the factor goes to their small operands. A row's reference is about its
// target's logit. bf16 has room for what lies far above that, so few rows have
// a tile that needs a higher reference, and only those are read again.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_LOSS_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_LOSS_H_

#include <cstdint>

#include "backends/common/device_steps.h"
#include "backends/cuda/hopper/product_plan.h"

namespace treadle::cuda::hopper {

struct alignas(8) RowTarget {
  static constexpr int kIgnored = -1, kInvalid = -2;

  int column;
  float reference;
};

// Of the exponentials of one row of a tile.
struct alignas(8) TileTotal {
  float reference, sum;
};

// Each pointer has an entry for each row of the chunk.
struct ExponentResults {
  DenseRows out;  // Absent if no gradient is wanted.
  RowTarget* targets;
  float* target_logits;
  TileTotal* totals;  // [rows, tiles_across].
  int tiles_across;
};

// The gradient of a row's logits is factor * results.out, plus `rest` in the
// target's column, where results.out was rounded.
struct alignas(16) RowGradient {
  float factor, rest;
  int column;
};

struct ExponentRows {
  CrossEntropyRows rows;
  ExponentResults results;
  DenseRows x, weight;
  int width;  // Of those two.
  RowGradient* gradients;
  DenseRows scaled_x;  // For the weight's gradient.
};

// As a step of a Sequence. `logits` is x * transpose(weight) in bf16.
struct ExponentStep {
  ExponentRows kernels;
  GemmProblem logits;
  int64_t count;  // Of rows.
};
treadle_status RunStep(const Context& context, const ExponentStep& step);

// Turns results.out * weight into the gradient of x, which is dense.
struct HiddenGradientStep {
  Device device;
  float* gradient;
  const RowGradient* rows;
  DenseRows weight;
  int width;
  int64_t count;  // Of rows.
};
treadle_status RunStep(const Context& context, const HiddenGradientStep& step);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_LOSS_H_
