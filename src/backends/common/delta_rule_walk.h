// The gated delta rule and its gradient as they are defined, a token at a time,
// for any dtypes and strides. A team of threads takes one key head of one
// sequence, with the states of the heads that it serves side by side. It has:
//
//   Share(count, body)       calls body(i) once for each i, and waits for all
//   Load(x, offset), Store   for one element of a tensor
#ifndef TREADLE_BACKENDS_COMMON_DELTA_RULE_WALK_H_
#define TREADLE_BACKENDS_COMMON_DELTA_RULE_WALK_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ops/linear_attention.h"

namespace treadle {

// The backward keeps a state for each stretch of this many tokens, and the
// states within one stretch.
TREADLE_HOST_DEVICE inline int64_t StretchOf(const Sequences& sequences) {
  int64_t tokens = 1;
  while (tokens * tokens < sequences.length) tokens *= 2;
  return tokens;
}

// The floats of scratch that a team needs.
template <typename Problem>
TREADLE_HOST_DEVICE int64_t WalkFloats(const Problem& p) {
  const int64_t columns = p.group() * p.value_width;
  const int64_t stretch = StretchOf(p.sequences);
  const int64_t states =
      Problem::kIsBackward ? 2 + stretch + CeilDiv(p.sequences.length, stretch)
                           : 1;
  return 4 * (p.key_width + columns) + states * p.key_width * columns;
}

template <typename Team, typename Problem>
class DeltaRuleWalk {
 public:
  // A task is sequence * key_heads + key head.
  TREADLE_HOST_DEVICE DeltaRuleWalk(const Problem& p, int64_t task,
                                    float* scratch)
      : p_(p),
        sequence_(p.sequences[task / p.key_heads]),
        key_head_(task % p.key_heads),
        rows_(p.key_width),
        columns_(p.group() * p.value_width),
        query_(scratch),
        key_(query_ + rows_),
        grad_query_(key_ + rows_),
        grad_key_(grad_query_ + rows_),
        residual_(grad_key_ + rows_),
        upstream_(residual_ + columns_),
        grad_update_(upstream_ + columns_),
        decay_terms_(grad_update_ + columns_),
        states_(decay_terms_ + columns_) {}

  TREADLE_HOST_DEVICE void Run() {
    if constexpr (Problem::kIsBackward) {
      Backward();
    } else {
      Forward();
    }
  }

 private:
  TREADLE_HOST_DEVICE void Forward() {
    LoadState(p_.state, State(0));
    for (int64_t token = sequence_.begin; token < sequence_.end; ++token) {
      Advance(token, State(0), State(0));
      Team::Share(columns_, [&](int64_t c) {
        Team::Store(p_.out, ValueAt(p_.out, token, c),
                    p_.scale * DotColumn(query_, State(0), c));
      });
    }
    StoreState(State(0), p_.state_out);
  }

  TREADLE_HOST_DEVICE void Backward() {
    const int64_t stretch = StretchOf(p_.sequences);
    const int64_t stretches = CeilDiv(sequence_.size(), stretch);
    float* const gradient = State(0);
    float* const after = State(1);
    const auto kept = [&](int64_t index) { return State(1 + stretch + index); };
    LoadState(p_.state, kept(0));
    for (int64_t t = 0; t < (stretches - 1) * stretch; ++t) {
      float* const next = kept(t / stretch + 1);
      Advance(sequence_.begin + t, t % stretch == 0 ? kept(t / stretch) : next,
              next);
    }
    LoadState(p_.grad_state_out, gradient);
    for (int64_t index = stretches - 1; index >= 0; --index) {
      const int64_t first = sequence_.begin + index * stretch;
      const int64_t count = std::min(stretch, sequence_.end - first);
      const auto before = [&](int64_t t) {
        return t == 0 ? kept(index) : State(1 + t);
      };
      for (int64_t t = 0; t + 1 < count; ++t)
        Advance(first + t, before(t), before(t + 1));
      for (int64_t t = count - 1; t >= 0; --t) {
        Advance(first + t, before(t), after);
        Retreat(first + t, before(t), after, gradient);
      }
    }
    StoreState(gradient, p_.grad_state);
  }

  TREADLE_HOST_DEVICE float* State(int64_t index) const {
    return states_ + index * rows_ * columns_;
  }
  TREADLE_HOST_DEVICE int64_t HeadOf(int64_t column) const {
    return key_head_ * p_.group() + column / p_.value_width;
  }
  TREADLE_HOST_DEVICE int64_t KeyAt(const Heads& x, int64_t token,
                                    int64_t row) const {
    return x.Offset(sequence_.batch, token, key_head_) + row * x.step;
  }
  TREADLE_HOST_DEVICE int64_t GateAt(const Heads& x, int64_t token,
                                     int64_t column) const {
    return x.Offset(sequence_.batch, token, HeadOf(column));
  }
  TREADLE_HOST_DEVICE int64_t ValueAt(const Heads& x, int64_t token,
                                      int64_t column) const {
    return GateAt(x, token, column) + column % p_.value_width * x.step;
  }
  TREADLE_HOST_DEVICE int64_t StateAt(const Heads& x, int64_t i) const {
    const int64_t column = i % columns_;
    return x.Offset(sequence_.index, HeadOf(column), i / columns_) +
           column % p_.value_width * x.step;
  }
  TREADLE_HOST_DEVICE float Decay(int64_t token, int64_t column) const {
    return std::exp(
        Team::Load(p_.log_decay, GateAt(p_.log_decay, token, column)));
  }
  TREADLE_HOST_DEVICE float Beta(int64_t token, int64_t column) const {
    return Team::Load(p_.beta, GateAt(p_.beta, token, column));
  }

