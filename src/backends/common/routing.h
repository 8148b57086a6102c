// Routes one token, for a team of threads that all call Run() together. Thread
// rank() of kSize owns every kSize-th element of a row. The Team has:
//
//   Sync(), Sum(own), Max(own)       over its threads
//   Read(row, count, floats), Write  for each thread's own elements
//   BestOf(keys, count)              the first of the largest, NaN aside
//   LoadId(row, j), StoreId          for one element
#ifndef TREADLE_BACKENDS_COMMON_ROUTING_H_
#define TREADLE_BACKENDS_COMMON_ROUTING_H_

#include <cmath>
#include <cstdint>
#include <limits>

#include "ops/experts.h"

namespace treadle {

// By default it comes after every other.
struct Ranked {
  // Takes the other's place if that comes first. One whose key is NaN does not.
  TREADLE_HOST_DEVICE void Offer(const Ranked& other) {
    if (other.key > key || (other.key == key && other.id < id)) *this = other;
  }

  float key = -std::numeric_limits<float>::infinity();
  int id = INT32_MAX;
};

// The floats of scratch that a token needs.
TREADLE_HOST_DEVICE inline int RoutingFloats(const RouteProblem& p) {
  return 2 * p.experts + p.groups + 2 * p.top_k;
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
        chosen_(group_keys_ + p.groups),
        upstream_(chosen_ + p.top_k) {}

  TREADLE_HOST_DEVICE void Run() {
    Team::Read(p_.logits.At(token_), p_.experts, logits_);
    Team::Sync();
    p_.grad_logits ? Differentiate() : Route();
  }

 private:
  TREADLE_HOST_DEVICE void Route() {
    if (p_.bias || !p_.renormalizes) NormalizeOverAll();
    if (p_.bias) {
      Team::Read(p_.bias, p_.experts, keys_);
      Share(p_.experts,
            [&](int e) { keys_[e] = Ordered(Score(logits_[e]) + keys_[e]); });
    } else {
      Share(p_.experts, [&](int e) { keys_[e] = Ordered(logits_[e]); });
    }
    Team::Sync();
    if (p_.top_groups < p_.groups) StrikeOtherGroups();
    const Vector ids = p_.ids.At(token_);
    for (int j = 0; j < p_.top_k; ++j) {
      const int id = TakeBest(keys_, p_.experts);
      if (Team::rank() != j % Team::kSize) continue;
      Team::StoreId(ids, j, id);
      chosen_[j] = logits_[id];
    }
    if (p_.renormalizes) Normalize(chosen_, p_.top_k);
    Share(p_.top_k, [&](int j) { chosen_[j] = p_.scale * Score(chosen_[j]); });
    Team::Write(chosen_, p_.top_k, p_.weights.At(token_));
  }

  // An id that is out of range makes the row NaN.
  TREADLE_HOST_DEVICE void Differentiate() {
    const Vector ids = p_.ids.At(token_);
    Team::Read(p_.weights.At(token_), p_.top_k, upstream_);
    float bad_ids = 0;
    Share(p_.top_k, [&](int j) {
      const int64_t id = Team::LoadId(ids, j);
      const bool is_bad = id < 0 || id >= p_.experts;
      chosen_[j] = is_bad ? 0 : logits_[id];
      bad_ids += is_bad ? 1 : 0;
    });
    if (Team::Sum(bad_ids) > 0) {
      Share(p_.experts, [&](int e) { keys_[e] = kStruck; });
    } else {
      FindGradient(ids);
    }
    Team::Write(keys_, p_.experts, p_.grad_logits.At(token_));
  }

  // Leaves it in place of the keys.
  TREADLE_HOST_DEVICE void FindGradient(const Vector& ids) {
    p_.renormalizes ? Normalize(chosen_, p_.top_k) : NormalizeOverAll();
    float mean = 0;  // Of the upstream gradients, weighted by their scores.
    Share(p_.top_k, [&](int j) { mean += upstream_[j] * Score(chosen_[j]); });
    mean = Team::Sum(mean);
    // Each score that is part of the divisor has a term with that mean.
    if (p_.renormalizes || p_.is_sigmoid) {
      Share(p_.experts, [&](int e) { keys_[e] = 0; });
    } else {
      Share(p_.experts,
            [&](int e) { keys_[e] = -Score(logits_[e]) * mean * p_.scale; });
    }
    Share(p_.top_k, [&](int j) {
      const float x = chosen_[j];
      upstream_[j] = Score(x) * (p_.is_sigmoid ? Sigmoid(-x) : 1) *
                     (upstream_[j] - (p_.renormalizes ? mean : 0)) * p_.scale;
    });
    Team::Sync();
    for (int j = 0; j < p_.top_k; ++j) {
      const int id = static_cast<int>(Team::LoadId(ids, j));
      if (id % Team::kSize == Team::rank()) keys_[id] += upstream_[j];
    }
  }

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
    const int id = Team::BestOf(keys, count);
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
  float *logits_, *keys_, *group_keys_, *chosen_, *upstream_;
  float top_ = 0, total_ = 1;
};

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_ROUTING_H_
