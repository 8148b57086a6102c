#include "treadle/ops/loss.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "backends/cpu/reference/reference.h"

namespace treadle::cpu::reference {
namespace {

// The row with this row-major index. With `axes` equal to the rank it is one
// element.
Vector RowOf(const treadle_tensor* tensor, int axes, int64_t row) {
  if (tensor == nullptr) return {};
  RowShape rows;
  Operand operand;
  BindRows(*tensor, axes, {{tensor, &operand}}, &rows);
  return rows.Row(operand, row);
}

Vector ElementOf(const treadle_tensor* tensor, int64_t index) {
  return tensor != nullptr ? RowOf(tensor, tensor->rank, index) : Vector();
}

double Read(const treadle_tensor* tensor, int64_t index) {
  return tensor != nullptr ? Get(ElementOf(tensor, index), 0) : 0;
}

void Write(const treadle_tensor* tensor, int64_t index, double value) {
  if (tensor != nullptr)
    Set(ElementOf(tensor, index), 0, static_cast<float>(value));
}

// Each may be null.
struct Gradients {
  const treadle_tensor* hidden = nullptr;
  const treadle_tensor* weight = nullptr;
  const treadle_tensor* bias = nullptr;
};

// One row's scores at a time, and the way back from their gradients.
template <typename Args>
class Head {
 public:
  static Answer Workspace(const Args& args, const Gradients& gradients) {
    return Plain(Sums(args, gradients));
  }

  Head(const Context& context, const Args& args, double temperature,
       const Gradients& gradients)
      : args_(args),
        temperature_(temperature),
        gradients_(gradients),
        vocabulary_(args.weight->shape[0]),
        width_(args.weight->shape[1]),
        scores_(ZeroedSums(context, Sums(args, gradients))),
        bias_sums_(scores_ + vocabulary_),
        hidden_sums_(bias_sums_ + vocabulary_),
        weight_sums_(hidden_sums_ + width_) {}

  // Calls visit(row, target, scores) for each row that is not ignored. It
  // returns a function that gives the gradient of a column's score.
  template <typename Visit>
  void ForEachRow(Visit visit) const {
    const int axes = args_.target->rank;
    for (int64_t row = 0; row < ElementCount(*args_.target); ++row) {
      std::fill_n(hidden_sums_, width_, 0.0);
      const int64_t target = GetIndex(ElementOf(args_.target, row));
      if (target != args_.ignore_index) {
        const Vector x = RowOf(args_.hidden, axes, row);
        for (int64_t j = 0; j < vocabulary_; ++j) scores_[j] = Score(x, j);
        const auto gradient =
            visit(row, target, std::span<const double>(scores_, vocabulary_));
        for (int64_t j = 0; j < vocabulary_; ++j)
          AddGradient(x, j, gradient(j));
      }
      SetAll(RowOf(gradients_.hidden, axes, row), hidden_sums_, width_);
    }
    for (int64_t j = 0; gradients_.weight != nullptr && j < vocabulary_; ++j)
      SetAll(RowOf(gradients_.weight, 1, j), weight_sums_ + j * width_, width_);
    SetAll(VectorOf(gradients_.bias), bias_sums_, vocabulary_);
  }

  // By the logits, since a cap makes the large ones' scores equal.
  int64_t Argmax(int64_t row) const {
    const Vector x = RowOf(args_.hidden, args_.target->rank, row);
    int64_t best = 0;
    double top = Logit(x, 0);
    for (int64_t j = 1; j < vocabulary_; ++j) {
      if (const double logit = Logit(x, j); logit > top) {
        top = logit;
        best = j;
      }
    }
    return best;
  }

 private:
  static int64_t Sums(const Args& args, const Gradients& gradients) {
    return 2 * args.weight->shape[0] + args.weight->shape[1] +
           (gradients.weight != nullptr ? ElementCount(*args.weight) : 0);
  }

  double Logit(const Vector& x, int64_t column) const {
    const Vector weight = RowOf(args_.weight, 1, column);
    double logit = Read(args_.bias, column);
    for (int64_t i = 0; i < width_; ++i)
      logit += static_cast<double>(Get(x, i)) * Get(weight, i);
    return logit;
  }

