// linear_cross_entropy and its gradient, a chunk of rows at a time.
//
// A class `Logits` turns a chunk into losses and the logits' gradient:
//
//   kLossReadsBuffer                  Whether the loss alone needs the buffer.
//   Prepare(sequence, head, step)     Once, with the first chunk's step.
//   Differentiate(sequence, step, &x) Writes step.losses, and the gradient to
//                                     the head's buffer. It may leave out a
//                                     factor of each row, and then replaces x
//                                     by its rows times those.
//   Finish(sequence, grad_hidden)     Applies any such factors there too.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_LOSS_STEPS_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_LOSS_STEPS_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "backends/common/composite/logits.h"
#include "ops/product.h"
#include "treadle/ops/loss.h"

namespace treadle::loss {

inline constexpr DataType kF32 = DataType::kFloat32;

struct Head {
  Tensor hidden;  // [rows, H].
  const treadle_tensor* weight;
  const treadle_tensor* bias;  // Optional.
  Tensor buffer;               // For a chunk's logits.
};

// Each chunk reads and writes the whole f32 gradient of the weight, so chunks
// are few: two, unless that would take too much memory, and one where the rows
// are so few beside the width that their logits are small beside that gradient.
inline int64_t ChunkRows(int64_t rows, int64_t width, int64_t row_bytes,
                         Device device) {
  const int64_t budget = device.type == DeviceType::kCpu ? int64_t{256} << 20
                                                         : int64_t{1280} << 20;
  const int64_t most =
      std::clamp<int64_t>(budget / row_bytes / 128 * 128, 16, 4096);
  return std::min({rows, most,
                   std::max<int64_t>({RoundUp(CeilDiv(rows, 2), 128),
                                      width / 256 * 128, 256})});
}

// Small probabilities would be subnormal in f16, so their gradient is stored
// larger by this power of two. z_loss multiplies it by 1 + 2 * z_loss * lse,
// which has room while the log-sum-exp is within 1024 of zero.
inline float GradientScale(DataType dtype, double z_loss) {
  if (dtype != DataType::kFloat16) return 1;
  const double room = 60000 / (2 + 2048 * z_loss);
  return std::ldexp(1.0F, std::ilogb(room));
}

// What one pass over the logits is to produce. All are optional, dense and f32.
struct Wanted {
  float* losses = nullptr;
  const treadle_tensor* raw_grad_hidden = nullptr;
  const treadle_tensor* raw_grad_weight = nullptr;
  const treadle_tensor* raw_grad_bias = nullptr;
  const float* row_weights = nullptr;
};

template <typename Args, typename Step>
void BindTargets(const Args& args, Step* step) {
  step->device = DeviceOf(*args.hidden);
  BindRows(*args.target, args.target->rank, {{args.target, &step->targets}},
           &step->target_shape);
  step->ignore_index = args.ignore_index;
}

template <typename Args>
LossTotals TotalsOf(const Args& args) {
  LossTotals totals;
  BindTargets(args, &totals);
  totals.mean = args.reduction == TREADLE_REDUCTION_MEAN;
  return totals;
}

// The tensor as [rows, H], copied if its leading axes do not merge.
inline treadle_status Flatten(Sequence& sequence, const treadle_tensor& tensor,
                              Tensor* matrix) {
  RowShape rows;
  Operand operand;
  BindRows(tensor, tensor.rank - 1, {{&tensor, &operand}}, &rows);
  const int64_t width = Extent(tensor, -1);
  *matrix = Tensor(tensor.data, TypeOf(tensor), {rows.count, width},
                   DeviceOf(tensor));
  if (rows.rank == 1) {
    *matrix = matrix->WithStrides({operand.strides[0], operand.step});
    return TREADLE_OK;
  }
  const Tensor copy = sequence.TakeLike(tensor, TypeOf(tensor));
  matrix->data = copy.data;
  return sequence.Do(ScaledSum{.x = Tensor(tensor), .out = copy});
}

template <typename Logits, typename Args>
treadle_status PassOverLogits(Sequence& sequence, const Args& args,
                              const Wanted& wanted) {
  Tensor hidden;
  TREADLE_RETURN_IF_ERROR(Flatten(sequence, *args.hidden, &hidden));
  const DataType dtype = TypeOf(hidden);
  const int64_t rows = hidden.shape[0];

  CrossEntropyRows step;
  BindTargets(args, &step);
  step.vocabulary = args.weight->shape[0];
  step.row_stride = RoundUp(step.vocabulary, 64);
  step.softcap = static_cast<float>(args.softcap);
  step.label_smoothing = static_cast<float>(args.label_smoothing);
  step.z_loss = static_cast<float>(args.z_loss);
  step.write_gradient = wanted.raw_grad_hidden != nullptr ||
                        wanted.raw_grad_weight != nullptr ||
                        wanted.raw_grad_bias != nullptr;
  step.gradient_scale = GradientScale(dtype, args.z_loss);
  const double alpha = 1.0 / step.gradient_scale;

  const int64_t chunk = step.rows = ChunkRows(
      rows, hidden.shape[1], step.row_stride * SizeOf(dtype), step.device);
  // An unused buffer only describes the logits, and has one row for all.
  const bool is_used = Logits::kLossReadsBuffer || step.write_gradient;
  Tensor buffer =
      sequence
          .Take(dtype, std::array{is_used ? chunk : 1, step.row_stride},
                step.device)
          .Slice(1, 0, step.vocabulary);
  if (!is_used) {
    buffer.shape[0] = chunk;
    buffer.strides[0] = 0;
  }
  step.logits = VectorOf(&buffer);
  Logits method;
  TREADLE_RETURN_IF_ERROR(
      method.Prepare(sequence, {hidden, args.weight, args.bias, buffer}, step));
  Tensor ones;
  if (wanted.raw_grad_bias != nullptr)
    TREADLE_RETURN_IF_ERROR(TakeOnes(sequence, chunk, buffer, &ones));
  const Tensor grad_hidden(wanted.raw_grad_hidden != nullptr
                               ? wanted.raw_grad_hidden->data
                               : nullptr,
                           kF32, {rows, hidden.shape[1]}, step.device);
  // Runs once even with no rows, which gives the weight a gradient of zeros.
  do {
    const int64_t first = step.first_row;
    step.rows = std::min(chunk, rows - first);
    step.losses = wanted.losses != nullptr ? wanted.losses + first : nullptr;
    step.row_weights =
        wanted.row_weights != nullptr ? wanted.row_weights + first : nullptr;
    Tensor x = hidden.Slice(0, first, step.rows);
    const Tensor logits = buffer.Slice(0, 0, step.rows);
    TREADLE_RETURN_IF_ERROR(method.Differentiate(sequence, step, &x));
    if (wanted.raw_grad_hidden != nullptr) {
      const Tensor grad = grad_hidden.Slice(0, first, step.rows);
      TREADLE_RETURN_IF_ERROR(sequence.RunGradient(GemmArgs{
          .a = &logits, .b = args.weight, .out = &grad, .alpha = alpha}));
    }
    if (wanted.raw_grad_weight != nullptr) {
      TREADLE_RETURN_IF_ERROR(sequence.RunGradient(
          GemmArgs{.a = &logits,
                   .b = &x,
                   .c = first > 0 ? wanted.raw_grad_weight : nullptr,
                   .out = wanted.raw_grad_weight,
                   .alpha = alpha,
                   .beta = first > 0 ? 1.0 : 0.0,
                   .trans_a = 1}));
    }
    if (wanted.raw_grad_bias != nullptr) {
      const Tensor own_ones = ones.Slice(1, 0, step.rows);
      const Tensor grad = WithRank(*wanted.raw_grad_bias, 2);
      TREADLE_RETURN_IF_ERROR(
          sequence.RunGradient(GemmArgs{.a = &own_ones,
                                        .b = &logits,
                                        .c = first > 0 ? &grad : nullptr,
                                        .out = &grad,
                                        .alpha = alpha,
                                        .beta = first > 0 ? 1.0 : 0.0}));
    }
    step.first_row += step.rows;
  } while (step.first_row < rows);
  return wanted.raw_grad_hidden != nullptr
             ? method.Finish(sequence, grad_hidden)
             : TREADLE_OK;
}

template <typename Logits>
treadle_status ForwardSteps(Sequence& sequence,
                            const LinearCrossEntropyArgs& args) {
  const Tensor losses = sequence.TakeLike(*args.target, kF32);
  TREADLE_RETURN_IF_ERROR(
      PassOverLogits<Logits>(sequence, args,
                             {Floats(losses), args.raw_grad_hidden,
                              args.raw_grad_weight, args.raw_grad_bias}));
  if (args.reduction == TREADLE_REDUCTION_NONE)
    return sequence.Do(ScaledSum{.x = losses, .out = Tensor(*args.loss)});
  LossTotals totals = TotalsOf(args);
  totals.losses = Floats(losses);
  totals.total = static_cast<float*>(args.loss->data);
  return sequence.Do(totals);
}

inline treadle_status Scale(Sequence& sequence, const treadle_tensor* raw,
                            const Tensor& factor,
                            const treadle_tensor* gradient) {
  if (gradient == nullptr) return TREADLE_OK;
  const Tensor weights = BroadcastTo(factor, *raw);
  return sequence.Do(ScaledSum{
      .x = Tensor(*raw), .out = Tensor(*gradient), .weights = &weights});
}

template <typename Logits>
treadle_status BackwardSteps(Sequence& sequence,
                             const LinearCrossEntropyBackwardArgs& args) {
  LossTotals totals = TotalsOf(args);
  const Tensor factor = sequence.Take(kF32, {}, totals.device);
  totals.factor = Floats(factor);
  totals.upstream = static_cast<float*>(args.grad_loss->data);
  totals.upstream_count = ElementCount(*args.grad_loss);
  Wanted wanted{.raw_grad_hidden = args.raw_grad_hidden,
                .raw_grad_weight = args.raw_grad_weight,
                .raw_grad_bias = args.raw_grad_bias};
  if (totals.upstream_count > 1) {
    const Tensor copy = sequence.TakeLike(*args.grad_loss, kF32);
    TREADLE_RETURN_IF_ERROR(
        sequence.Do(ScaledSum{.x = Tensor(*args.grad_loss), .out = copy}));
    wanted.row_weights = totals.upstream = Floats(copy);
  }
  TREADLE_RETURN_IF_ERROR(sequence.Do(totals));

  Tensor raw_hidden;
  Tensor raw_weight;
  Tensor raw_bias;
  if ((args.grad_hidden != nullptr && args.raw_grad_hidden == nullptr) ||
      (args.grad_weight != nullptr && args.raw_grad_weight == nullptr) ||
      (args.grad_bias != nullptr && args.raw_grad_bias == nullptr)) {
    const auto take = [&](const treadle_tensor* gradient,
                          Tensor* raw) -> const treadle_tensor* {
      if (gradient == nullptr) return nullptr;
      *raw = sequence.TakeLike(*gradient, kF32);
      return raw;
    };
    wanted.raw_grad_hidden = take(args.grad_hidden, &raw_hidden);
    wanted.raw_grad_weight = take(args.grad_weight, &raw_weight);
    wanted.raw_grad_bias = take(args.grad_bias, &raw_bias);
    TREADLE_RETURN_IF_ERROR(PassOverLogits<Logits>(sequence, args, wanted));
  }
  TREADLE_RETURN_IF_ERROR(
      Scale(sequence, wanted.raw_grad_hidden, factor, args.grad_hidden));
  TREADLE_RETURN_IF_ERROR(
      Scale(sequence, wanted.raw_grad_bias, factor, args.grad_bias));
  return Scale(sequence, wanted.raw_grad_weight, factor, args.grad_weight);
}

}  // namespace treadle::loss

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_LOSS_STEPS_H_
