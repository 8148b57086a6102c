// linear_log_probs and its gradient, a slab of the vocabulary at a time. A slab
// spans every row, so one product finishes its part of the weight's gradient,
// which is never held in f32. Only the hidden states' gradient accumulates.
#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/common/composite/logits.h"
#include "backends/common/composite/slab_columns.h"
#include "backends/common/log_prob_steps.h"
#include "ops/product.h"
#include "treadle/ops/loss.h"

namespace treadle {
namespace {

// Forms the logits slab by slab. The forward and the backward ask for the same
// products, so the backward meets the very logits that the log-sum-exp is of.
class Head {
 public:
  template <typename Args>
  Head(Sequence& sequence, const Args& args, int64_t computed)
      : sequence_(sequence),
        given_hidden_(*args.hidden),
        given_bias_(args.bias),
        weight_(*args.weight),
        rows_(ElementCount(*args.target)) {
    const DataType dtype = TypeOf(*args.hidden);
    slab_.device = DeviceOf(*args.hidden);
    static_assert(sizeof(Token) % sizeof(float) == 0);
    slab_.tokens = static_cast<Token*>(
        Take(DataType::kFloat32, rows_, sizeof(Token) / sizeof(float)).data);
    slab_.count = computed;
    slab_.scale = static_cast<float>((args.softcap != 0 ? args.softcap : 1) /
                                     args.temperature);
    slab_.inverse_cap =
        args.softcap != 0 ? static_cast<float>(1 / args.softcap) : 0;
    // The slabs' width is the order of a row's sums.
    constexpr int64_t kUsualRows = 8192;
    columns_ =
        SlabColumns(IsBatchInvariant(sequence.context()) ? kUsualRows : rows_,
                    weight_.shape[0], dtype, slab_.device);
    // An odd multiple of 64 keeps the rows out of each other's cache sets.
    slab_.row_stride = RoundUp(columns_, 64) | 64;
    hidden_ = Take(dtype, computed, weight_.shape[1]);
    buffer_ = Take(dtype, computed, slab_.row_stride);
    slab_.logits = VectorOf(&buffer_);
  }

  Token* tokens() const { return slab_.tokens; }
  int64_t columns() const { return columns_; }
  // The rows that go through the products.
  const Tensor& hidden() const { return hidden_; }

  Tensor Take(DataType dtype, int64_t rows, int64_t columns) const {
    return sequence_.Take(dtype, std::array{rows, columns}, slab_.device);
  }

  MoveRows Move(const treadle_tensor& tensor, const Tensor& matrix,
                bool to_tensor) const {
    MoveRows move;
    move.device = slab_.device;
    move.tokens = slab_.tokens;
    move.width = matrix.shape[1];
    move.count = move.width == 0 ? 0 : to_tensor ? rows_ : slab_.count;
    BindRows(tensor, tensor.rank - 1, {{&tensor, &move.tensor}}, &move.rows);
    move.matrix = VectorOf(&matrix);
    move.to_tensor = to_tensor;
    return move;
  }

  // Lists the tokens, and calls visit(slab, logits, weight) for each slab and
  // its rows of the weight. `unit` is that of ListTokens.
  template <typename Visit>
  treadle_status ForEachSlab(const TokenTensors& tensors, float* unit,
                             Visit visit) const {
    TREADLE_RETURN_IF_ERROR(sequence_.Do(
        ListTokens{slab_.device, slab_.tokens, rows_, tensors, unit}));
    TREADLE_RETURN_IF_ERROR(sequence_.Do(Move(given_hidden_, hidden_, false)));
    Tensor whole_bias;
    TREADLE_RETURN_IF_ERROR(
        CopyBias(sequence_, given_bias_, TypeOf(hidden_), &whole_bias));
    LogitSlab slab = slab_;
    for (; slab.first_column < weight_.shape[0];
         slab.first_column += columns_) {
      slab.columns = std::min(columns_, weight_.shape[0] - slab.first_column);
      const Tensor weight = weight_.Slice(0, slab.first_column, slab.columns);
      const Tensor bias = whole_bias.Slice(0, slab.first_column, slab.columns);
      const Tensor logits = buffer_.Slice(1, 0, slab.columns);
      TREADLE_RETURN_IF_ERROR(sequence_.Run(
          GemmArgs{.a = &hidden_,
                   .b = &weight,
                   .bias = given_bias_ != nullptr ? &bias : nullptr,
                   .out = &logits,
                   .trans_b = 1}));
      TREADLE_RETURN_IF_ERROR(visit(slab, logits, weight));
    }
    return TREADLE_OK;
  }