  TREADLE_HOST_DEVICE float DotColumn(const float* x, const float* state,
                                      int64_t column) const {
    float sum = 0;
    for (int64_t i = 0; i < rows_; ++i)
      sum += x[i] * state[i * columns_ + column];
    return sum;
  }

  TREADLE_HOST_DEVICE void LoadState(const Heads& from, float* to) const {
    Team::Share(rows_ * columns_, [&](int64_t i) {
      to[i] = from ? Team::Load(from, StateAt(from, i)) : 0;
    });
  }
  TREADLE_HOST_DEVICE void StoreState(const float* from,
                                      const Heads& to) const {
    if (!to) return;
    Team::Share(rows_ * columns_,
                [&](int64_t i) { Team::Store(to, StateAt(to, i), from[i]); });
  }

  // Returns the factor that it has applied.
  TREADLE_HOST_DEVICE float LoadNormalized(const Heads& x, int64_t token,
                                           float* to) const {
    float squares = Problem::kNormEps;
    for (int64_t i = 0; p_.normalizes && i < rows_; ++i) {
      const float value = Team::Load(x, KeyAt(x, token, i));
      squares += value * value;
    }
    const float factor = p_.normalizes ? 1 / std::sqrt(squares) : 1;
    Team::Share(rows_, [&](int64_t i) {
      to[i] = factor * Team::Load(x, KeyAt(x, token, i));
    });
    return factor;
  }

  TREADLE_HOST_DEVICE void StoreThroughNorm(const float* gradient,
                                            const float* normalized,
                                            float factor, const Heads& to,
                                            int64_t token) const {
    float along = 0;
    for (int64_t i = 0; p_.normalizes && i < rows_; ++i)
      along += gradient[i] * normalized[i];
    Team::Share(rows_, [&](int64_t i) {
      Team::Store(to, KeyAt(to, token, i),
                  factor * (gradient[i] - along * normalized[i]));
    });
  }

  // `after` may be `before`. It leaves the token's query, key and residual.
  TREADLE_HOST_DEVICE void Advance(int64_t token, const float* before,
                                   float* after) {
    query_factor_ = LoadNormalized(p_.query, token, query_);
    key_factor_ = LoadNormalized(p_.key, token, key_);
    Team::Share(columns_, [&](int64_t c) {
      const float decay = Decay(token, c);
      residual_[c] = Team::Load(p_.value, ValueAt(p_.value, token, c)) -
                     decay * DotColumn(key_, before, c);
      const float update = Beta(token, c) * residual_[c];
      for (int64_t i = 0, at = c; i < rows_; ++i, at += columns_)
        after[at] = decay * before[at] + key_[i] * update;
    });
  }

  // Turns the gradient of the state after a token into that of the state
  // before it, and writes the token's gradients.
  TREADLE_HOST_DEVICE void Retreat(int64_t token, const float* before,
                                   const float* after, float* gradient) const {
    Team::Share(columns_, [&](int64_t c) {
      upstream_[c] =
          p_.scale * Team::Load(p_.grad_out, ValueAt(p_.grad_out, token, c));
      for (int64_t i = 0; i < rows_; ++i)
        gradient[i * columns_ + c] += query_[i] * upstream_[c];
      grad_update_[c] = DotColumn(key_, gradient, c);
    });
    Team::Share(rows_, [&](int64_t i) {
      grad_query_[i] = grad_key_[i] = 0;
      for (int64_t first = 0; first < columns_; first += p_.value_width) {
        const float decay = Decay(token, first);
        float of_query = 0, of_key = 0;
        for (int64_t c = first; c < first + p_.value_width; ++c) {
          const int64_t at = i * columns_ + c;
          of_query += after[at] * upstream_[c];
          of_key += gradient[at] * residual_[c] -
                    decay * before[at] * grad_update_[c];
        }
        grad_query_[i] += of_query;
        grad_key_[i] += Beta(token, first) * of_key;
      }
    });
    Team::Share(columns_, [&](int64_t c) {
      const float decay = Decay(token, c);
      const float grad_value = Beta(token, c) * grad_update_[c];
      Team::Store(p_.grad_value, ValueAt(p_.grad_value, token, c), grad_value);
      float sum = 0;
      for (int64_t i = 0, at = c; i < rows_; ++i, at += columns_) {
        gradient[at] = decay * (gradient[at] - key_[i] * grad_value);
        sum += gradient[at] * before[at];
      }
      decay_terms_[c] = sum;
    });
    Team::Share(p_.group(), [&](int64_t head) {
      const int64_t first = head * p_.value_width;
      float of_decay = 0, of_beta = 0;
      for (int64_t c = first; c < first + p_.value_width; ++c) {
        of_decay += decay_terms_[c];
        of_beta += grad_update_[c] * residual_[c];
      }
      Team::Store(p_.grad_log_decay, GateAt(p_.grad_log_decay, token, first),
                  of_decay);
      Team::Store(p_.grad_beta, GateAt(p_.grad_beta, token, first), of_beta);
    });
    StoreThroughNorm(grad_query_, query_, query_factor_, p_.grad_query, token);
    StoreThroughNorm(grad_key_, key_, key_factor_, p_.grad_key, token);
  }

  const Problem& p_;
  SequenceSpan sequence_;
  int64_t key_head_, rows_, columns_;
  float *query_, *key_, *grad_query_, *grad_key_;
  // The residual is value - S^T key, and the update is beta times that.
  float *residual_, *upstream_, *grad_update_, *decay_terms_;
  float* states_;
  float query_factor_ = 1, key_factor_ = 1;
};

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_DELTA_RULE_WALK_H_