  double Score(const Vector& x, int64_t column) const {
    const double logit = Logit(x, column), cap = args_.softcap;
    return (cap != 0 ? cap * std::tanh(logit / cap) : logit) / temperature_;
  }

  void AddGradient(const Vector& x, int64_t column, double of_score) const {
    const double tanh =
        args_.softcap != 0 ? scores_[column] * temperature_ / args_.softcap : 0;
    const double of_logit = of_score * (1 - tanh * tanh) / temperature_;
    bias_sums_[column] += of_logit;
    const Vector weight = RowOf(args_.weight, 1, column);
    for (int64_t i = 0; gradients_.hidden != nullptr && i < width_; ++i)
      hidden_sums_[i] += of_logit * Get(weight, i);
    for (int64_t i = 0; gradients_.weight != nullptr && i < width_; ++i)
      weight_sums_[column * width_ + i] += of_logit * Get(x, i);
  }

  const Args& args_;
  double temperature_;
  Gradients gradients_;
  int64_t vocabulary_, width_;
  double *scores_, *bias_sums_, *hidden_sums_, *weight_sums_;
};

double LogSumExp(std::span<const double> scores) {
  const double top = std::ranges::max(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - top);
  return top + std::log(total);
}

// p * (log(p) + offset), which is 0 where p is.
double EntropyTerm(double log_prob, double offset = 0) {
  const double p = std::exp(log_prob);
  return p == 0 ? 0 : p * (log_prob + offset);
}

// What the sum of the rows' losses is divided by.
template <typename Args>
double Divisor(const Args& args) {
  if (args.reduction != TREADLE_REDUCTION_MEAN) return 1;
  double kept = 0;
  for (int64_t row = 0; row < ElementCount(*args.target); ++row)
    kept += GetIndex(ElementOf(args.target, row)) != args.ignore_index ? 1 : 0;
  return kept;
}

// The gradient of `weight` times a row's loss.
template <typename Args>
auto LossGradient(const Args& args, int64_t target,
                  std::span<const double> scores, double weight) {
  return [=, logsumexp = LogSumExp(scores)](int64_t j) {
    const double label =
        args.label_smoothing / static_cast<double>(scores.size()) +
        (j == target ? 1 - args.label_smoothing : 0);
    const double growth = 1 + 2 * args.z_loss * logsumexp;
    return weight * (growth * std::exp(scores[j] - logsumexp) - label);
  };
}

template <typename Args>
Gradients RawGradientsOf(const Args& args) {
  return {args.raw_grad_hidden, args.raw_grad_weight, args.raw_grad_bias};
}

template <typename Args>
Gradients GradientsOf(const Args& args) {
  return {args.grad_hidden, args.grad_weight, args.grad_bias};
}

struct Loss : Provider {
  using Args = LinearCrossEntropyArgs;

  static Answer Accepts(const Context& /*context*/, const Args& args) {
    return Head<Args>::Workspace(args, RawGradientsOf(args));
  }

  static treadle_status Run(const Context& context, const Args& args) {
    const bool each = args.reduction == TREADLE_REDUCTION_NONE;
    for (int64_t row = 0; each && row < ElementCount(*args.loss); ++row)
      Write(args.loss, row, 0);
    double total = 0;
    Head(context, args, 1, RawGradientsOf(args))
        .ForEachRow(
            [&](int64_t row, int64_t target, std::span<const double> scores) {
              const double logsumexp = LogSumExp(scores);
              const double spread =
                  args.label_smoothing / static_cast<double>(scores.size());
              double loss =
                  (1 - args.label_smoothing) * (logsumexp - scores[target]) +
                  args.z_loss * logsumexp * logsumexp;
              for (size_t j = 0; spread != 0 && j < scores.size(); ++j)
                loss += spread * (logsumexp - scores[j]);
              if (each) Write(args.loss, row, loss);
              total += loss;
              return LossGradient(args, target, scores, 1);
            });
    if (!each) Write(args.loss, 0, total / Divisor(args));
    return TREADLE_OK;
  }
};

struct LossBackward : Provider {
  using Args = LinearCrossEntropyBackwardArgs;

