// The cross entropy and its gradient, with no class weights or reduction.
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>

#include "ascend/stand_in/plan.h"
#include "ascend/stand_in/stand_in.h"

namespace treadle::stand_in {
namespace {

void RequireLossOperands(Plan& p, const View& matrix, const View& targets,
                         const View& of_rows, Handle class_weights,
                         const char* reduction, double z_loss) {
  p.Require(matrix.is_float() && matrix.shape.size() == 2, "a float matrix");
  // The 950 also takes int32.
  p.Require(targets.type == kI64 && targets.shape == Shape{matrix.shape[0]},
            "an int64 target for each row");
  p.Require(class_weights == nullptr && reduction != nullptr &&
                std::string_view(reduction) == "none",
            "no class weights and no reduction, which are not imitated");
  p.Require(of_rows.type == matrix.type && of_rows.shape == targets.shape,
            "a loss for each row, in the matrix's dtype");
  p.Require(z_loss == 0, "no z-loss, which it would ignore");
}

// Calls visit(index, row, target) for each row, with a target of -1 if that is
// ignored. The kernels do not check a target.
template <typename Visit>
void ForEachTarget(Values& matrix, const View& targets, int64_t ignore_index,
                   Visit visit) {
  const Values all = targets.Load();
  const int64_t classes = std::ssize(matrix) / std::ssize(all);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    auto target = static_cast<int64_t>(all[i]);
    if (target == ignore_index) {
      target = -1;
    } else if (target < 0 || target >= classes) {
      StandInFault("the target %g is outside its classes", all[i]);
      target = -1;
    }
    visit(i, std::span(matrix).subspan(i * classes, classes), target);
  }
}

}  // namespace

STAND_IN_OPERATOR(CrossEntropyLoss, Handle input, Handle target,
                  Handle class_weights, const char* reduction,
                  int64_t ignore_index, double smoothing, double z_loss,
                  bool returns_z_loss, Handle loss, Handle log_prob,
                  Handle z_loss_out, Handle logsumexp_out) {
  STAND_IN_PLAN(p);
  const View logits = p.In(input), targets = p.In(target);
  const View losses = p.Out(loss), log_probs = p.Out(log_prob);
  RequireLossOperands(p, logits, targets, losses, class_weights, reduction,
                      returns_z_loss ? 1 : z_loss);
  p.Require(log_probs.Matches(logits), "log-probabilities like the logits");
  p.Require(
      p.Out(z_loss_out).Matches(losses) && p.Out(logsumexp_out).Matches(losses),
      "two unused outputs like the loss");
  p.Require(smoothing == 0, "no smoothing, which is not imitated");
  return p.Finish([=] {
    Values values = logits.Load(), results(losses.count());
    ForEachTarget(values, targets, ignore_index,
                  [&](int64_t i, std::span<double> row, int64_t own) {
                    double largest = -FLT_MAX, total = 0;
                    for (const double z : row) largest = std::fmax(largest, z);
                    for (const double z : row) total += std::exp(z - largest);
                    // The 910's kernel subtracts this as one f32.
                    const auto logsumexp =
                        static_cast<float>(largest + std::log(total));
                    for (double& z : row) z -= logsumexp;
                    results[i] = own >= 0 ? -row[own] : 0;
                  });
    losses.Store(results);
    log_probs.Store(values);
  });
}

STAND_IN_OPERATOR(CrossEntropyLossGrad, Handle grad_loss, Handle log_prob,
                  Handle target, Handle class_weights, Handle grad_z_loss,
                  Handle logsumexp, const char* reduction, int64_t ignore_index,
                  double smoothing, double z_loss, Handle result) {
  STAND_IN_PLAN(p);
  const View upstream = p.In(grad_loss), log_probs = p.In(log_prob);
  const View targets = p.In(target), out = p.Out(result);
  RequireLossOperands(
      p, log_probs, targets, upstream, class_weights, reduction,
      grad_z_loss != nullptr || logsumexp != nullptr ? 1 : z_loss);
  p.Require(out.Matches(log_probs), "a gradient like the log-probabilities");
  p.Require(ignore_index < log_probs.extent(-1),
            "an ignored index below the classes");
  p.Require(smoothing == 0, "no smoothing");
  return p.Finish([=] {
    const Values factors = upstream.Load();
    Values values = log_probs.Load();
    ForEachTarget(values, targets, ignore_index,
                  [&](int64_t i, std::span<double> row, int64_t own) {
                    const double factor = factors[i] * (own >= 0 ? 1 : 0);
                    // The kernel rounds the product before it subtracts.
                    for (double& z : row) {
                      z = static_cast<float>(std::exp(z) * factor);
                    }
                    if (own >= 0) row[own] -= factor;
                  });
    out.Store(values);
  });
}

}  // namespace treadle::stand_in
