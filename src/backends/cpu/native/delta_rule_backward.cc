// The gated delta rule's gradient: a task takes one key head of one sequence.
// It keeps the state before each block. Then, from the last block on, it
// replays a strip's states into the second cache and goes back through them.
#include <algorithm>
#include <cstdint>

#include "backends/cpu/native/delta_rule.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {
TREADLE_BEGIN_KERNELS

// Adds the sum of the lanes of terms(i) to sums[i].
template <typename Terms>
void AddLaneSums(int64_t rows, float* sums, const Terms& terms) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    Vec quads[kLanes / 4];
#pragma GCC unroll 4
    for (int quad = 0; quad < kLanes / 4; ++quad) {
      const int64_t i = first + 4 * quad;
      quads[quad] =
          SumInQuads({terms(i), terms(i + 1), terms(i + 2), terms(i + 3)});
    }
    Write(sums + first, Read<Vec>(sums + first) + SumQuads(quads));
  }
}

class DeltaRuleGradientOfKeyHead {
 public:
  using Problem = DeltaRuleBackwardProblem;

  static int64_t HeadCount(const Problem& p) { return p.key_heads; }

  DeltaRuleGradientOfKeyHead(const Problem& p, Carver& memory)
      : p_(p),
        shape_(p),
        block_(memory, shape_),
        upstream_(TakeBlockRows(memory, shape_.columns)),
        grad_query_(TakeBlockRows(memory, shape_.rows)),
        grad_key_(TakeBlockRows(memory, shape_.rows)),
        residuals_(TakeBlockRows(memory, kPack)),
        history_{memory.Take((kDeltaBlock + 1) * shape_.rows * kPack),
                 shape_.rows * kPack},
        gradients_{memory.Take(p.group() * shape_.floats()), shape_.floats()},
        kept_{memory.Take(CeilDiv(p.sequences.length, kDeltaBlock) * p.group() *
                          shape_.floats()),
              shape_.floats()} {}

  void Run(const SequenceSpan& sequence, int64_t key_head) {
    const int64_t blocks = CeilDiv(sequence.size(), kDeltaBlock);
    const int64_t group = p_.group(), first_head = key_head * group;
    for (int64_t h = 0; h < group; ++h) {
      if (blocks > 0)
        LoadState(p_, p_.state, sequence.index, first_head + h, kept_[h]);
      LoadState(p_, p_.grad_state_out, sequence.index, first_head + h,
                gradients_[h]);
    }
    for (int64_t i = 0; i + 1 < blocks; ++i) {
      block_.key.Load(p_, p_.key, sequence.Part(i, kDeltaBlock), key_head);
      for (int64_t h = 0; h < group; ++h) {
        block_.LoadValues(p_, sequence.Part(i, kDeltaBlock), first_head + h);
        Advance(kept_[i * group + h], kept_[(i + 1) * group + h]);
      }
    }
    for (int64_t i = blocks - 1; i >= 0; --i) {
      const SequenceSpan tokens = sequence.Part(i, kDeltaBlock);
      block_.query.Load(p_, p_.query, tokens, key_head);
      block_.key.Load(p_, p_.key, tokens, key_head);
      std::fill(grad_query_[0], grad_query_[tokens.size()], 0.0F);
      std::fill(grad_key_[0], grad_key_[tokens.size()], 0.0F);
      for (int64_t h = 0; h < group; ++h) {
        Differentiate(tokens, first_head + h, kept_[i * group + h],
                      gradients_[h]);
      }
      StoreThroughNorm(grad_query_, block_.query, tokens, key_head,
                       p_.grad_query);
      StoreThroughNorm(grad_key_, block_.key, tokens, key_head, p_.grad_key);
    }
    for (int64_t h = 0; h < group; ++h) {
      StoreState(p_, gradients_[h], sequence.index, first_head + h,
                 p_.grad_state);
    }
  }

 private:
  [[gnu::flatten, gnu::noinline]] void Advance(const float* before,
                                               float* after) const {
    for (int64_t column = 0; column < shape_.columns; column += kPack) {
      const int64_t at = column * shape_.rows;
      std::copy_n(before + at, history_.stride, after + at);
      AdvanceStrip<false>(block_, column, after + at, 0,
                          [](int64_t, Pack, Pack) {});
    }
  }