  static bool HasRawGradients(const Args& args) {
    return (args.grad_hidden == nullptr || args.raw_grad_hidden != nullptr) &&
           (args.grad_weight == nullptr || args.raw_grad_weight != nullptr) &&
           (args.grad_bias == nullptr || args.raw_grad_bias != nullptr);
  }

  static Answer Accepts(const Context& /*context*/, const Args& args) {
    return HasRawGradients(args)
               ? Plain()
               : Head<Args>::Workspace(args, GradientsOf(args));
  }

  static treadle_status Run(const Context& context, const Args& args) {
    const double divisor = std::max(Divisor(args), 1.0);
    const auto weight_of = [&](int64_t row) {
      return Read(args.grad_loss, args.grad_loss->rank > 0 ? row : 0) / divisor;
    };
    if (!HasRawGradients(args)) {
      Head(context, args, 1, GradientsOf(args))
          .ForEachRow(
              [&](int64_t row, int64_t target, std::span<const double> scores) {
                return LossGradient(args, target, scores, weight_of(row));
              });
      return TREADLE_OK;
    }
    const auto scale = [&](const treadle_tensor* raw,
                           const treadle_tensor* gradient) {
      for (int64_t i = 0; gradient != nullptr && i < ElementCount(*gradient);
           ++i)
        Write(gradient, i, Read(raw, i) * weight_of(0));
    };
    scale(args.raw_grad_hidden, args.grad_hidden);
    scale(args.raw_grad_weight, args.grad_weight);
    scale(args.raw_grad_bias, args.grad_bias);
    return TREADLE_OK;
  }
};

struct LogProbs : Provider {
  using Args = LinearLogProbsArgs;

  static Answer Accepts(const Context& /*context*/, const Args& args) {
    return Head<Args>::Workspace(args, {});
  }

  static treadle_status Run(const Context& context, const Args& args) {
    const auto write = [&](int64_t row, double log_prob, double entropy,
                           int64_t top1, double logsumexp) {
      Write(args.log_prob, row, log_prob);
      Write(args.entropy, row, entropy);
      SetIndex(ElementOf(args.top1, row), top1);
      Write(args.logsumexp, row, logsumexp);
    };
    for (int64_t row = 0; row < ElementCount(*args.target); ++row)
      write(row, 0, 0, -1, 0);
    const Head head(context, args, args.temperature, {});
    head.ForEachRow(
        [&](int64_t row, int64_t target, std::span<const double> scores) {
          const double logsumexp = LogSumExp(scores);
          double entropy = 0;
          for (const double score : scores)
            entropy -= EntropyTerm(score - logsumexp);
          write(row, scores[target] - logsumexp, entropy,
                std::isnan(logsumexp) ? -1 : head.Argmax(row), logsumexp);
          return [](int64_t /*column*/) { return 0.0; };
        });
    return TREADLE_OK;
  }
};

struct LogProbsBackward : Provider {
  using Args = LinearLogProbsBackwardArgs;

  static Answer Accepts(const Context& /*context*/, const Args& args) {
    return Head<Args>::Workspace(args, GradientsOf(args));
  }

  static treadle_status Run(const Context& context, const Args& args) {
    Head(context, args, args.temperature, GradientsOf(args))
        .ForEachRow([&](int64_t row, int64_t target,
                        std::span<const double> scores) {
          const double logsumexp = Read(args.logsumexp, row);
          const double entropy = Read(args.entropy, row);
          const double of_log_prob = Read(args.grad_log_prob, row);
          const double of_entropy = Read(args.grad_entropy, row);
          return [=](int64_t j) {
            const double log_prob = scores[j] - logsumexp;
            return of_log_prob * ((j == target ? 1 : 0) - std::exp(log_prob)) -
                   of_entropy * EntropyTerm(log_prob, entropy);
          };
        });
    return TREADLE_OK;
  }
};

const Registration<Loss, OpList<Loss::Args>> kLoss;
const Registration<LossBackward, OpList<LossBackward::Args>> kLossBackward;
const Registration<LogProbs, OpList<LogProbs::Args>> kLogProbs;
const Registration<LogProbsBackward, OpList<LogProbsBackward::Args>>
    kLogProbsBackward;

}  // namespace
}  // namespace treadle::cpu::reference
