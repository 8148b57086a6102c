// The steps that the gated delta rule shares with its gradient. Both go token
// by token: on vector units the chunked form needs as many operations. A
// state's columns do not interact, so a strip of them, one pack wide, stays in
// the first cache while a block of tokens passes.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_DELTA_RULE_H_
#define TREADLE_BACKENDS_CPU_NATIVE_DELTA_RULE_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cpu/native/squares.h"
#include "backends/cpu/native/tasks.h"
#include "backends/cpu/sequences.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

inline constexpr int64_t kDeltaBlock = 32;

// A state is its strips, one after another. Both axes are padded with zeros.
struct StateShape {
  explicit StateShape(const DeltaRuleInputs& p)
      : rows(RoundUp(p.key_width, kPack)),
        columns(RoundUp(p.value_width, kPack)) {}

  int64_t floats() const { return rows * columns; }

  int64_t rows, columns;
};

// These prefetch, since a step of decoding does little but move its states.
inline AnyRows RowsOfState(const DeltaRuleInputs& p, const Heads& state,
                           int64_t sequence, int64_t head, Access access = {}) {
  return {state.Row(sequence, head, 0), state.head_stride, p.value_width,
          access};
}

[[gnu::flatten, gnu::noinline]] inline void LoadState(const DeltaRuleInputs& p,
                                                      const Heads& from,
                                                      int64_t sequence,
                                                      int64_t head, float* to) {
  const StateShape shape(p);
  if (!from || shape.rows != p.key_width) std::fill_n(to, shape.floats(), 0.0F);
  if (!from) return;
  const AnyRows rows = RowsOfState(p, from, sequence, head);
  for (int64_t i = 0; i < p.key_width; ++i) {
    ForPacks(p.value_width, [&, row = rows[i]](auto at) {
      WritePack(to + at.index * shape.rows + i * kPack, row.Fetch(at));
    });
  }
}

[[gnu::flatten, gnu::noinline]] inline void StoreState(const DeltaRuleInputs& p,
                                                       const float* from,
                                                       int64_t sequence,
                                                       int64_t head,
                                                       const Heads& to) {
  if (!to) return;
  const StateShape shape(p);
  const AnyRows rows = RowsOfState(
      p, to, sequence, head,
      Output(p.sequences.count * p.heads * shape.floats(), to, p.state));
  for (int64_t i = 0; i < p.key_width; ++i) {
    ForPacks(p.value_width, [&, row = rows[i]](auto at) {
      row.Store(at, ReadPack(from + at.index * shape.rows + i * kPack));
    });
  }
}

inline Floats TakeBlockRows(Carver& memory, int64_t width) {
  return {memory.Take(kDeltaBlock * width), width};
}

inline void LoadBlockRows(const Heads& x, const SequenceSpan& block,
                          int64_t head, int64_t width, Floats to) {
  RowStream rows({x.Row(block.batch, 0, head), width, x.token_stride}, block);
  for (int64_t t = 0; t < block.size(); ++t)
    WidenRow<Format::kFloat32>(rows.Next(), width, to[t]);
}

inline void StoreBlockRows(Floats from, const SequenceSpan& block, int64_t head,
                           int64_t width, const Heads& x) {
  for (int64_t t = 0; t < block.size(); ++t) {
    NarrowRow<Format::kFloat32>(
        from[t], x.Row(block.batch, block.begin + t, head), width);
  }
}

inline float DotOfPacks(const float* x, const float* y, int64_t count) {
  Pack sum = 0.0F;
  for (int64_t i = 0; i < count; i += kPack)
    sum = Fma(ReadPack(x + i), ReadPack(y + i), sum);
  return SumOf(sum);
}

// A block's queries or keys.
struct NormalizedRows {
  NormalizedRows(Carver& memory, int64_t width)
      : rows(TakeBlockRows(memory, width)) {}

  [[gnu::flatten, gnu::noinline]] void Load(const DeltaRuleInputs& p,
                                            const Heads& x,
                                            const SequenceSpan& block,
                                            int64_t head) {
    LoadBlockRows(x, block, head, p.key_width, rows);
    for (int64_t t = 0; p.normalizes && t < block.size(); ++t) {
      float* const row = rows[t];
      factors[t] = 1 / std::sqrt(DotOfPacks(row, row, rows.stride) +
                                 DeltaRuleInputs::kNormEps);
      for (int64_t i = 0; i < rows.stride; i += kPack)
        WritePack(row + i, ReadPack(row + i) * factors[t]);
    }
  }