 private:
  Sequence& sequence_;
  const treadle_tensor& given_hidden_;
  const treadle_tensor* given_bias_;
  Tensor weight_;
  int64_t rows_;
  int64_t columns_;
  LogitSlab slab_;
  Tensor hidden_, buffer_;
};

treadle_status Pass(Sequence& sequence, const LinearLogProbsArgs& args,
                    const TokenTensors& tensors, int64_t computed) {
  const Head head(sequence, args, computed);
  TREADLE_RETURN_IF_ERROR(head.ForEachSlab(
      tensors, nullptr,
      [&](const LogitSlab& slab, const Tensor& /*logits*/,
          const Tensor& /*weight*/) { return sequence.Do(FoldLogits{slab}); }));
  return sequence.Do(WriteResults{DeviceOf(*args.hidden), head.tokens(),
                                  tensors.rows.count, tensors});
}

treadle_status Pass(Sequence& sequence, const LinearLogProbsBackwardArgs& args,
                    const TokenTensors& tensors, int64_t computed) {
  const Head head(sequence, args, computed);
  const Tensor& hidden = head.hidden();
  const int64_t width = hidden.shape[1];
  // f16 has too little range for the logits' gradient. It is stored in a unit
  // that puts the largest near the top of that range, and sums of it are scaled
  // back in f32. With no rows there is no largest.
  const bool rescales =
      TypeOf(hidden) == DataType::kFloat16 && tensors.rows.count > 0;
  const float gradient_scale = rescales ? 16384 : 1;
  const auto factor = static_cast<float>(1 / args.temperature / gradient_scale);
  const Tensor unit = head.Take(DataType::kFloat32, 1, 1);
  const Tensor hidden_sums = head.Take(
      DataType::kFloat32, args.grad_hidden != nullptr ? computed : 0, width);
  const Tensor sums =
      head.Take(DataType::kFloat32, rescales ? head.columns() : 0,
                std::max<int64_t>(args.grad_weight != nullptr ? width : 0, 1));
  Tensor ones;
  if (args.grad_bias != nullptr)
    TREADLE_RETURN_IF_ERROR(TakeOnes(sequence, computed, hidden, &ones));
  // grad = a * b, scaled back.
  const auto finish = [&](const Tensor& a, const Tensor& b,
                          const Tensor& grad) {
    if (!rescales) {
      return sequence.RunGradient(
          GemmArgs{.a = &a, .b = &b, .out = &grad, .alpha = factor});
    }
    const Tensor out(sums.data, DataType::kFloat32,
                     {grad.shape[0], grad.shape[1]}, DeviceOf(grad));
    TREADLE_RETURN_IF_ERROR(
        sequence.RunGradient(GemmArgs{.a = &a, .b = &b, .out = &out}));
    const Tensor units = BroadcastTo(unit, out);
    return sequence.Do(ScaledSum{out, grad, factor, &units});
  };

  const auto visit = [&](const LogitSlab& slab, const Tensor& logits,
                         const Tensor& weight) {
    const int64_t first = slab.first_column;
    TREADLE_RETURN_IF_ERROR(sequence.Do(
        LogitGradients{slab, gradient_scale, args.bias != nullptr}));
    if (args.grad_hidden != nullptr) {
      TREADLE_RETURN_IF_ERROR(
          sequence.RunGradient(GemmArgs{.a = &logits,
                                        .b = &weight,
                                        .c = first > 0 ? &hidden_sums : nullptr,
                                        .out = &hidden_sums,
                                        .beta = first > 0 ? 1.0 : 0.0}));
    }
    if (args.grad_weight != nullptr) {
      TREADLE_RETURN_IF_ERROR(
          finish(logits.Transpose(0, 1), hidden,
                 Tensor(*args.grad_weight).Slice(0, first, slab.columns)));
    }
    if (args.grad_bias == nullptr) return TREADLE_OK;
    return finish(ones, logits,
                  WithRank(*args.grad_bias, 2).Slice(1, first, slab.columns));
  };
  float* const unit_value = rescales ? Floats(unit) : nullptr;
  TREADLE_RETURN_IF_ERROR(head.ForEachSlab(tensors, unit_value, visit));
  if (args.grad_hidden == nullptr) return TREADLE_OK;
  MoveRows move = head.Move(*args.grad_hidden, hidden_sums, true);
  move.factor = factor;
  move.unit = unit_value;
  return sequence.Do(move);
}

void Bind(const LinearLogProbsArgs& args, TokenTensors* tensors) {
  BindRows(*args.target, args.target->rank,
           {{args.target, &tensors->target},
            {args.log_prob, &tensors->log_prob},
            {args.entropy, &tensors->entropy},
            {args.top1, &tensors->top1},
            {args.logsumexp, &tensors->logsumexp}},
           &tensors->rows);
}

void Bind(const LinearLogProbsBackwardArgs& args, TokenTensors* tensors) {
  BindRows(*args.target, args.target->rank,
           {{args.target, &tensors->target},
            {args.entropy, &tensors->entropy},
            {args.logsumexp, &tensors->logsumexp},
            {args.grad_log_prob, &tensors->grad_log_prob},
            {args.grad_entropy, &tensors->grad_entropy}},
           &tensors->rows);
}

template <typename Args>
treadle_status Steps(Sequence& sequence, const Args& args) {
  TokenTensors tensors;
  Bind(args, &tensors);
  tensors.ignore_index = args.ignore_index;
  tensors.vocabulary = args.weight->shape[0];
  const int64_t computed = RowsToCompute(tensors);
  // The workspace has room for every row, however many are ignored this time.
  if (sequence.planning() && computed < tensors.rows.count) {
    TREADLE_RETURN_IF_ERROR(Pass(sequence, args, tensors, tensors.rows.count));
    sequence.ReleaseAll();
  }
  return Pass(sequence, args, tensors, computed);
}

const CompositeRegistration<LinearLogProbsArgs, Steps> kLogProbs;
const CompositeRegistration<LinearLogProbsBackwardArgs, Steps>
    kLogProbsBackward;

}  // namespace
}  // namespace treadle