  void Differentiate(const SequenceSpan& tokens, int64_t head,
                     const float* state, float* gradient) {
    block_.LoadValues(p_, tokens, head);
    LoadBlockRows(p_.grad_out, tokens, head, p_.value_width, upstream_);
    float grad_log_decay[kDeltaBlock] = {}, grad_beta[kDeltaBlock] = {};
    for (int64_t column = 0; column < shape_.columns; column += kPack) {
      Replay(column, state + column * shape_.rows);
      for (int64_t t = block_.count - 1; t >= 0; --t) {
        Retreat(t, column, gradient + column * shape_.rows, grad_log_decay[t],
                grad_beta[t]);
      }
    }
    StoreBlockRows(block_.value, tokens, head, p_.value_width, p_.grad_value);
    for (int64_t t = 0; t < block_.count; ++t) {
      const int64_t token = tokens.begin + t;
      Set(p_.grad_log_decay.Row(tokens.batch, token, head), 0,
          grad_log_decay[t]);
      Set(p_.grad_beta.Row(tokens.batch, token, head), 0, grad_beta[t]);
    }
  }

  // Fills the history, and adds to the queries' gradients on the way.
  [[gnu::flatten, gnu::noinline]] void Replay(int64_t column,
                                              const float* strip) const {
    std::copy_n(strip, history_.stride, history_[0]);
    AdvanceStrip<false>(
        block_, column, history_[0], history_.stride,
        [&](int64_t t, Pack residual, Pack /*output*/) {
          WritePack(residuals_[t], residual);
          const Pack upstream = ReadPack(upstream_[t] + column) * p_.scale;
          const float* const after = history_[t + 1];
          AddLaneSums(shape_.rows, grad_query_[t], [&](int64_t i) {
            const Pack row = ReadPack(after + i * kPack);
            return Fma(row.a, upstream.a, row.b * upstream.b);
          });
        });
  }

  // Turns the gradient of the strip after a token into that of the strip before
  // it. The value's gradient takes the value's place.
  [[gnu::flatten, gnu::noinline]] void Retreat(int64_t t, int64_t column,
                                               float* gradient,
                                               float& grad_log_decay,
                                               float& grad_beta) const {
    const float* const query = block_.query.rows[t];
    const float* const key = block_.key.rows[t];
    const float* const before = history_[t];
    const Pack upstream = ReadPack(upstream_[t] + column) * p_.scale;
    Pack halves[2] = {0.0F, 0.0F};
    ForStripRows(shape_.rows, [&](int64_t i, int parity) {
      const Pack row = Fma(query[i], upstream, ReadPack(gradient + i * kPack));
      WritePack(gradient + i * kPack, row);
      halves[parity] = Fma(key[i], row, halves[parity]);
    });
    const Pack grad_update = halves[0] + halves[1];
    const Pack residual = ReadPack(residuals_[t]), decay = block_.decay[t];
    grad_beta += SumOf(grad_update * residual);
    const Pack grad_value = grad_update * block_.beta[t];
    WritePack(block_.value[t] + column, grad_value);

    const Pack update = residual * block_.beta[t];
    const Pack grad_recalled = -decay * grad_value;
    Pack of_decay = 0.0F;
    AddLaneSums(shape_.rows, grad_key_[t], [&](int64_t i) {
      const Pack row = ReadPack(gradient + i * kPack);
      const Pack state = ReadPack(before + i * kPack);
      const Pack earlier = Fma(key[i], grad_recalled, decay * row);
      WritePack(gradient + i * kPack, earlier);
      of_decay = Fma(earlier, state, of_decay);
      return Fma(row.a, update.a,
                 Fma(row.b, update.b,
                     Fma(state.a, grad_recalled.a, state.b * grad_recalled.b)));
    });
    grad_log_decay += SumOf(of_decay);
  }

  [[gnu::flatten, gnu::noinline]] void StoreThroughNorm(
      Floats gradient, const NormalizedRows& x, const SequenceSpan& tokens,
      int64_t head, const Heads& to) const {
    for (int64_t t = 0; p_.normalizes && t < tokens.size(); ++t) {
      const Pack against = -DotOfPacks(gradient[t], x.rows[t], shape_.rows);
      for (int64_t i = 0; i < shape_.rows; i += kPack) {
        WritePack(gradient[t] + i, Fma(against, ReadPack(x.rows[t] + i),
                                       ReadPack(gradient[t] + i)) *
                                       x.factors[t]);
      }
    }
    StoreBlockRows(gradient, tokens, head, p_.key_width, to);
  }

  const Problem& p_;
  StateShape shape_;
  DeltaBlock block_;
  Floats upstream_, grad_query_, grad_key_, residuals_;
  Floats history_;    // A strip before each token, and after the last.
  Floats gradients_;  // Of each head's state.
  Floats kept_;       // Each head's state before each block.
};

TREADLE_END_KERNELS

const IsaRegistration<DeltaRuleProvider<DeltaRuleGradientOfKeyHead>,
                      OpList<GatedDeltaRuleBackwardArgs>>
    kDeltaRuleBackward;

}  // namespace
}  // namespace treadle::cpu::TREADLE_ISA
