// Routes one token, for a team of threads that all call these together. A Team
// has rank(), kSize, Sync(), Sum(float), Max(float) and Best(Ranked) over its
// threads, and Load, Store, LoadId and StoreId for a row's elements.
#ifndef TREADLE_BACKENDS_COMMON_ROUTING_H_
#define TREADLE_BACKENDS_COMMON_ROUTING_H_

#include <cmath>
#include <cstdint>
#include <limits>

#include "ops/experts.h"

namespace treadle {

// By default it comes after every other.
struct Ranked {
  // False if the key is NaN.
  TREADLE_HOST_DEVICE bool IsBefore(const Ranked& other) const {
    return key > other.key || (key == other.key && id < other.id);
  }

  float key = -std::numeric_limits<float>::infinity();
  int id = INT32_MAX;
};

// The floats of scratch that a token needs.
TREADLE_HOST_DEVICE inline int RoutingFloats(const RouteProblem& p) {
  return 2 * p.experts + p.groups + p.top_k;
}

template <typename Team>
class TokenRouter {
 public:
  TREADLE_HOST_DEVICE TokenRouter(const RouteProblem& p, int64_t token,
                                  float* scratch)
      : p_(p),
        token_(token),
        logits_(scratch),
        keys_(logits_ + p.experts),
        group_keys_(keys_ + p.experts),
        chosen_(group_keys_ + p.groups) {
    const Vector logits = p.logits.At(token);
    Share(p.experts, [&](int e) { logits_[e] = Team::Load(logits, e); });
    Team::Sync();
  }

  TREADLE_HOST_DEVICE void Route() {
    if (p_.bias || !p_.renormalizes) NormalizeOverAll();
    Share(p_.experts, [&](int e) {
      keys_[e] = Ordered(p_.bias ? Score(logits_[e]) + Team::Load(p_.bias, e)
                                 : logits_[e]);
    });
    Team::Sync();
    if (p_.top_groups < p_.groups) StrikeOtherGroups();
    const Vector ids = p_.ids.At(token_), weights = p_.weights.At(token_);
    for (int j = 0; j < p_.top_k; ++j) {
      const int id = TakeBest(keys_, p_.experts);
      if (Team::rank() != j % Team::kSize) continue;
      Team::StoreId(ids, j, id);
      chosen_[j] = logits_[id];
    }
    if (p_.renormalizes) Normalize(chosen_, p_.top_k);
    Share(p_.top_k, [&](int j) {
      Team::Store(weights, j, p_.scale * Score(chosen_[j]));
    });
  }

  // An id that is out of range makes the row NaN.
  TREADLE_HOST_DEVICE void Differentiate() {
    const Vector ids = p_.ids.At(token_), upstream = p_.weights.At(token_);
    Share(p_.top_k, [&](int j) {
      const int64_t id = Team::LoadId(ids, j);
      chosen_[j] = id >= 0 && id < p_.experts ? logits_[id] : kStruck;
    });
    if (p_.renormalizes) {
      Normalize(chosen_, p_.top_k);
    } else {
      NormalizeOverAll();
    }
    float mean = 0;  // Of the upstream gradients, weighted by their scores.
    Share(p_.top_k,
          [&](int j) { mean += Team::Load(upstream, j) * Score(chosen_[j]); });
    mean = Team::Sum(mean);
    // Only a score that is part of the divisor has the second term.
    const float of_each_choice = p_.renormalizes ? mean : 0;
    const float of_all = p_.renormalizes || p_.is_sigmoid ? 0 : mean;
    bool has_bad_id = false;
    Share(p_.experts, [&](int e) { keys_[e] = -of_all; });
    for (int j = 0; j < p_.top_k; ++j) {
      const int64_t id = Team::LoadId(ids, j);
      has_bad_id = has_bad_id || id < 0 || id >= p_.experts;
      if (!has_bad_id && id % Team::kSize == Team::rank())
        keys_[id] += Team::Load(upstream, j) - of_each_choice;
    }
    const Vector out = p_.grad_logits.At(token_);
    Share(p_.experts, [&](int e) {
      const float x = logits_[e];
      // The score of an expert that was not chosen may have overflowed.
      const float gradient =
          keys_[e] == 0 ? 0
                        : Score(x) * (p_.is_sigmoid ? Sigmoid(-x) : 1) *
                              keys_[e] * p_.scale;
      Team::Store(out, e, has_bad_id ? kStruck : gradient);
    });
  }

 private:
  // No key is NaN at first, so NaN can mark those that are out of the running.
  static constexpr float kStruck = std::numeric_limits<float>::quiet_NaN();
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  template <typename Body>
  static TREADLE_HOST_DEVICE void Share(int count, const Body& body) {
    for (int i = Team::rank(); i < count; i += Team::kSize) body(i);
  }

  static TREADLE_HOST_DEVICE float Ordered(float key) {
    return std::isnan(key) ? kInfinity : key;
  }
  static TREADLE_HOST_DEVICE float Sigmoid(float x) {
    return 1 / (1 + expf(-x));
  }

  TREADLE_HOST_DEVICE float Score(float logit) const {
    return (p_.is_sigmoid ? Sigmoid(logit) : expf(logit - top_)) / total_;
  }

  // Makes the scores of these logits add up to 1.
  TREADLE_HOST_DEVICE void Normalize(const float* logits, int count) {
    float top = -kInfinity, total = 0;
    Share(count, [&](int i) { top = logits[i] > top ? logits[i] : top; });
    top_ = Team::Max(top);
    total_ = 1;
    Share(count, [&](int i) { total += Score(logits[i]); });
    total_ =
        Team::Sum(total) + (p_.is_sigmoid ? RouteProblem::kLeastSigmoidSum : 0);
  }
  TREADLE_HOST_DEVICE void NormalizeOverAll() {
    if (!p_.is_sigmoid) Normalize(logits_, p_.experts);
  }

  // Each thread reads and strikes only its own share of the keys.
  static TREADLE_HOST_DEVICE int TakeBest(float* keys, int count) {
    Ranked best;
    Share(count, [&](int i) {
      if (const Ranked each{keys[i], i}; each.IsBefore(best)) best = each;
    });
    const int id = Team::Best(best).id;
    if (id % Team::kSize == Team::rank()) keys[id] = kStruck;
    return id;
  }

  TREADLE_HOST_DEVICE void StrikeOtherGroups() {
    const int size = p_.experts / p_.groups;
    Share(p_.groups, [&](int group) {
      float first = -kInfinity, second = -kInfinity;
      for (int e = group * size; e < (group + 1) * size; ++e) {
        second = fmaxf(second, fminf(first, keys_[e]));
        first = fmaxf(first, keys_[e]);
      }
      group_keys_[group] =
          p_.bias && size > 1 ? Ordered(first + second) : first;
    });
    for (int i = 0; i < p_.top_groups; ++i) TakeBest(group_keys_, p_.groups);
    Team::Sync();
    Share(p_.experts, [&](int e) {
      if (!std::isnan(group_keys_[e / size])) keys_[e] = kStruck;
    });
  }

  const RouteProblem& p_;
  int64_t token_;
  float *logits_, *keys_, *group_keys_, *chosen_;
  float top_ = 0, total_ = 1;
};

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_ROUTING_H_