  Floats rows;
  float factors[kDeltaBlock] = {};
};

// One head's inputs for a block of tokens.
struct DeltaBlock {
  DeltaBlock(Carver& memory, const StateShape& shape)
      : query(memory, shape.rows),
        key(memory, shape.rows),
        value(TakeBlockRows(memory, shape.columns)) {}

  void LoadValues(const DeltaRuleInputs& p, const SequenceSpan& block,
                  int64_t head) {
    count = block.size();
    LoadBlockRows(p.value, block, head, p.value_width, value);
    for (int64_t t = 0; t < count; ++t) {
      const int64_t token = block.begin + t;
      decay[t] = std::exp(Get(p.log_decay.Row(block.batch, token, head), 0));
      beta[t] = Get(p.beta.Row(block.batch, token, head), 0);
    }
  }

  NormalizedRows query, key;
  Floats value;
  int64_t count = 0;
  float decay[kDeltaBlock] = {}, beta[kDeltaBlock] = {};
};

// Calls body(row, parity). Sums that keep even and odd rows apart hide the
// latency of their additions.
template <typename Body>
void ForStripRows(int64_t rows, const Body& body) {
  for (int64_t i = 0; i < rows; i += 2) {
    body(i, 0);
    body(i + 1, 1);
  }
}

// Takes the strip at `column` through a block. Each token's strip lies `step`
// floats after the one before, which is 0 to update it in place. Calls
// finish(t, residual, output), where the output is not scaled, and is zero
// unless kHasOutput.
template <bool kHasOutput, typename Finish>
void AdvanceStrip(const DeltaBlock& block, int64_t column, float* strip,
                  int64_t step, const Finish& finish) {
  const int64_t rows = block.key.rows.stride;
  Pack recalled[2] = {0.0F, 0.0F};
  ForStripRows(rows, [&, key = block.key.rows[0]](int64_t i, int parity) {
    recalled[parity] =
        Fma(key[i], ReadPack(strip + i * kPack), recalled[parity]);
  });
  for (int64_t t = 0; t < block.count; ++t, strip += step) {
    const float* const query = block.query.rows[t];
    const float* const key = block.key.rows[t];
    const float* const next_key =
        block.key.rows[std::min(t + 1, block.count - 1)];
    const Pack decay = block.decay[t];
    const Pack residual = Fma(-decay, recalled[0] + recalled[1],
                              ReadPack(block.value[t] + column));
    const Pack update = residual * block.beta[t];
    Pack output[2] = {0.0F, 0.0F};
    recalled[0] = recalled[1] = 0.0F;
    ForStripRows(rows, [&](int64_t i, int parity) {
      const Pack row = Fma(key[i], update, decay * ReadPack(strip + i * kPack));
      WritePack(strip + step + i * kPack, row);
      if (kHasOutput) output[parity] = Fma(query[i], row, output[parity]);
      recalled[parity] = Fma(next_key[i], row, recalled[parity]);
    });
    finish(t, residual, output[0] + output[1]);
  }
}

// Shares out the heads of each sequence. Work(p, memory) has Run(sequence,
// head).
template <typename Work>
struct DeltaRuleProvider : Provider {
  using Problem = typename Work::Problem;

  static int64_t Tasks(const Context& context, const Problem& p) {
    return TaskCount(context, p.sequences.count * Work::HeadCount(p),
                     (p.sequences.tokens() + p.sequences.count) * p.heads *
                         StateShape(p).floats() / 2);
  }
  static int64_t FloatCount(const Problem& p) {
    Carver counter(nullptr);
    const Work counted(p, counter);
    return counter.used();
  }
  static Answer Accepts(const Context& context, const Problem& p) {
    return Tuned(TaskBytes(Tasks(context, p), FloatCount(p)));
  }

  static treadle_status Run(const Context& context, const Problem& p) {
    ClearOutsideSequences(p);
    const int64_t floats = FloatCount(p), heads = Work::HeadCount(p);
    ParallelItems(context, p.sequences.count * heads, Tasks(context, p),
                  [&](int64_t task, int64_t item) {
                    Carver memory(TaskFloats(context, task, floats));
                    Work(p, memory).Run(p.sequences[item / heads],
                                        item % heads);
                  });
    return TREADLE_OK;
  }
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_DELTA_RULE_H_
