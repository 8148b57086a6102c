// The gradient of route. A token chooses too few experts to fill a pack, so
// each lane takes a token.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cpu/native/tasks.h"
#include "backends/cpu/native/transcendental.h"
#include "backends/cpu/scalar.h"
#include "ops/experts.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

Pack Sigmoid(Pack x) { return IfNan(x, x, 1.0F / InverseSigmoid(x)); }

class RouteGradient {
 public:
  static int64_t Floats(const RouteProblem& p) {
    return 2 * kPack * p.top_k + RoundUp(p.experts, kPack);
  }

  RouteGradient(const RouteProblem& p, float* scratch)
      : p_(p),
        scores_all_(!p.renormalizes && !p.is_sigmoid),
        chosen_(scratch),
        upstream_(chosen_ + kPack * p.top_k),
        row_(upstream_ + kPack * p.top_k) {}

  // For up to kPack tokens.
  [[gnu::flatten]] void Run(int64_t first, int64_t count) {
    if (count < kPack) std::fill(chosen_, row_, 0.0F);
    for (int64_t lane = 0; lane < count; ++lane) Gather(first + lane, lane);
    Differentiate();
    for (int64_t lane = 0; lane < count; ++lane) Scatter(first + lane, lane);
  }

 private:
  void Gather(int64_t token, int64_t lane) {
    const Vector ids = p_.ids.At(token), logits = p_.logits.At(token);
    const Vector upstream = p_.weights.At(token);
    has_bad_id_[lane] = false;
    for (int j = 0; j < p_.top_k; ++j) {
      const int64_t id = GetIndex(ids, j);
      const bool is_bad = id < 0 || id >= p_.experts;
      has_bad_id_[lane] |= is_bad;
      chosen_[j * kPack + lane] = is_bad ? 0 : Get(logits, id);
      upstream_[j * kPack + lane] = Get(upstream, j);
    }
    if (!scores_all_) return;
    CopyRow(logits, {row_}, p_.experts);
    std::fill(row_ + p_.experts, row_ + RoundUp(p_.experts, kPack), -INFINITY);
    Pack tops = -INFINITY, total = 0.0F;
    for (int64_t e = 0; e < p_.experts; e += kPack)
      tops = Max(ReadPack(row_ + e), tops);
    tops_[lane] = MaxOf(tops);
    for (int64_t e = 0; e < p_.experts; e += kPack)
      total = total + ExpOfBounded(ReadPack(row_ + e) - tops_[lane]);
    totals_[lane] = SumOf(total);
  }

  // Replaces each upstream gradient by the term of its expert's logit.
  void Differentiate() {
    const auto chosen = [&](int j) { return ReadPack(chosen_ + j * kPack); };
    const auto upstream = [&](int j) {
      return ReadPack(upstream_ + j * kPack);
    };
    Pack top = scores_all_ ? ReadPack(tops_) : chosen(0);
    for (int j = 1; j < p_.top_k; ++j) top = Max(chosen(j), top);
    const auto score = [&](int j) {
      return p_.is_sigmoid ? Sigmoid(chosen(j)) : ExpOfBounded(chosen(j) - top);
    };
    Pack total = scores_all_ ? ReadPack(totals_) : Pack(1.0F);
    if (p_.renormalizes) {
      total = 0.0F;
      for (int j = 0; j < p_.top_k; ++j) total = total + score(j);
      if (p_.is_sigmoid) total = total + RouteProblem::kLeastSigmoidSum;
    }
    Pack mean = 0.0F;  // Of the upstream gradients, weighted by their scores.
    for (int j = 0; j < p_.top_k; ++j)
      mean = mean + upstream(j) * (score(j) / total);
    WritePack(means_, mean);
    for (int j = 0; j < p_.top_k; ++j) {
      Pack slope = score(j) / total;
      if (p_.is_sigmoid) slope = slope * Sigmoid(-chosen(j));
      const Pack term = p_.renormalizes ? upstream(j) - mean : upstream(j);
      WritePack(upstream_ + j * kPack, slope * term * p_.scale);
    }
  }

  // An id that is out of range makes the row NaN.
  void Scatter(int64_t token, int64_t lane) {
    if (scores_all_) CopyRow(p_.logits.At(token), {row_}, p_.experts);
    for (int64_t e = 0; e < p_.experts; e += kPack) {
      Pack terms = has_bad_id_[lane] ? NAN : 0.0F;
      // Each score that is part of the divisor has a term with the mean.
      if (scores_all_) {
        terms = terms - ExpOfBounded(ReadPack(row_ + e) - tops_[lane]) /
                            totals_[lane] * means_[lane] * p_.scale;
      }
      WritePack(row_ + e, terms);
    }
    const Vector ids = p_.ids.At(token);
    for (int j = 0; j < p_.top_k && !has_bad_id_[lane]; ++j)
      row_[GetIndex(ids, j)] += upstream_[j * kPack + lane];
    CopyRow({row_}, p_.grad_logits.At(token), p_.experts);
  }

  const RouteProblem& p_;
  const bool scores_all_;  // Whether every expert is part of the divisor.
  float *chosen_, *upstream_, *row_;
  alignas(64) float tops_[kPack] = {}, totals_[kPack] = {}, means_[kPack] = {};
  bool has_bad_id_[kPack] = {};
};

struct RoutingGradient : Provider {
  static int64_t Tasks(const Context& context, const RouteProblem& p) {
    return TaskCount(context, p.tokens, 4 * p.tokens * (p.experts + 32));
  }
  static Answer Accepts(const Context& context, const RouteProblem& p) {
    return Tuned(
        Scratch::WorkspaceSize(Tasks(context, p), RouteGradient::Floats(p)));
  }
  static treadle_status Run(const Context& context, const RouteProblem& p) {
    ParallelFor(
        context, p.tokens, Tasks(context, p), [&](int64_t task, Range tokens) {
          const Scratch scratch(context, task, RouteGradient::Floats(p));
          RouteGradient gradient(p, scratch.data());
          for (int64_t first = tokens.begin; first < tokens.end; first += kPack)
            gradient.Run(first, std::min<int64_t>(tokens.end - first, kPack));
        });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS

const IsaRegistration<RoutingGradient, OpList<RouteBackwardArgs>>
    kRoutingGradient;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
